//! A software TPM.

use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::SystemTime;

use hazel_attest::Claims;
use hazel_control::{AttesterConfig, Fingerprint, Identity, IdentityConfig, Pcrs, Role};
use hazel_tests::wait_for;
use tempfile::TempDir;

use crate::deployment::{Deployment, YEAR};
use crate::process::Process;

pub(crate) struct Swtpm {
    _process: Process,
    dir: TempDir,
}

impl Swtpm {
    pub(crate) fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let arguments = "socket --tpm2 --tpmstate dir=. --log file=log --flags not-need-init,startup-clear \
                         --server type=unixio,path=tpm --ctrl type=unixio,path=tpm.ctrl";
        let child = Command::new("swtpm").args(arguments.split(' ')).current_dir(&dir).spawn();
        let this = Self { _process: Process(child.expect("these tests need swtpm")), dir };
        wait_for("swtpm", || UnixStream::connect(this.path()).is_ok());
        this
    }

    fn path(&self) -> String {
        self.dir.path().join("tpm").display().to_string()
    }

    pub(crate) fn attestation(&self) -> AttesterConfig {
        AttesterConfig::Tpm { device: self.path().parse().unwrap(), pcrs: Pcrs::default() }
    }

    /// The holder of these files, quoting with this TPM.
    pub(crate) fn identity(&self, files: IdentityConfig) -> Identity {
        Identity::load_any(&IdentityConfig { attestation: self.attestation(), ..files }).unwrap()
    }

    pub(crate) fn claims(&self) -> Claims {
        let evidence = self.attestation().attester().evidence(&[0; _]).unwrap();
        hazel_attest::verify(&evidence, &[0; _], SystemTime::now()).unwrap()
    }

    pub(crate) fn attestation_key(&self) -> Fingerprint {
        Fingerprint(self.claims().attestation_key().unwrap())
    }

    /// Certifies its key for one of a deployment's identities, which then quotes with it.
    pub(crate) fn certify(&self, deployment: &Deployment, role: Role) -> Identity {
        deployment.recertify(role, Some(self.attestation_key()), SystemTime::now() + YEAR);
        self.identity(deployment.files(role))
    }

    pub(crate) fn extend(&self, pcr: u8) {
        let status = Command::new("tpm2_pcrextend")
            .arg(format!("{pcr}:sha256={}", "ab".repeat(32)))
            .env("TPM2TOOLS_TCTI", format!("swtpm:path={}", self.path()))
            .status();
        assert!(status.expect("these tests need tpm2-tools").success());
    }
}
