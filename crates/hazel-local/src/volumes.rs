//! The volumes that are attached to this gateway, kept as the broker lists them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use hazel_catalog::{Attachment, Settings, View, Volume};
use hazel_control::CatalogWatcher;
use hazel_control::admin::Portal;
use hazel_core::VolumeId;
use hazel_nvmf::Endpoint;
use hazel_nvmf::target::{Subsystem, Target};
use hazel_rt::WorkerHandle;
use hazel_service::Shutdown;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use crate::custody::Custody;
use crate::handle::SharedState;
use crate::import_deadline::ImportDeadline;
use crate::nbd::NbdFrontEnd;
use crate::stack::{Part, Stack};
use crate::{Config, Connected, Copies, Problem, Secrets, export};

/// The layers of a volume that is served.
pub(crate) struct Served<D: Part> {
    pub(crate) stack: Stack<D>,
    pub(crate) common: Arc<SharedState>,
    pub(crate) secrets: Option<Arc<Secrets>>,
    pub(crate) copies: Arc<Copies<Connected<D>>>,
    pub(crate) is_on_nbd: AtomicBool,
}

impl<D: Part> Served<D> {
    /// The gravest of its parts' problems.
    pub(crate) fn problem(&self) -> Option<Problem> {
        let is_held_back = self.secrets.as_ref().is_some_and(|secrets| secrets.is_held_back());
        let held_back = is_held_back
            .then(|| Problem::Waiting("its writes wait until the broker has their key again".into()));
        self.copies.problem().max(held_back)
    }

    /// Lets go of its disks. It returns once the writes that could not be flushed are saved.
    pub(crate) async fn disconnect(&self) {
        let releases: Vec<_> = self.copies.disconnect().into_iter().map(|link| link.released).collect();
        for released in releases {
            released.requested().await;
        }
    }
}

pub(crate) enum Phase<D: Part> {
    Waiting(Problem),
    /// Hosts may connect, and their first request has it taken over.
    Standby,
    Online(Arc<Served<D>>),
    Failed(String),
    /// Its hosts are cut off, and its keys are erased.
    Gone {
        flushed: bool,
    },
}

/// One attachment of one volume.
pub(crate) struct Entry<D: Part> {
    pub(crate) attachment: Attachment,
    pub(crate) is_at_home: bool,
    /// As the broker last listed it.
    pub(crate) volume: watch::Sender<Volume>,
    pub(crate) phase: watch::Sender<Phase<D>>,
    pub(crate) subsystem: Mutex<Option<Subsystem>>,
    /// Its layers, from before they serve anything until they are taken down.
    pub(crate) layers: Mutex<Option<Arc<Served<D>>>>,
    pub(crate) stop: Shutdown,
    /// Its tenant has stopped it, so it stays down although it is still listed.
    pub(crate) held: AtomicBool,
    /// Its tenant wants it served even if it may lack acknowledged writes.
    pub(crate) accepts_loss: AtomicBool,
    pub(crate) import_deadline: ImportDeadline,
}

impl<D: Part> Entry<D> {
    pub(crate) fn volume(&self) -> Volume {
        self.volume.borrow().clone()
    }

    /// Clients choose both IDs, so those alone must not hand these keys to whoever lists them again.
    fn is_for(&self, listed: &Volume, attachment: &Attachment) -> bool {
        let own = self.volume.borrow();
        (attachment.id, attachment.shared) == (self.attachment.id, self.attachment.shared)
            && (&listed.tenant, listed.placement.stripes()) == (&own.tenant, own.placement.stripes())
            // Disks come and go only in a new epoch, and only the keeper follows those.
            && (listed.placement.epoch != own.placement.epoch || listed.placement.devices().eq(own.placement.devices()))
            && Settings { strict: own.settings.strict, ..listed.settings } == own.settings
            && (listed.is_private(), listed.known_as) == (own.is_private(), own.known_as)
    }

