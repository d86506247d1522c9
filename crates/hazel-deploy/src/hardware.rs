//! What a machine proves itself with, and what it measures as now.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use clap::Args;
use hazel_attest::Claims;
use hazel_catalog::{Machine, Name};
use hazel_control::{AttesterConfig, EvidenceKind, Fingerprint, IdentityConfig, KeySource, Pcrs, Role, Tpm};
use hazel_core::random_bytes;
use hazel_service::Failure;

use crate::deployment::TRUSTED;
use crate::parse::absolute;

const MACHINE_KEY: &str = "machine.key";

#[derive(Args, Default)]
#[command(next_help_heading = "Hardware")]
pub(crate) struct Hardware {
    /// The evidence that the services show: certificate, tpm, sev-snp or tdx [default: certificate, which is unattested]
    #[arg(long, value_name = "KIND")]
    pub(crate) attestation: Option<EvidenceKind>,
    /// The TPM's device, or the socket of a swtpm [default: /dev/tpmrm0]
    #[arg(long, value_name = "PATH", value_parser = absolute)]
    tpm: Option<PathBuf>,
    /// The PCRs that are quoted, and that keys are sealed to [default: 0,2,4,7,8,9,12]
    #[arg(long, value_name = "LIST")]
    pcrs: Option<Pcrs>,
    /// The vendor's data: certificates for sev-snp, or collateral for tdx
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    collateral: Option<PathBuf>,
    /// Seal keys to the TPM: the store key where the broker is, and else all of this machine's [default with init --broker]
    #[arg(long)]
    pub(crate) seal: bool,
    /// Keep this machine's keys in files that need no TPM
    #[arg(long, conflicts_with = "seal")]
    pub(crate) no_seal: bool,
}

impl Hardware {
    fn tpm(&self) -> Result<(Tpm, Pcrs), Failure> {
        let device = self
            .tpm
            .as_ref()
            .map(|path| path.to_string_lossy().parse())
            .transpose()
            .map_err(Failure::usage)?;
        Ok((device.unwrap_or_default(), self.pcrs.clone().unwrap_or_default()))
    }

    fn attester(&self) -> Result<AttesterConfig, Failure> {
        let ((device, pcrs), collateral) = (self.tpm()?, self.collateral.clone());
        Ok(match self.attestation.unwrap_or(EvidenceKind::Certificate) {
            EvidenceKind::Tpm => AttesterConfig::Tpm { device, pcrs },
            EvidenceKind::SevSnp => AttesterConfig::SevSnp { certificates: collateral },
            EvidenceKind::Tdx => AttesterConfig::Tdx {
                collateral: collateral
                    .ok_or_else(|| Failure::usage("--attestation tdx needs --collateral FILE"))?,
            },
            _ => AttesterConfig::default(),
        })
    }

    /// A key in this file.
    pub(crate) fn key(&self, file: PathBuf, is_sealed: bool) -> Result<KeySource, Failure> {
        let (device, pcrs) = self.tpm()?;
        Ok(if is_sealed { KeySource::Tpm { file, device, pcrs } } else { KeySource::File(file) })
    }

    /// A service's files, as they are written in its settings.
    pub(crate) fn identity(&self, role: Role, is_sealed: bool) -> Result<IdentityConfig, Failure> {
        Ok(IdentityConfig {
            machine_key: is_sealed
                .then(|| self.key(Path::new(TRUSTED).join(MACHINE_KEY), true))
                .transpose()?,
            attestation: self.attester()?,
            ..IdentityConfig::in_dir(Path::new(TRUSTED), role)
        })
    }
}

/// What this machine's evidence shows now.
pub(crate) fn measure(attestation: &AttesterConfig) -> Result<Claims, Failure> {
    let binding = random_bytes();
    let claims = || {
        Ok(hazel_attest::verify(&attestation.attester().evidence(&binding)?, &binding, SystemTime::now())?)
    };
    claims().map_err(|failure: Failure| failure.context("this machine cannot attest"))
}

/// How the broker is to know a service of this machine.
pub(crate) fn machine(
    name: Name,
    role: Role,
    key: Fingerprint,
    attestation: &AttesterConfig,
) -> Result<Machine, Failure> {
    let attestation_key = measure(attestation)?.attestation_key().map(Fingerprint);
    Ok(Machine { name, role, key, attestation_key, revoked: false, address: None })
}
