//! Gathers a guest's quote and collateral.

use std::path::{Path, PathBuf};

use dcap_qvl::QuoteCollateralV3;

use crate::tsm::{self, Entry};
use crate::{AttestError, Attester, Binding, Kind, evidence};

#[derive(Debug)]
pub(crate) struct TdxAttester {
    pub(crate) collateral: PathBuf,
}

impl Attester for TdxAttester {
    fn evidence(&self, binding: &Binding) -> Result<Vec<u8>, AttestError> {
        let collateral = tsm::read_limited(&self.collateral)?;
        // The verifier would refuse it too, but could not say which file is at fault.
        serde_json::from_slice::<QuoteCollateralV3>(&collateral).map_err(|error| {
            AttestError::Unusable(format!("{} is not TDX collateral: {error}", self.collateral.display()))
        })?;
        let [quote] = Entry::create(Path::new(tsm::REPORTS))?.report("tdx_guest", binding, ["outblob"])?;
        if quote.is_empty() {
            return Err(AttestError::Unusable("the host's quote generation service gave no quote".into()));
        }
        evidence::wrap(Kind::Tdx, &[&quote, &collateral])
    }
}
