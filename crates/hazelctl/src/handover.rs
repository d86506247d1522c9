//! What a host is given in order to connect: options for its commands, and its secrets in files of their own.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use hazel_control::SecretBuffer;
use hazel_control::admin::Portal;
use hazel_deploy::Target;
use hazel_deploy::parse::absolute;
use hazel_nvmf::target::HostRule;
use hazel_nvmf::{Credentials, Nqn, TlsKey, Uuid};
use hazel_service::{Failure, files};
use serde::Serialize;
use zeroize::Zeroizing;

use crate::report::shell_word;

pub(crate) const OWN_HOST_NAME: &str = "/etc/nvme/hostnqn";
const OWN_HOST_ID: &str = "/etc/nvme/hostid";
const UUID_PREFIX: &str = "nqn.2014-08.org.nvmexpress:uuid:";

#[derive(Args)]
pub(crate) struct Handover {
    /// Where the files with the host's secrets go [default: $XDG_STATE_HOME/hazel/hosts]
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    out: Option<PathBuf>,
    /// Put the secrets into the printed commands instead, where every user of the host can see them
    #[arg(long, conflicts_with = "out")]
    print_secrets: bool,
    /// The ID that the host pairs with its name, from its /etc/nvme/hostid
    #[arg(long, value_name = "UUID")]
    host_id: Option<Uuid>,
}

/// How one host connects to one volume.
#[derive(Default)]
pub(crate) struct Instructions {
    /// The words of each command that comes first.
    pub(crate) prepare: Vec<Vec<String>>,
    /// What it adds to the command for each portal.
    pub(crate) options: Zeroizing<Vec<Vec<String>>>,
    /// They have its secrets.
    pub(crate) files: Vec<PathBuf>,
    pub(crate) notes: Vec<String>,
}

/// One host of one volume.
pub(crate) struct HostGrant<'a> {
    pub(crate) name: &'a Nqn,
    pub(crate) rule: &'a HostRule,
    pub(crate) subsystem: Nqn,
}

fn words<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(String::from).into()
}

impl Handover {
    pub(crate) fn instruct(
        &self,
        target: &Target,
        grant: &HostGrant,
        portals: &[Portal],
    ) -> Result<Instructions, Failure> {
        let (mut all, known_id) =
            (Instructions::default(), self.host_id.or_else(|| id_on_this_machine(grant.name)));
        for portal in portals {
            let secrets = grant.rule.credentials();
            // Linux pairs each name with one ID. A name that nvme-cli has made is a machine's own, and goes with the
            // ID that nvme-cli finds there. Any other needs one that differs from that, and so does a config file.
            let has_config = secrets.is_some() && !portal.needs_tls && !self.print_secrets;
            let needs_id = has_config || !grant.name.as_str().starts_with(UUID_PREFIX);
            let id = known_id.or_else(|| needs_id.then(|| id_from(grant.name)));
            let mut options = words(["--hostnqn", grant.name.as_str()]);
            options.extend(id.into_iter().flat_map(|id| words(["--hostid", &id.to_string()])));
            match secrets {
                None => {}
                Some(secrets) if self.print_secrets => options.extend(secret_options(secrets, portal)),
                Some(secrets) if portal.needs_tls => self.hand_tls_key(target, grant, secrets, &mut all)?,
                Some(secrets) => {
                    let config = nvme_config(grant, id.unwrap_or_default(), secrets, portal);
                    let file =
                        self.save(target, grant, &format!("{}.json", all.options.len()), &config, &mut all)?;
                    options.extend(words(["--config", &file]));
                    note_timeout(grant, &mut all);
                }
            }
            if known_id != id {
                note_once(
                    &mut all,
                    "note: if the host uses that name for other storage too, give its ID with --host-id"
                        .into(),
                );
            }
            all.options.push(options);
        }
        if let [first, ..] = &all.files[..] {
            let place = first.parent().unwrap_or(first);
            all.notes.push(format!(
                "note: the secrets are in {place:?}; a host elsewhere needs a copy of the file that is named"
            ));
        }
        Ok(all)
    }

    /// The kernel's keyring takes it, which leaves the command that connects as it is for any host.
    fn hand_tls_key(
        &self,
        target: &Target,
        grant: &HostGrant,
        secrets: &Credentials,
        all: &mut Instructions,
    ) -> Result<(), Failure> {
        if all.prepare.is_empty() {
            let line = Zeroizing::new(
                [&TlsKey::of(secrets).psk(grant.name, &grant.subsystem).expose(), "\n"].concat(),
            );
            let file = self.save(target, grant, "psk", line.as_bytes(), all)?;
            all.prepare.push(words(["nvme", "tls-key", "--import", "--keyfile", &file]));
            all.notes.push(
                "note: for TLS, the host needs Linux 6.12, nvme-cli 2.13 and a running tlshd, and imports its key after each boot".into(),
            );
        }
        Ok(())
    }

