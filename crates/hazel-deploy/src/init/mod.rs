//! Makes a deployment, or else leaves things as they were.

mod plan;

use std::fs::File;
use std::sync::Arc;
use std::time::SystemTime;

use hazel_catalog::{Attachment, Change, Limits, Name};
use hazel_control::{
    AttesterConfig, Authority, Broker, EvidenceKind, Identity, IdentityConfig, Policy, PrivateKey, Role,
    Subject, Trust,
};
use hazel_core::{DeviceId, VolumeId, random_bytes};
use hazel_kbs::Kbs;
use hazel_remote::NewDisk;
use hazel_service::{Failure, Size, files};
pub(crate) use plan::{Plan, stored_disk_path};

use crate::deployment::{KBS_CONFIG, LOCAL_CONFIG, REMOTE_CONFIG, TRUSTED};
use crate::new_files::NewFiles;
use crate::options::Options;
use crate::session::{Session, Target};
use crate::{credential, hardware, keys, machine};

const FIRST_TENANT: &str = "default";

/// Makes a deployment with one volume, without starting it.
pub async fn init(options: &Options, target: &Target) -> Result<(), Failure> {
    hazel_service::harden()?;
    Plan::new(options, target)?.carry_out(|_| Ok(())).await?;
    // It may be meant for other machines, so this is no reason to refuse.
    let mut addresses = options.listen.iter().chain(&options.remote_listen).chain(&options.remote_advertise);
    if let Some(address) = addresses.find(|address| address.is_rdma())
        && let Err(error) = hazel_nvmf::Transport::Rdma.check()
    {
        target.messages.say(format_args!("warning: cannot use {address} here: {error}"));
    }
    target.messages.say(format_args!("made a deployment in {:?}; serve it with `hazelctl up`", options.dir));
    Ok(())
}

/// The broker that a new deployment joins, with an admin's session.
struct Founded {
    admin: Session,
    /// Absent where the broker is elsewhere.
    store: Option<(Arc<Kbs>, hazel_kbs::Provisioned)>,
}

