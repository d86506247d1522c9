//! What a quote shows, and the rule that accepts it.

use serde::{Deserialize, Serialize};

use super::pcrs::PcrValues;
use crate::Mismatch;
use crate::hex::Hex;

/// Accepts a quote that has all of `pcrs`, by one of `keys` if those are given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TpmRule {
    #[serde(skip_serializing_if = "Option::is_none")]
    keys: Option<Vec<Hex<32>>>,
    pcrs: PcrValues,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TpmClaims {
    pub(crate) key: Hex<32>,
    pub(super) pcrs: PcrValues,
}

impl TpmClaims {
    pub(crate) fn to_rule(&self) -> TpmRule {
        TpmRule { keys: None, pcrs: self.pcrs.clone() }
    }

    pub(crate) fn check(&self, rule: &TpmRule) -> Result<(), Mismatch> {
        let mut comparison = self.pcrs.compare(&rule.pcrs);
        if rule.keys.as_ref().is_some_and(|keys| !keys.contains(&self.key)) {
            comparison.differs("the attestation key", self.key, "one of the rule's keys");
        }
        comparison.finish()
    }
}