    /// Tells the target its place among the volume's gateways.
    fn note_sharers(&self, listed: &Volume) {
        let (subsystem, machine) = (self.subsystem.lock(), self.attachment.machine);
        let Some(subsystem) = subsystem.as_ref() else { return };
        let has_others = listed.attachments.iter().any(|it| it.shared || it.standby);
        if let Some(position) = listed.attachments.iter().position(|it| has_others && it.machine == machine) {
            subsystem.share(position);
        }
        subsystem.set_optimized(listed.is_served_by(machine));
    }

    pub(crate) fn is_standby(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Standby)
    }

    pub(crate) fn is_held(&self) -> bool {
        self.held.load(Ordering::SeqCst)
    }

    /// Its layers, or why it has none.
    pub(crate) fn served(&self) -> Result<Arc<Served<D>>, String> {
        match &*self.phase.borrow() {
            Phase::Online(served) => Ok(served.clone()),
            Phase::Waiting(problem) => Err(problem.to_string()),
            Phase::Standby => Err("this gateway is only its standby; use the active one".into()),
            Phase::Failed(cause) => Err(cause.clone()),
            Phase::Gone { .. } => Err("it is being detached".into()),
        }
    }

    /// Whether it is not served yet, and needs nobody's help.
    pub(crate) fn is_waiting(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Waiting(Problem::Waiting(_)))
    }

    /// Why its requests would wait or fail now, if so.
    pub(crate) fn problem(&self) -> Option<Problem> {
        match &*self.phase.borrow() {
            Phase::Online(served) => served.problem(),
            Phase::Waiting(problem) => Some(problem.clone()),
            Phase::Standby => None,
            Phase::Failed(cause) => Some(Problem::Failed(cause.clone())),
            Phase::Gone { .. } => Some(Problem::Failed("it is being detached".into())),
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Gone { .. })
    }

    pub(crate) async fn until(&self, reached: impl Fn(&Self) -> bool) {
        let mut phases = self.phase.subscribe();
        while !reached(self) {
            hazel_service::changed(&mut phases).await;
        }
    }

    /// The names of the hosts that are connected now.
    pub(crate) fn hosts(&self) -> Vec<String> {
        let nvme = self.subsystem.lock().as_ref().map(Subsystem::hosts).unwrap_or_default();
        let nbd = self.served().map_or(0, |it| it.common.nbd_clients.load(Ordering::SeqCst));
        nvme.iter().map(ToString::to_string).chain(std::iter::repeat_n("nbd".into(), nbd)).collect()
    }
}

pub(crate) struct Volumes<D: Part> {
    /// As they were last reloaded.
    pub(crate) config: Mutex<Arc<Config>>,
    pub(crate) watcher: Arc<CatalogWatcher>,
    pub(crate) target: Target,
    pub(crate) nbd: NbdFrontEnd<D>,
    pub(crate) workers: Vec<WorkerHandle>,
    pub(crate) endpoints: OnceLock<Vec<Endpoint>>,
    pub(crate) custody: Mutex<Custody>,
    /// The view that the entries were last brought into line with.
    pub(crate) in_force: Mutex<Arc<View>>,
    pub(crate) entries: Mutex<BTreeMap<VolumeId, Arc<Entry<D>>>>,
    /// Each new entry, for the task that serves it.
    pub(crate) arrivals: mpsc::UnboundedSender<Arc<Entry<D>>>,
}

