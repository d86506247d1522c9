//! Who may write to each volume. A session's successor starts only once the old one's commands have drained,
//! and from then on the old one runs none, so a delayed write can never land late.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use hazel_control::Fingerprint;
use hazel_core::{FlushMark, VolumeId};
use hazel_link::{Hello, Server, SessionRefusal, Violation, VolumeFacts, Welcome};
use hazel_nvmf::target::Reply;
use hazel_nvmf::{Command, Payload, Status};
use hazel_store::{Anchor, Disk, Store, Volume};
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockReadGuard};

use crate::Supervisor;
use crate::rivals::{Rival, Rivals};
use crate::writer::Writer;

/// Each command holds it for reading while it runs.
type Gate<D, A> = Arc<RwLock<Seats<D, A>>>;

pub(crate) struct Seats<D, A> {
    /// One, or one for each gateway that shares the volume.
    taken: Vec<Seat>,
    rivals: Arc<Rivals>,
    /// The store that the volume's writer began with. While that runs, it has all that it acknowledged.
    claimed_in: Weak<Store<D, A>>,
    /// Whether the store still had all of the previous writer's acknowledged changes when this writer began.
    kept_all: bool,
}

struct Seat {
    machine: Fingerprint,
    shared: bool,
    number: u64,
    is_revoked: bool,
}

/// The sessions of one disk.
pub struct Sessions<D, A> {
    pub(crate) supervisor: Arc<Supervisor<D, A>>,
    gates: Mutex<BTreeMap<VolumeId, Gate<D, A>>>,
    arrivals: AtomicU64,
}

/// A handshake's place in the order of arrival, which becomes the number of its session.
///
/// A peer that completes a handshake was alive after that began to arrive. So the hello of a dead writer, however long
/// the network held it back, comes in an earlier handshake than its successor's, and cannot depose it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrival(u64);

/// The right to use one volume, until its successor starts, it is revoked, or its store stops.
pub struct Session<D, A> {
    volume: Volume<D, A>,
    pub(crate) ticket: Ticket<D, A>,
    /// Only if the volume is shared.
    rival: Option<Rival>,
}

/// Names one seat.
pub(crate) struct Ticket<D, A> {
    gate: Gate<D, A>,
    number: u64,
}

impl<D, A> Ticket<D, A> {
    /// Keeps a successor from starting for as long as the result is held, unless there is one already.
    pub(crate) async fn enter(&self) -> Option<RwLockReadGuard<'_, Seats<D, A>>> {
        let seats = self.gate.read().await;
        let is_seated = seats.taken.iter().any(|seat| seat.number == self.number && !seat.is_revoked);
        is_seated.then_some(seats)
    }
}

/// Checks that a volume continues the history that a writer knows: that since one salvage, up to one flush.
///
/// A rollback also brings back an earlier writer, so that is asked last.
pub(crate) fn check_history<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    volume: &Volume<D, A>,
    (salvaged_at, flushed): (u64, FlushMark),
    is_own: impl Fn(Writer) -> bool,
) -> Result<(), SessionRefusal> {
    let (writer, mark) = volume.history();
    let is_other = writer.map(|writer| !is_own(writer.into()));
    if store.salvaged_at() > salvaged_at {
        Err(if is_other == Some(true) { SessionRefusal::OtherWriter } else { SessionRefusal::Salvaged })
    } else if store.salvaged_at() < salvaged_at || mark < flushed {
        Err(SessionRefusal::WentBack)
    } else if is_other != Some(false) {
        Err(SessionRefusal::OtherWriter)
    } else {
        Ok(())
    }
}

impl<D: Disk, A: Anchor> Sessions<D, A> {
    /// No sessions yet.
    pub fn new(supervisor: Arc<Supervisor<D, A>>) -> Self {
        Self { supervisor, gates: Mutex::default(), arrivals: AtomicU64::new(1) }
    }

    /// Notes a new handshake. Call it before answering any of that.
    pub fn arrival(&self) -> Arrival {
        Arrival(self.arrivals.fetch_add(1, Ordering::SeqCst))
    }

