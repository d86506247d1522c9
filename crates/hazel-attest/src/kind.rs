//! The kinds of attestation, and their names.

use std::fmt;
use std::str::FromStr;

use crate::ParseError;

/// A kind of attestation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// No hardware: the peer has only its certificate.
    Certificate,
    /// A TPM 2.0.
    Tpm,
    /// An AMD SEV-SNP guest.
    SevSnp,
    /// An Intel TDX guest.
    Tdx,
}

impl Kind {
    pub(crate) const ALL: [Self; 4] = [Self::Certificate, Self::Tpm, Self::SevSnp, Self::Tdx];

    fn name(self) -> &'static str {
        match self {
            Self::Certificate => "certificate",
            Self::Tpm => "tpm",
            Self::SevSnp => "sev-snp",
            Self::Tdx => "tdx",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Kind {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Self::ALL.into_iter().find(|kind| kind.name() == text).ok_or_else(|| {
            ParseError(format!("{text:?} is not a kind of attestation: use certificate, tpm, sev-snp or tdx"))
        })
    }
}
