//! Verifies a quote up to Intel's root.

use std::time::Duration;

use dcap_qvl::verify::QuoteVerifier;
use dcap_qvl::{QuoteCollateralV3, QuotePolicy, TcbStatus};

use super::TdxClaims;
use crate::hex::Hex;
use crate::{Binding, EvidenceError};

/// Intel's root, unless a test has put its own in its place.
#[derive(Default)]
pub(crate) struct Root {
    #[cfg(test)]
    pub(super) replacement: Option<Vec<u8>>,
}

impl Root {
    fn verifier(&self) -> QuoteVerifier {
        #[cfg(test)]
        if let Some(root) = &self.replacement {
            return QuoteVerifier::new(root.clone());
        }
        QuoteVerifier::new_prod()
    }
}

pub(crate) fn verify(
    root: &Root,
    [quote, collateral]: [&[u8]; 2],
    binding: &Binding,
    now: Duration,
) -> Result<TdxClaims, EvidenceError> {
    let collateral: QuoteCollateralV3 =
        serde_json::from_slice(collateral).map_err(|_| EvidenceError::Malformed("collateral"))?;
    // Under any policy, this refuses what has expired or is revoked, and guests that can be migrated.
    let verified = root
        .verifier()
        .allow_debug(false)
        .allow_service_td(false)
        .verify_with_policy(quote, collateral, now.as_secs(), &QuotePolicy::claims_only(now.as_secs()))
        .map_err(|error| explain(&format!("{error:#}")))?;
    let report = verified.report.as_td10();
    let report = report.ok_or_else(|| EvidenceError::untrusted("the quote is not of a TDX guest"))?;
    if report.report_data != *binding {
        return Err(EvidenceError::AnotherSession);
    }

    let (mut configuration_needed, mut sw_hardening_needed) = (false, false);
    // The first is the status at launch. A TDX module that was replaced since has its own.
    let current = verified.platform.current_tcb_level.as_ref().map(|level| level.tcb_status);
    for status in [verified.tcb.status, verified.qe.tcb_level.tcb_status].into_iter().chain(current) {
        match status {
            TcbStatus::UpToDate => {}
            TcbStatus::ConfigurationNeeded => configuration_needed = true,
            TcbStatus::SWHardeningNeeded => sw_hardening_needed = true,
            TcbStatus::ConfigurationAndSWHardeningNeeded => {
                (configuration_needed, sw_hardening_needed) = (true, true);
            }
            old => {
                return Err(EvidenceError::untrusted(format_args!(
                    "the firmware is old: Intel rates it {old}"
                )));
            }
        }
    }
    Ok(TdxClaims {
        mrtd: Hex(report.mr_td),
        rtmrs: [report.rt_mr0, report.rt_mr1, report.rt_mr2, report.rt_mr3].map(Hex),
        mrconfigid: Hex(report.mr_config_id),
        tee_tcb_svn: Hex(report.tee_tcb_svn),
        tcb_evaluation: verified.tcb.eval_data_number,
        configuration_needed,
        sw_hardening_needed,
    })
}

/// Says what is wrong in the two cases that an operator will meet. `dcap-qvl` has only text for its errors.
fn explain(error: &str) -> EvidenceError {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| error.contains(phrase));
    if says(&["CrlExpired", "TCBInfo expired", "QE Identity expired"]) {
        EvidenceError::untrusted(format_args!(
            "the peer's `collateral` has expired and must be renewed: {error}"
        ))
    } else if says(&["No matching TCB level", "below minimum required"]) {
        EvidenceError::untrusted(format_args!("the firmware is older than any that Intel rates: {error}"))
    } else {
        EvidenceError::untrusted(error)
    }
}