    /// Answers the hello of a gateway that may have the volume.
    pub async fn admit(
        &self,
        Arrival(number): Arrival,
        machine: Fingerprint,
        hello: Hello,
    ) -> Result<(Session<D, A>, Welcome), SessionRefusal> {
        let store = self.supervisor.store().ok_or(SessionRefusal::Recovering)?;
        let volume = store.volume(hello.volume).ok_or(SessionRefusal::UnknownVolume)?;
        let lacks_writes = || {
            volume.may_lack_writes()
                && !hello.hosts.accept_loss
                && volume.history().0.is_none_or(|last| Writer::from(last).may_share_hosts(hello.hosts))
        };
        if hello.is_probe {
            return Err(if lacks_writes() { SessionRefusal::LostWrites } else { SessionRefusal::Probed });
        }
        let vacant = || {
            Arc::new(
                Seats { taken: Vec::new(), rivals: Arc::default(), claimed_in: Weak::new(), kept_all: false }
                    .into(),
            )
        };
        let gate = Arc::clone(self.gates.lock().entry(hello.volume).or_insert_with(vacant));
        let mut seats = gate.write().await;
        let (last_writer, writer) =
            (volume.history().0.map(Writer::from), Writer::of(machine, hello, hello.writer));
        let is_rival = |seat: &Seat| seat.machine == machine || !(seat.shared && hello.shared);
        match hello.resume {
            _ if seats.taken.iter().any(|seat| is_rival(seat) && number <= seat.number) => {
                return Err(SessionRefusal::Overtaken);
            }
            // The current session goes on: a writer that was replaced must not disturb its successor.
            Some(resume) => {
                let before = Writer::of(machine, hello, resume.writer);
                check_history(&store, &volume, (resume.salvaged_at, resume.mark), |last| {
                    last.is(before) || last.is(writer)
                })?;
            }
            None if lacks_writes() => return Err(SessionRefusal::LostWrites),
            None => {}
        }
        seats.taken.retain(|seat| !is_rival(seat));
        seats.taken.push(Seat { machine, shared: hello.shared, number, is_revoked: false });
        let is_new = last_writer.is_none_or(|last| !last.is(writer));
        if hello.resume.is_none() {
            if is_new {
                let is_unbroken = seats.claimed_in.ptr_eq(&Arc::downgrade(&store));
                seats.kept_all = is_unbroken || last_writer.is_none_or(|it| it == Writer::SEVERAL);
            }
            seats.claimed_in = Arc::downgrade(&store);
        }
        // A name that the volume has already is anchored again, since the attempt that gave it that may have failed.
        let claimed = match hello.resume {
            Some(resume) if resume.has_unsent || !is_new => volume.rename_writer(writer.into()).await,
            _ => volume.claim(writer.into()).await,
        };
        claimed.map_err(|_| SessionRefusal::Recovering)?;
        let spec = volume.spec();
        let facts =
            VolumeFacts { device: store.device(), sectors: spec.sectors, protection: spec.protection };
        // Only an anchored mark is sure to outlive a crash, and a claim is anchored.
        let welcome = Welcome {
            facts,
            mark: hello.resume.map_or(volume.history().1, |resume| resume.mark),
            kept_all: seats.kept_all,
            may_lack_writes: volume.may_lack_writes() && !hello.shared,
            salvaged_at: store.salvaged_at(),
        };
        let rival = hello.shared.then(|| seats.rivals.join());
        drop(seats);
        Ok((Session { volume, rival, ticket: Ticket { gate, number } }, welcome))
    }
}

impl<D: Disk, A: Anchor> Session<D, A> {
    /// Executes a command that arrived on one of this session's queues.
    pub async fn execute(
        &self,
        queue: &Server,
        command: &Command,
        payload: Payload,
    ) -> Result<Reply, Violation> {
        let Some(_running) = self.ticket.enter().await else {
            // Unsigned, so the other end gives this session up too.
            return Ok(Status::COMMAND_SEQUENCE_ERROR.into());
        };
        match &self.rival {
            None => queue.execute(&self.volume, command, payload).await,
            // Boxed, or every command would run in a slot with room for the larger of the two.
            Some(rival) => {
                Box::pin(queue.execute(
                    &rival.guard(&self.volume, hazel_link::round_of(command)),
                    command,
                    payload,
                ))
                .await
            }
        }
    }

    /// Resolves once its store has stopped, after which it can only fail.
    pub(crate) async fn outlived(&self) {
        self.volume.store_stopped().await;
    }

    /// Returns once its last command has finished.
    pub(crate) async fn revoke(&self) {
        let mut seats = self.ticket.gate.write().await;
        seats
            .taken
            .iter_mut()
            .filter(|seat| seat.number == self.ticket.number)
            .for_each(|seat| seat.is_revoked = true);
    }
}
