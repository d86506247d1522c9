//! What verified evidence shows, and the rules that accept it.

use serde::{Deserialize, Serialize};

use crate::snp::SnpClaims;
use crate::tdx::TdxClaims;
use crate::tpm::TpmClaims;
use crate::{Kind, Mismatch, SnpRule, TdxRule, TpmRule};

/// What verified evidence shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claims(pub(crate) Measured);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Measured {
    Nothing,
    Tpm(TpmClaims),
    SevSnp(SnpClaims),
    Tdx(Box<TdxClaims>),
}

/// One thing that a policy accepts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Rule {
    /// Any claims, of any kind.
    Certificate {},
    /// A TPM with certain PCR values.
    Tpm(TpmRule),
    /// A certain SEV-SNP guest.
    SevSnp(SnpRule),
    /// A certain TDX guest.
    Tdx(Box<TdxRule>),
}

impl Rule {
    /// The kind of evidence that it asks for.
    pub fn kind(&self) -> Kind {
        match self {
            Self::Certificate {} => Kind::Certificate,
            Self::Tpm(_) => Kind::Tpm,
            Self::SevSnp(_) => Kind::SevSnp,
            Self::Tdx(_) => Kind::Tdx,
        }
    }
}

impl Claims {
    /// The claims of a peer that has only its certificate.
    pub fn unattested() -> Self {
        Self(Measured::Nothing)
    }

    /// The kind of evidence that they came from.
    pub fn kind(&self) -> Kind {
        match self.0 {
            Measured::Nothing => Kind::Certificate,
            Measured::Tpm(_) => Kind::Tpm,
            Measured::SevSnp(_) => Kind::SevSnp,
            Measured::Tdx(_) => Kind::Tdx,
        }
    }

    /// For a TPM, the SHA-256 of the public area of the key that signed the quote.
    pub fn attestation_key(&self) -> Option<[u8; 32]> {
        match &self.0 {
            Measured::Tpm(claims) => Some(claims.key.0),
            _ => None,
        }
    }

    /// The rule that accepts just this software, on any machine with at least this firmware.
    pub fn to_rule(&self) -> Rule {
        match &self.0 {
            Measured::Nothing => Rule::Certificate {},
            Measured::Tpm(claims) => Rule::Tpm(claims.to_rule()),
            Measured::SevSnp(claims) => Rule::SevSnp(claims.to_rule()),
            Measured::Tdx(claims) => Rule::Tdx(Box::new(claims.to_rule())),
        }
    }

    /// Succeeds if any one of `rules` accepts these claims.
    pub fn check(&self, rules: &[Rule]) -> Result<(), Mismatch> {
        let mut mismatches = Vec::new();
        for rule in rules {
            let outcome = match (&self.0, rule) {
                (_, Rule::Certificate {}) => Ok(()),
                (Measured::Tpm(claims), Rule::Tpm(rule)) => claims.check(rule),
                (Measured::SevSnp(claims), Rule::SevSnp(rule)) => claims.check(rule),
                (Measured::Tdx(claims), Rule::Tdx(rule)) => claims.check(rule),
                _ => continue,
            };
            match outcome {
                Ok(()) => return Ok(()),
                Err(mismatch) => mismatches.push(mismatch),
            }
        }
        Err(mismatches.into_iter().min_by_key(Mismatch::distance).unwrap_or_else(|| self.wrong_kind(rules)))
    }

    fn wrong_kind(&self, rules: &[Rule]) -> Mismatch {
        let accepted = Kind::ALL.iter().filter(|kind| rules.iter().any(|rule| rule.kind() == **kind));
        let accepted = accepted.map(Kind::to_string).collect::<Vec<_>>().join(" or ");
        Mismatch::because(match self.kind() {
            _ if rules.is_empty() => "the policy has no rules, so it accepts nothing".to_owned(),
            Kind::Certificate => format!("kind is certificate (unattested), expected {accepted}"),
            kind => format!("kind is {kind}, expected {accepted}"),
        })
    }
}
