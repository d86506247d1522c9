//! What a quote shows, and the rule that accepts it.

use serde::{Deserialize, Serialize};

use crate::Mismatch;
use crate::hex::Hex;
use crate::mismatch::Comparison;

/// Accepts a guest with these measurements, of which `rtmr3` and `mrconfigid` may be left out, on firmware
/// that is at least as new as its `min_` fields say.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TdxRule {
    /// This covers only the guest's firmware. Its settings, kernel and command line are in the next three.
    mrtd: Hex<48>,
    rtmr0: Hex<48>,
    rtmr1: Hex<48>,
    rtmr2: Hex<48>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rtmr3: Option<Hex<48>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mrconfigid: Option<Hex<48>>,
    /// Each byte is a version of its own.
    min_tee_tcb_svn: Hex<16>,
    /// The peer picks the collateral, and an older evaluation still calls older firmware up to date.
    min_tcb_evaluation: u32,
    #[serde(default)]
    allow_configuration_needed: bool,
    #[serde(default)]
    allow_sw_hardening_needed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TdxClaims {
    pub(super) mrtd: Hex<48>,
    pub(super) rtmrs: [Hex<48>; 4],
    pub(super) mrconfigid: Hex<48>,
    pub(super) tee_tcb_svn: Hex<16>,
    pub(super) tcb_evaluation: u32,
    pub(super) configuration_needed: bool,
    pub(super) sw_hardening_needed: bool,
}

impl TdxClaims {
    pub(crate) fn to_rule(&self) -> TdxRule {
        let [rtmr0, rtmr1, rtmr2, rtmr3] = self.rtmrs;
        TdxRule {
            mrtd: self.mrtd,
            rtmr0,
            rtmr1,
            rtmr2,
            rtmr3: Some(rtmr3),
            mrconfigid: Some(self.mrconfigid),
            min_tee_tcb_svn: self.tee_tcb_svn,
            min_tcb_evaluation: self.tcb_evaluation,
            allow_configuration_needed: self.configuration_needed,
            allow_sw_hardening_needed: self.sw_hardening_needed,
        }
    }

    pub(crate) fn check(&self, rule: &TdxRule) -> Result<(), Mismatch> {
        let mut comparison = Comparison::default();
        comparison.equal("mrtd", self.mrtd, rule.mrtd);
        comparison.equal("rtmr0", self.rtmrs[0], rule.rtmr0);
        comparison.equal("rtmr1", self.rtmrs[1], rule.rtmr1);
        comparison.equal("rtmr2", self.rtmrs[2], rule.rtmr2);
        comparison.equal_if_given("rtmr3", self.rtmrs[3], rule.rtmr3);
        comparison.equal_if_given("mrconfigid", self.mrconfigid, rule.mrconfigid);
        let (found, least) = (self.tee_tcb_svn, rule.min_tee_tcb_svn);
        if found.0.iter().zip(&least.0).any(|(found, least)| found < least) {
            comparison.differs("tee_tcb_svn", found, format_args!("at least {least} in each byte"));
        }
        comparison.at_least("tcb_evaluation", self.tcb_evaluation, rule.min_tcb_evaluation);
        if self.configuration_needed && !rule.allow_configuration_needed {
            comparison.differs("the TCB status", "ConfigurationNeeded", "UpToDate");
        }
        if self.sw_hardening_needed && !rule.allow_sw_hardening_needed {
            comparison.differs("the TCB status", "SWHardeningNeeded", "UpToDate");
        }
        comparison.finish()
    }
}
