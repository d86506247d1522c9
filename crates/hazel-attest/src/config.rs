//! The settings that say which kind of evidence a machine makes.

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::attester::Attester;
use crate::snp::SnpAttester;
use crate::tdx::TdxAttester;
use crate::tpm::TpmAttester;
use crate::{AttestError, Binding, Kind, Pcrs, Tpm, evidence};

/// How a machine attests. The files that it names are read afresh for each piece of evidence.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
pub enum AttesterConfig {
    /// It does not. This is the default.
    Certificate {},
    /// With a quote from a TPM 2.0.
    Tpm {
        /// The TPM.
        #[serde(default)]
        device: Tpm,
        /// The PCRs to quote.
        #[serde(default)]
        pcrs: Pcrs,
    },
    /// As an AMD SEV-SNP guest.
    SevSnp {
        /// A PEM file with the VCEK or VLEK, and then its issuer. Without one, the host must supply them.
        #[serde(skip_serializing_if = "Option::is_none")]
        certificates: Option<PathBuf>,
    },
    /// As an Intel TDX guest.
    Tdx {
        /// Intel's collateral for this platform, in the JSON form of `dcap-qvl`.
        collateral: PathBuf,
    },
}

impl Default for AttesterConfig {
    fn default() -> Self {
        Self::Certificate {}
    }
}

impl AttesterConfig {
    /// The kind of evidence that it makes.
    pub fn kind(&self) -> Kind {
        match self {
            Self::Certificate {} => Kind::Certificate,
            Self::Tpm { .. } => Kind::Tpm,
            Self::SevSnp { .. } => Kind::SevSnp,
            Self::Tdx { .. } => Kind::Tdx,
        }
    }

    /// Joins its relative paths to `base_dir`.
    pub fn resolve(&self, base_dir: &Path) -> Self {
        match self {
            Self::Certificate {} => Self::Certificate {},
            Self::Tpm { device, pcrs } => Self::Tpm { device: device.resolve(base_dir), pcrs: pcrs.clone() },
            Self::SevSnp { certificates } => {
                Self::SevSnp { certificates: certificates.as_ref().map(|path| base_dir.join(path)) }
            }
            Self::Tdx { collateral } => Self::Tdx { collateral: base_dir.join(collateral) },
        }
    }

    /// Makes the attester, without any I/O.
    pub fn attester(&self) -> Arc<dyn Attester> {
        match self.clone() {
            Self::Certificate {} => Arc::new(Unattested),
            Self::Tpm { device, pcrs } => Arc::new(TpmAttester { device, pcrs }),
            Self::SevSnp { certificates } => Arc::new(SnpAttester { certificates }),
            Self::Tdx { collateral } => Arc::new(TdxAttester { collateral }),
        }
    }
}

#[derive(Debug)]
struct Unattested;

impl Attester for Unattested {
    fn evidence(&self, binding: &Binding) -> Result<Vec<u8>, AttestError> {
        evidence::wrap(Kind::Certificate, &[binding])
    }
}
