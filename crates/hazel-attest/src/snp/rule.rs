//! What a report shows, and the rule that accepts it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Mismatch;
use crate::hex::Hex;
use crate::mismatch::Comparison;

/// Accepts a guest with this launch `measurement` at this `vmpl`, on this generation of `processor` with at
/// least `min_firmware`, and with this `host_data` if that is given.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SnpRule {
    measurement: Hex<48>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host_data: Option<Hex<32>>,
    #[serde(default)]
    vmpl: u32,
    processor: Processor,
    min_firmware: Firmware,
}

/// Each generation has its own root, and numbers its firmware afresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Processor {
    Milan,
    Genoa,
    Turin,
}

impl fmt::Display for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Security version numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Firmware {
    /// Zero before Turin.
    #[serde(default)]
    pub(super) fmc: u8,
    pub(super) bootloader: u8,
    pub(super) tee: u8,
    pub(super) snp: u8,
    pub(super) microcode: u8,
}

impl Firmware {
    pub(super) fn oldest_parts(self, other: Self) -> Self {
        Self {
            fmc: self.fmc.min(other.fmc),
            bootloader: self.bootloader.min(other.bootloader),
            tee: self.tee.min(other.tee),
            snp: self.snp.min(other.snp),
            microcode: self.microcode.min(other.microcode),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SnpClaims {
    pub(super) measurement: Hex<48>,
    pub(super) host_data: Hex<32>,
    pub(super) vmpl: u32,
    pub(super) processor: Processor,
    pub(super) firmware: Firmware,
}

impl SnpClaims {
    pub(crate) fn to_rule(&self) -> SnpRule {
        let Self { measurement, host_data, vmpl, processor, firmware } = *self;
        SnpRule { measurement, host_data: Some(host_data), vmpl, processor, min_firmware: firmware }
    }

    pub(crate) fn check(&self, rule: &SnpRule) -> Result<(), Mismatch> {
        let mut comparison = Comparison::default();
        comparison.equal("measurement", self.measurement, rule.measurement);
        comparison.equal_if_given("host_data", self.host_data, rule.host_data);
        comparison.equal("vmpl", self.vmpl, rule.vmpl);
        comparison.equal("processor", self.processor, rule.processor);
        let (found, least) = (self.firmware, rule.min_firmware);
        comparison.at_least("firmware fmc", found.fmc, least.fmc);
        comparison.at_least("firmware bootloader", found.bootloader, least.bootloader);
        comparison.at_least("firmware tee", found.tee, least.tee);
        comparison.at_least("firmware snp", found.snp, least.snp);
        comparison.at_least("firmware microcode", found.microcode, least.microcode);
        comparison.finish()
    }
}