    /// Returns the file's path.
    fn save(
        &self,
        target: &Target,
        grant: &HostGrant,
        ending: &str,
        contents: &[u8],
        all: &mut Instructions,
    ) -> Result<String, Failure> {
        let dir = match &self.out {
            Some(dir) => dir.clone(),
            None => hazel_deploy::keys::usual_place(target.dir.as_deref(), "--out DIR")?.join("hosts"),
        };
        let volume = grant.subsystem.as_str().trim_start_matches(UUID_PREFIX);
        let path = dir.join(format!("{volume:.8}-{:.8}.{ending}", id_from(grant.name).to_string()));
        let text = path
            .to_str()
            .ok_or_else(|| Failure::usage(format!("{path:?} is not UTF-8; give another --out")))?
            .into();
        files::ensure_dirs(&dir, 0o700).and_then(|()| files::put(&path, contents, 0o600))?;
        all.files.push(path);
        Ok(text)
    }
}

fn note_once(all: &mut Instructions, note: String) {
    if !all.notes.contains(&note) {
        all.notes.push(note);
    }
}

fn note_timeout(grant: &HostGrant, all: &mut Instructions) {
    let find = format!("grep -lxF {} /sys/class/nvme/*/subsysnqn", shell_word(grant.subsystem.as_str()));
    let note = "note: beside --config, nvme-cli 2.13 drops --ctrl-loss-tmo, so there also run";
    note_once(all, format!("{note}: for f in $({find}); do echo -1 >\"${{f%/*}}/ctrl_loss_tmo\"; done"));
}

fn secret_options(secrets: &Credentials, portal: &Portal) -> Vec<String> {
    match portal.needs_tls {
        true => words(["--tls-key", &TlsKey::of(secrets).expose()]),
        false => words([
            "--dhchap-secret",
            &secrets.host().expose(),
            "--dhchap-ctrl-secret",
            &secrets.controller().expose(),
        ]),
    }
}

/// The file that `nvme connect --config` takes. Some versions connect to all that it lists, so it has one portal.
fn nvme_config(grant: &HostGrant, id: Uuid, secrets: &Credentials, portal: &Portal) -> SecretBuffer {
    #[derive(Serialize)]
    struct Host<'a> {
        hostnqn: &'a str,
        hostid: Uuid,
        dhchap_key: &'a str,
        subsystems: [Subsystem<'a>; 1],
    }
    #[derive(Serialize)]
    struct Subsystem<'a> {
        nqn: &'a str,
        ports: [Port<'a>; 1],
    }
    #[derive(Serialize)]
    struct Port<'a> {
        transport: &'a str,
        traddr: &'a str,
        trsvcid: String,
        reconnect_delay: u32,
        dhchap_key: &'a str,
        dhchap_ctrl_key: &'a str,
    }
    let (dhchap_key, dhchap_ctrl_key) = (&*secrets.host().expose(), &*secrets.controller().expose());
    let (transport, traddr, trsvcid) = (&portal.transport, &portal.host, portal.port.to_string());
    let ports = [Port { transport, traddr, trsvcid, reconnect_delay: 2, dhchap_key, dhchap_ctrl_key }];
    let subsystems = [Subsystem { nqn: grant.subsystem.as_str(), ports }];
    SecretBuffer::json(&[Host { hostnqn: grant.name.as_str(), hostid: id, dhchap_key, subsystems }])
}

/// The ID that this machine pairs with a name: in a connection that it has, or else as its own.
fn id_on_this_machine(host: &Nqn) -> Option<Uuid> {
    let pair = |name: &Path, id: &Path| {
        fs::read_to_string(name).ok().filter(|name| name.trim() == host.as_str())?;
        fs::read_to_string(id).ok()?.trim().parse().ok()
    };
    let mut controllers =
        fs::read_dir("/sys/class/nvme").into_iter().flatten().flatten().map(|entry| entry.path());
    controllers
        .find_map(|controller| pair(&controller.join("hostnqn"), &controller.join("hostid")))
        .or_else(|| pair(OWN_HOST_NAME.as_ref(), OWN_HOST_ID.as_ref()))
}

/// The ID in a name, or else one that follows from the name.
fn id_from(host: &Nqn) -> Uuid {
    let hashed = || {
        let mut bytes = [0; 16];
        blake3::Hasher::new().update(host.as_str().as_bytes()).finalize_xof().fill(&mut bytes);
        Uuid::from_bytes(bytes)
    };
    host.as_str().strip_prefix(UUID_PREFIX).and_then(|id| id.parse().ok()).unwrap_or_else(hashed)
}