impl<D: Part> Volumes<D> {
    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.lock().clone()
    }

    /// Oldest first.
    pub(crate) fn all(&self) -> Vec<Arc<Entry<D>>> {
        let (view, mut entries) = (self.watcher.view().unwrap_or_default(), self.entries.lock().clone());
        let listed: Vec<_> = view.volumes.iter().filter_map(|volume| entries.remove(&volume.id)).collect();
        listed.into_iter().chain(entries.into_values()).collect()
    }

    /// Puts the newest view into force, unless it already is.
    pub(crate) fn conform(&self) {
        let is_in_force = {
            // The lock waits for a pass that has begun.
            let _entries = self.entries.lock();
            self.watcher.view().is_some_and(|view| Arc::ptr_eq(&view, &self.in_force.lock()))
        };
        if !is_in_force {
            self.reconcile();
        }
    }

    /// Puts the newest view into force. When this returns, no host is served that it does not allow.
    pub(crate) fn reconcile(&self) {
        let (mut entries, key) = (self.entries.lock(), self.watcher.key());
        let Some(view) = self.watcher.view() else { return };
        self.custody.lock().follow(&view);
        let was_suspended = std::mem::replace(&mut *self.in_force.lock(), view.clone()).is_suspended;
        let attached =
            view.volumes.iter().filter_map(|volume| Some((volume.id, (volume, volume.attachment_to(key)?))));
        let wanted: BTreeMap<_, _> = attached.clone().collect();
        entries.retain(|id, entry| {
            let listed = wanted.get(id).filter(|(volume, attachment)| entry.is_for(volume, attachment));
            let access = match listed {
                Some((volume, _))
                    if *entry.volume.borrow() == **volume && was_suspended == view.is_suspended =>
                {
                    return !entry.is_gone() || entry.is_held();
                }
                Some(&(volume, _)) => {
                    entry.volume.send_replace(volume.clone());
                    entry.served().iter().for_each(|served| served.common.configure(volume));
                    entry.note_sharers(volume);
                    export::access(&self.config(), volume, entry.is_at_home, view.is_suspended)
                }
                None => {
                    entry.stop.request();
                    hazel_nvmf::target::Access::only([])
                }
            };
            entry.subsystem.lock().as_ref().inspect(|subsystem| subsystem.set_access(access));
            !entry.is_gone() || listed.is_some() && entry.is_held()
        });
        for (id, (volume, attachment)) in attached {
            // A volume that an import or a rollback has replaced must first let go of the NQN.
            let has_its_nqn = |other: &Arc<Entry<D>>| other.volume.borrow().public_id() == volume.public_id();
            if entries.contains_key(&id) || volume.known_as.is_some() && entries.values().any(has_its_nqn) {
                continue;
            }
            let is_at_home = self.config().tenant.as_ref() == Some(&volume.tenant);
            // Until it is served, a host is told "busy" and tries again, instead of "unknown", on which it gives up.
            let subsystem = self.target.add_subsystem(
                export::nqn(volume),
                export::access(&self.config(), volume, is_at_home, view.is_suspended),
            );
            let entry = Arc::new(Entry {
                attachment: attachment.clone(),
                is_at_home,
                volume: watch::Sender::new(volume.clone()),
                phase: watch::Sender::new(Phase::Waiting(Problem::Waiting("it is being opened".into()))),
                subsystem: subsystem.ok().into(),
                layers: Mutex::default(),
                stop: Shutdown::new(),
                held: false.into(),
                accepts_loss: false.into(),
                import_deadline: ImportDeadline::new(),
            });
            entry.note_sharers(volume);
            entries.insert(id, entry.clone());
            drop(self.arrivals.send(entry));
        }
    }

    /// Where a volume is reached from here or from a `reader` elsewhere, and notes on who else can.
    pub(crate) fn describe(
        &self,
        entry: &Entry<D>,
        reader: Option<SocketAddr>,
    ) -> (Vec<Portal>, Vec<String>) {
        let (volume, endpoints) = (entry.volume(), self.endpoints.get().map_or(&[][..], Vec::as_slice));
        let mut notes = export::notes(
            &self.config(),
            &volume,
            &export::access(&self.config(), &volume, entry.is_at_home, false),
            endpoints,
        );
        if !entry.is_at_home {
            notes.push(
                "note: its hosts must authenticate, since it is not of the `tenant` in local.toml".into(),
            );
        }
        if entry.served().is_ok_and(|served| served.is_on_nbd.load(Ordering::SeqCst)) {
            notes.extend(self.nbd.describe(&volume, reader));
        }
        (crate::portal::portals(endpoints, reader, self.config().allows_plaintext(entry.is_at_home)), notes)
    }

    pub(crate) fn ready_message(&self, entry: &Entry<D>) -> String {
        let (volume, (portals, notes)) = (entry.volume(), self.describe(entry, None));
        let commands = portals
            .iter()
            .map(|portal| crate::connect_command(portal, &export::nqn(&volume)).join(" "))
            .collect();
        [vec![export::headline(&volume)], commands, notes].concat().join("\n")
    }
}