impl Plan<'_> {
    /// Makes the deployment, and returns the lock on its directory.
    ///
    /// `open` runs before any file is written. The directory exists by then, as a socket may belong in it.
    pub(crate) async fn carry_out<T>(
        self,
        open: impl FnOnce(&hazel_local::Config) -> Result<T, Failure>,
    ) -> Result<(File, T), Failure> {
        hazel_rt::probe()?;
        let (dir, mut made) = (&self.options.dir, NewFiles::default());
        let lock = made.claim(dir)?;
        let opened = open(&self.local)?;
        let disk = NewDisk::claim(&dir.join(&self.disk), self.options.emulate_metadata)?;
        made.trusted(dir)?;
        self.keys.as_ref().map(|keys| made.keys(keys)).transpose()?;
        let founded = match &self.kbs {
            Some(kbs) => self.found(&kbs.resolve(&dir.join(KBS_CONFIG))).await?,
            None => Founded {
                admin: Target { dir: None, ..self.target.clone() }.session(&[Role::Admin]).await?,
                store: None,
            },
        };
        let mut undo = Vec::new();
        let joined = self.join(&founded, disk, &mut made, &mut undo).await;
        if joined.is_err() && founded.store.is_none() {
            undo.reverse();
            if let Err(error) = founded.admin.broker.apply(undo).await {
                tracing::warn!(
                    "the broker may still list this machine and its tenant; revoke them to free their names: {error}"
                );
            }
        }
        joined?;
        founded.store.into_iter().for_each(|(_, store)| store.keep());
        made.keep();
        keys::advise(self.target, dir, self.keys.as_ref(), self.kbs.is_some());
        Ok((lock, opened))
    }

    /// Makes an authority, an admin and a broker.
    async fn found(&self, kbs: &hazel_kbs::Config) -> Result<Founded, Failure> {
        let (authority, [admin_key, kbs_key]) = (Authority::random(), [(); 2].map(|()| PrivateKey::random()));
        let enrol = |role: Role, key: &PrivateKey, attestation| {
            let machine =
                hardware::machine(role.to_string().parse()?, role, key.public().fingerprint(), attestation)?;
            let subject = Subject { key: key.public(), role, attestation_key: machine.attestation_key };
            Ok::<_, Failure>((
                machine,
                authority.certify(&subject, SystemTime::now() + kbs.certificate_lifetime())?,
            ))
        };
        let unattested = AttesterConfig::default();
        let (admin, admin_certificate) = enrol(Role::Admin, &admin_key, &unattested)?;
        let (broker, broker_certificate) = enrol(Role::Kbs, &kbs_key, &kbs.identity.attestation)?;
        let text = credential::text(&admin_certificate, authority.certificate(), Some(&admin_key));
        let admin_files = self.store_credential(Role::Admin, &text)?;
        kbs.identity
            .machine_key
            .as_ref()
            .map(|source| source.create(&authority.machine_key()))
            .transpose()?;
        kbs.identity.create(&kbs_key, &broker_certificate, authority.certificate(), &Trust::default())?;

        let store = hazel_kbs::Provisioned::create(kbs, authority, vec![admin, broker])?;
        let (backend, identity) = (Arc::new(Kbs::open_for_tool(kbs)?), Identity::load_any(&admin_files)?);
        let mut admin =
            Session::over(Broker::in_process(backend.clone(), identity.as_peer()?)?, &identity).await?;
        admin
            .apply([Change::SetPolicy { policy: self.measured(&[Role::Kbs, Role::Local, Role::Remote])? }])
            .await?;
        Ok(Founded { admin, store: Some((backend, store)) })
    }

    fn store_credential(&self, role: Role, text: &str) -> Result<IdentityConfig, Failure> {
        let file =
            self.keys.as_ref().map_or(self.usual_files(role).certificate, |keys| keys.credential(role));
        files::create(&file, text.as_bytes(), 0o600)?;
        self.keys.as_ref().map(|place| keys::refer(&self.options.dir, place, role)).transpose()?;
        Ok(IdentityConfig::credential(&file))
    }

    fn usual_files(&self, role: Role) -> IdentityConfig {
        IdentityConfig::in_dir(&self.options.dir.join(TRUSTED), role)
    }

    /// A policy that asks these services for what this machine runs now.
    fn measured(&self, services: &[Role]) -> Result<Policy, Failure> {
        let (claims, mut policy) = (hardware::measure(&self.local.identity.attestation)?, Policy::default());
        if claims.kind() != EvidenceKind::Certificate {
            services.iter().for_each(|&role| policy.add(role, claims.to_rule()));
        }
        Ok(policy)
    }

    /// The names of the tenant, the gateway and the server.
    fn names(&self) -> Result<[Name; 3], Failure> {
        let host = || {
            let name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
            format!("{}-{:04x}", name.trim(), u16::from_le_bytes(random_bytes()))
        };
        let names =
            match self.options.name.clone().map(String::from).or_else(|| self.kbs.is_none().then(host)) {
                Some(name) => [name.clone(), format!("{name}-local"), format!("{name}-remote")],
                None => [FIRST_TENANT, "local", "remote"].map(String::from),
            };
        let [tenant, local, remote] = names.map(|name| Name::try_from(name).map_err(Failure::usage));
        Ok([tenant?, local?, remote?])
    }

    /// Gives the broker a gateway, a server, a disk, a tenant and a volume. `undo` gets what would take each back.
    async fn join(
        &self,
        founded: &Founded,
        disk: NewDisk,
        made: &mut NewFiles,
        undo: &mut Vec<Change>,
    ) -> Result<(), Failure> {
        let (dir, admin, [tenant_name, local_name, remote_name]) =
            (&self.options.dir, &founded.admin, self.names()?);
        let broker_for = |identity: &Identity| match &founded.store {
            Some((backend, _)) => Ok::<_, Failure>(Broker::in_process(backend.clone(), identity.as_peer()?)?),
            None => Ok(Broker::remote(&self.target.broker, identity)?),
        };
        let local_files = self.local.identity.resolve(&dir.join(LOCAL_CONFIG));
        let local = machine::enrol_service(admin, local_name, Role::Local, &local_files, undo).await?;
        let remote_files = self.remote.identity.resolve(&dir.join(REMOTE_CONFIG));
        let remote = machine::enrol_service(admin, remote_name, Role::Remote, &remote_files, undo).await?;

        let (device, server) = (DeviceId::random(), broker_for(&remote)?);
        undo.push(Change::RemoveDevice { id: device });
        let address = self.remote.advertise.clone();
        server.apply([Change::AddDevice { id: device, name: None }, Change::Advertise { address }]).await?;
        let (anchor, secret) = (dir.join(&self.remote.anchor), server.anchor_secret(device).await?);
        let disk = disk.provision(&anchor, &remote, device, secret, self.size.bytes())?;
        let disks = server.view().await?.devices.iter().map(|device| device.name.clone()).collect();

        if let Some(kbs) = &self.kbs {
            made.config(dir.join(KBS_CONFIG), kbs)?;
        }
        made.config(dir.join(REMOTE_CONFIG), &self.remote)?;
        let mut settings = self.local.clone();
        settings.tenant = Some(tenant_name.clone());
        made.config(dir.join(LOCAL_CONFIG), &settings)?;

        let gateway = local.public_key().fingerprint();
        let (key, name) = (PrivateKey::random(), tenant_name.clone());
        let limits = Limits::default();
        admin.broker.apply([Change::CreateTenant { name, key: key.public().fingerprint(), limits }]).await?;
        undo.push(Change::RevokeTenant { name: tenant_name });
        let tenant = self.store_tenant(admin, &key, local_files).await?;

        let (id, attachment) = (
            VolumeId::random(),
            Attachment { automatic: true, ..Attachment::new(gateway, false, Vec::new()) },
        );
        let mut changes = vec![
            Change::CreateVolume {
                copies: 1,
                id,
                name: hazel_local::FIRST_VOLUME.parse()?,
                size: self.size.bytes(),
                settings: self.settings,
                disks,
            },
            Change::Attach { volume: id, attachment, takeover: false },
        ];
        if self.kbs.is_none() {
            changes.push(Change::SetPolicy { policy: self.measured(&[Role::Local, Role::Remote])? });
        }
        broker_for(&tenant)?.apply(changes).await?;

        disk.layout().inspect(|layout| self.target.messages.say(format_args!("layout: {layout}")));
        // The journal and the set sectors take their share.
        if let Some(capacity) = disk.capacity().filter(|&capacity| self.size.bytes() > capacity / 8 * 7) {
            let (size, capacity) = (self.size, Size::new(capacity));
            self.target.messages.say(format_args!(
                "warning: a volume of {size} may not fit a disk of {capacity}; writes fail once it is full"
            ));
        }
        disk.keep();
        Ok(())
    }

    /// Where the machine has no key directory, no disk is trusted with the tenant's key.
    async fn store_tenant(
        &self,
        admin: &Session,
        key: &PrivateKey,
        gateway: IdentityConfig,
    ) -> Result<Identity, Failure> {
        let (certificate, authority) =
            (admin.broker.certify(&key.public()).await?, admin.identity.authority()?);
        let own = if self.keys.is_some() {
            self.store_credential(Role::Tenant, &credential::text(&certificate, &authority, Some(key)))?
        } else {
            let own = IdentityConfig { machine_key: gateway.machine_key, ..self.usual_files(Role::Tenant) };
            own.create(key, &certificate, &authority, &Trust::default()).map(|()| own)?
        };
        Ok(Identity::load_any(&own)?)
    }
}
