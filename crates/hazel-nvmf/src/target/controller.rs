//! What the queues of one controller share, across threads.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use tokio::sync::Notify;
use uuid::Uuid;

use super::lease::Lease;
use super::pacing::Start;
use super::served::Served;
use crate::{Credentials, Nqn};

/// The life of a controller, which only moves forward.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// It takes no more I/O. The admin queue stays, since hosts close their I/O queues before they shut down.
    Fenced = 1,
    /// All its connections are closing.
    Ended,
    /// Its last command has finished.
    Gone,
}

/// Who connected to what.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Association {
    pub(super) host: Nqn,
    pub(super) host_id: Uuid,
    pub(super) subsystem: Nqn,
}

pub(super) struct Controller {
    pub(super) id: u16,
    pub(super) association: Association,
    /// What its host has proved.
    pub(super) proof: Option<Credentials>,
    /// `None` for a discovery controller.
    pub(super) served: Option<Arc<Served>>,
    /// The highest queue ID that may connect. Zero until the controller is enabled.
    pub(super) io_queues: AtomicU16,
    /// Whether I/O must wait for another controller of the same host.
    pub(super) paused: AtomicBool,
    /// Whether a newer controller waits for a sign of life from this one.
    pub(super) doubted: AtomicBool,
    /// Set now and then by I/O queues that have had commands.
    pub(super) busy: AtomicBool,
    /// Whether a change of the subsystem's access has ended it.
    pub(super) shut_out: AtomicBool,
    pub(super) start: Start,
    /// Only if other targets serve the namespace too.
    pub(super) lease: Option<Lease>,
    pub(super) fenced_at: OnceLock<Instant>,
    stage: AtomicU8,
    /// Notified after any change that a queue has to act on.
    pub(super) changed: Notify,
}

impl Controller {
    pub(super) fn new(
        id: u16,
        association: Association,
        proof: Option<Credentials>,
        served: Option<Arc<Served>>,
        start: Start,
        lease: Option<Lease>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            association,
            proof,
            served,
            io_queues: 0.into(),
            paused: false.into(),
            doubted: false.into(),
            busy: false.into(),
            shut_out: false.into(),
            start,
            lease,
            fenced_at: OnceLock::new(),
            stage: 0.into(),
            changed: Notify::new(),
        })
    }

    pub(super) fn advance(&self, stage: Stage) {
        self.fenced_at.get_or_init(hazel_rt::now);
        self.stage.fetch_max(stage as u8, SeqCst);
        self.changed.notify_waiters();
    }

    pub(super) fn is_fenced(&self) -> bool {
        self.stage.load(SeqCst) >= Stage::Fenced as u8
    }

    pub(super) fn has_ended(&self) -> bool {
        self.stage.load(SeqCst) >= Stage::Ended as u8
    }

    pub(super) fn is_gone(&self) -> bool {
        self.stage.load(SeqCst) >= Stage::Gone as u8
    }

    /// Whether the two could overwrite each other's retries.
    pub(super) fn is_sibling_of(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.association, &other.association);
        self.id != other.id && ours.host == theirs.host && ours.subsystem == theirs.subsystem
    }

    pub(super) async fn until(&self, reached: impl Fn(&Self) -> bool) {
        loop {
            let changed = self.changed.notified();
            if reached(self) {
                return;
            }
            changed.await;
        }
    }
}

/// A controller, as the application sees it. Any thread may use it, also after the controller has ended.
#[derive(Clone)]
pub struct ControllerHandle {
    pub(super) controller: Arc<Controller>,
    pub(super) registry: Weak<dyn ControllerOwner>,
}

/// Whoever lists controllers, and so has to hear when one ends.
pub(super) trait ControllerOwner: Send + Sync {
    fn end_controller(&self, controller: &Arc<Controller>);
}

impl ControllerHandle {
    /// Its ID, which no other live controller of the target has.
    pub fn id(&self) -> u16 {
        self.controller.id
    }

    /// The name that its host gave.
    pub fn host_nqn(&self) -> &Nqn {
        &self.controller.association.host
    }

    /// Starts no more of its commands and closes all its connections. Commands that have started run to their
    /// end, but their replies may not be sent.
    pub fn end(&self) {
        if let Some(registry) = self.registry.upgrade() {
            registry.end_controller(&self.controller);
        }
    }

    /// Whether its host may have given up on its commands, and sent them again elsewhere. Once true, it stays so, and
    /// a command that fails with a retryable status gets no reply: the host finds its connection closed instead.
    pub fn is_given_up(&self) -> bool {
        // The time of this tick may be from before a standstill.
        if self.controller.lease.as_ref().is_some_and(|lease| !lease.holds(Instant::now())) {
            self.end();
            return true;
        }
        self.controller.is_fenced()
    }

    /// Resolves once the controller has ended, for any reason. Its last commands may still be running.
    pub async fn ended(&self) {
        self.controller.until(Controller::has_ended).await;
    }

    pub(super) fn namespace_lbas(&self) -> u64 {
        self.controller.served.as_ref().map_or(0, |served| served.lbas())
    }
}

impl std::fmt::Debug for ControllerHandle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "controller {} of {:?}", self.id(), self.host_nqn())
    }
}
