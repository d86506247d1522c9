//! A broker's files, with a machine of each role and a tenant whose one volume is attached.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};
use std::{env, fs};

use hazel_catalog::{Attachment, Change, Limits, Machine, Name, Settings};
use hazel_control::{
    Authority, Broker, BrokerBackend, Caller, Fingerprint, Identity, IdentityConfig, KeySource, PrivateKey,
    Role, Subject, Trust, etcd,
};
use hazel_core::{DeviceId, VolumeId};
use hazel_kbs::{Config, Kbs, Provisioned};
use hazel_service::{Address, config};
use tempfile::TempDir;

use crate::process::Process;

pub(crate) const YEAR: Duration = Duration::from_secs(365 * 86_400);

pub(crate) struct Deployment {
    dir: TempDir,
    pub(crate) authority: Authority,
    pub(crate) device: DeviceId,
    pub(crate) volume: VolumeId,
}

pub(crate) fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub(crate) fn key(identity: &Identity) -> Fingerprint {
    identity.public_key().fingerprint()
}

pub(crate) fn machine(called: &str, identity: &Identity) -> Machine {
    let (role, key) = (identity.role(), key(identity));
    Machine { name: name(called), role, key, attestation_key: None, revoked: false, address: None }
}

pub(crate) fn create_volume(id: VolumeId, called: &str) -> Change {
    Change::CreateVolume {
        copies: 1,
        id,
        name: name(called),
        size: 8 << 30,
        settings: Settings::default(),
        disks: Vec::new(),
    }
}

pub(crate) fn attach(volume: VolumeId, gateway: &Identity) -> Change {
    Change::Attach { volume, attachment: Attachment::new(key(gateway), true, Vec::new()), takeover: false }
}

/// Makes `to` a copy of the directory `from`, whatever it held.
pub(crate) fn copy_over(from: &Path, to: &Path) {
    if to.exists() {
        fs::remove_dir_all(to).unwrap();
    }
    assert!(Command::new("cp").args(["-a", "--sparse=always"]).args([from, to]).status().unwrap().success());
}

impl Deployment {
    pub(crate) fn new() -> Self {
        Self::inside(&env::temp_dir(), None)
    }

    pub(crate) fn inside(parent: &Path, cluster: Option<etcd::Config>) -> Self {
        let dir = tempfile::Builder::new().prefix("with space").tempdir_in(parent).unwrap();
        let this = Self {
            dir,
            authority: Authority::random(),
            device: DeviceId::random(),
            volume: VolumeId::random(),
        };
        let [kbs, local, remote, admin, tenant] =
            [Role::Kbs, Role::Local, Role::Remote, Role::Admin, Role::Tenant]
                .map(|role| this.issue(&this.files(role), role));
        let settings = Config::new(
            "127.0.0.1:0".parse().unwrap(),
            "kbs".into(),
            KeySource::File("store.key".into()),
            IdentityConfig::in_dir(Path::new(""), Role::Kbs),
            cluster,
        );
        config::create(&this.path("kbs.toml"), &settings).unwrap();
        let machines = [&kbs, &local, &remote, &admin].map(|it| machine(&it.role().to_string(), it));
        Provisioned::create(&this.settings(), this.authority.clone(), machines.into()).unwrap().keep();

        let limits = Limits::default();
        this.change_store(
            Role::Admin,
            &[Change::CreateTenant { name: name("tenant"), key: key(&tenant), limits }],
        );
        this.change_store(Role::Remote, &[Change::AddDevice { id: this.device, name: None }]);
        this.change_store(Role::Tenant, &[create_volume(this.volume, "data"), attach(this.volume, &local)]);
        this
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn settings(&self) -> Config {
        Config::load(&self.path("kbs.toml")).unwrap()
    }

    pub(crate) fn files(&self, role: Role) -> IdentityConfig {
        IdentityConfig::in_dir(self.dir.path(), role)
    }

    /// For another identity of a role.
    pub(crate) fn new_files(&self, called: &str, role: Role) -> IdentityConfig {
        fs::create_dir(self.path(called)).unwrap();
        IdentityConfig::in_dir(&self.path(called), role)
    }

    /// Replaces a role's certificate, without the broker.
    pub(crate) fn recertify(
        &self,
        role: Role,
        attestation_key: Option<Fingerprint>,
        until: SystemTime,
    ) -> Identity {
        let identity = self.identity(role);
        let subject = Subject { key: identity.public_key().clone(), role, attestation_key };
        identity.renew(&self.authority.certify(&subject, until).unwrap()).unwrap();
        identity
    }

    /// Enrols another broker of the same store, and returns the name of its configuration file.
    pub(crate) fn add_broker(&self, called: &str, listen: Address) -> String {
        let (mut settings, file) = (self.settings(), format!("{called}.toml"));
        (settings.listen, settings.identity) = (listen, self.new_files(called, Role::Kbs));
        self.change_store(
            Role::Kbs,
            &[Change::Enrol { machine: machine(called, &self.issue(&settings.identity, Role::Kbs)) }],
        );
        config::create(&self.path(&file), &settings).unwrap();
        file
    }

    fn change_store(&self, author: Role, changes: &[Change]) {
        let caller = Caller::new(self.identity(author).as_peer().unwrap(), None);
        Kbs::open_for_tool(&self.settings()).unwrap().apply(&caller, changes).unwrap();
    }

    /// What its brokers have written to their standard error.
    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    pub(crate) fn identity(&self, role: Role) -> Identity {
        Identity::load(&self.files(role), role).unwrap()
    }

    /// A new key with a good certificate. The broker does not know it yet.
    pub(crate) fn issue(&self, files: &IdentityConfig, role: Role) -> Identity {
        let key = PrivateKey::random();
        let subject = Subject { key: key.public(), role, attestation_key: None };
        let certificate = self.authority.certify(&subject, SystemTime::now() + YEAR).unwrap();
        files.create(&key, &certificate, self.authority.certificate(), &Trust::default()).unwrap();
        Identity::load(files, role).unwrap()
    }

    pub(crate) fn start(&self) -> (Process, Broker) {
        let mut process = Process(self.command().spawn().unwrap());
        let broker = self.client(&process.ready());
        (process, broker)
    }

    /// The gateway's.
    pub(crate) fn client(&self, address: &Address) -> Broker {
        Broker::remote(std::slice::from_ref(address), &self.identity(Role::Local)).unwrap()
    }

    pub(crate) fn edit(&self, file: &str, from: &str, to: &str) {
        let text = fs::read_to_string(self.path(file)).unwrap();
        assert!(text.contains(from), "{text}");
        fs::write(self.path(file), text.replace(from, to)).unwrap();
    }

    pub(crate) fn command(&self) -> Command {
        self.command_for("kbs.toml")
    }

    pub(crate) fn command_for(&self, config: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hazel-kbs"));
        command
            .arg("--config")
            .arg(self.path(config))
            .env_remove("HAZEL_LOG")
            .env_remove("CREDENTIALS_DIRECTORY")
            .stdout(Stdio::piped())
            .stderr(fs::File::options().create(true).append(true).open(self.path("log")).unwrap());
        command
    }

    #[track_caller]
    pub(crate) fn assert_fails(&self, status: i32, message: &str) {
        let mut process = Process(self.command().stderr(Stdio::piped()).spawn().unwrap());
        assert_eq!(process.exit_status(), Some(status));
        let mut stderr = String::new();
        process.0.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        assert!(
            stderr.lines().any(|line| line.starts_with("hazel-kbs: ") && line.contains(message)),
            "{stderr}"
        );
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}
