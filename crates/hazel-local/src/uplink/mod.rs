//! A volume's link to `hazel-remote`, which outlives any one session.
//!
//! Hosts assume that a write cache survives a reconnect, so this makes it true. It keeps each acknowledged
//! change until a flush covers it, and sends them all again before a new session serves anything else. While the server is
//! away it also saves them, for its own successor to send.

mod budget;
mod device;
mod log;
mod maintain;
mod saved;

use std::ops::Range;
use std::pin::pin;
use std::sync::atomic::{AtomicU16, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use budget::ResendBudget;
pub use device::Resending;
use hazel_core::{Clock, FlushMark, IoError, Key, RangeLocks, SealedDevice, VolumeId};
use hazel_link::{Client, Hello, Hosts, Resume, SessionRefusal, Transport, VolumeFacts, Welcome, WriterName};
use hazel_nvmf::host;
use log::{Index, Log};
use parking_lot::Mutex;
pub use saved::{LogStorage, Saved};
use tokio::sync::Notify;

use crate::Problem;

/// Starts sessions.
pub trait Dialer {
    /// Keeps a session's connections open until it is dropped.
    type Connection;
    /// What other threads need to join a session.
    type Ticket: Ticket;

    /// Connects, authenticates both ends, and says `hello`.
    async fn dial(&self, hello: Hello) -> Result<Dialed<Self>, DialError>;
}

/// A new session.
pub struct Dialed<D: Dialer + ?Sized> {
    /// Its connections.
    pub connection: D::Connection,
    /// The way to open its queues.
    pub ticket: D::Ticket,
    /// What both ends derive their MAC keys from.
    pub secret: Key,
    /// What the server said.
    pub welcome: Welcome,
}

/// Opens the queues of one session, on any thread.
pub trait Ticket {
    /// One queue.
    type Transport: Transport;

    /// Opens a queue. Numbers start at 1, and each is used once.
    async fn open(&self, queue: u16) -> Result<Self::Transport, host::Error>;

    /// Resolves with the cause once the session's connection has ended.
    async fn closed(&self) -> host::Error;
}

/// Why no session started.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DialError {
    /// Nobody authentic answered.
    #[error("{0}")]
    Unreachable(String),
    /// The server answered no.
    #[error(transparent)]
    Refused(#[from] SessionRefusal),
}

/// Why a volume is given up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum VolumeFailure {
    /// The server does not take this writer. An operator can put a rollback or a loss right.
    #[error("the server refuses it: {0}")]
    Refused(SessionRefusal),
    /// Its owner has closed the link.
    #[error("it is detached")]
    Closed,
    /// The server and the broker disagree.
    #[error("the broker lists it as {expected}, but the server has {found}")]
    Mismatch {
        /// What the broker says.
        expected: VolumeFacts,
        /// What the server says.
        found: VolumeFacts,
    },
}

/// What all threads share of one volume's link. [`maintain`](Self::maintain) must run for as long as it is used.
pub struct Uplink<T> {
    volume: VolumeId,
    facts: VolumeFacts,
    /// Another writer's later change must never be undone, so each is flushed and none is kept.
    is_shared: bool,
    time_limit: Duration,
    /// Changes with time while requests are being answered.
    answered: AtomicU64,
    /// Allows one change in flight for each sector, so that the log's order is the server's.
    locks: RangeLocks,
    state: Mutex<State<T>>,
    /// Signals any change of `state` that somebody may wait for, and the end of a session.
    changed: Notify,
}

struct State<T> {
    /// Set only once everything was resent.
    session: Option<Arc<Session<T>>>,
    failure: Option<VolumeFailure>,
    writer: WriterName,
    /// One that no run of any gateway has had.
    next_writer: WriterName,
    /// With the latest mark that the server has anchored for us. Absent until the first session.
    resume: Option<Resume>,
    hosts: Hosts,
    log: Log,
    /// Whether a change waits for room in the log.
    is_flush_wanted: bool,
    stored: Stored,
    /// Set while the server or some copy of the storage still ties changes to this writer's name.
    needs_new_name: bool,
    /// Set while some copy of the storage may have that name. Nothing may be served under it, or that copy could come
    /// back and pass for all that was unflushed.
    is_name_saved: bool,
    /// What the server said in the first session.
    kept_all: bool,
    /// Why the last session ended, or did not start.
    last_cause: Option<String>,
}

/// What the [`LogStorage`] holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stored {
    Nothing,
    /// All of the log, and this much of a rollback.
    Log {
        went_back: bool,
    },
    /// What must be gone before the next session serves anything.
    Obsolete,
}

struct Session<T> {
    ticket: T,
    secret: Key,
    queues: AtomicU16,
    /// The [round](hazel_link::Round) that changes are sent in.
    round: AtomicU16,
    /// Why it ended. From then on, none of its acknowledgements counts.
    ended: OnceLock<String>,
    /// Set before it serves anything.
    owed: OnceLock<Vec<Owed>>,
}

/// An acknowledged change that the disk refused when it was resent, and why. The server may hold older data
/// there, so those reads fail, and so does every flush.
type Owed = (Range<u64>, IoError);

impl<T> Session<T> {
    fn owed(&self) -> &[Owed] {
        self.owed.get().map_or(&[], Vec::as_slice)
    }

    /// A sector of the range that is owed.
    fn owed_in(&self, sectors: &Range<u64>) -> Option<u64> {
        let (owed, _) =
            self.owed().iter().find(|(owed, _)| owed.start < sectors.end && sectors.start < owed.end)?;
        Some(owed.start.max(sectors.start))
    }

    fn is_live(&self) -> bool {
        self.ended.get().is_none()
    }
}

struct Queue<T: Ticket> {
    session: Arc<Session<T>>,
    client: Client<T::Transport>,
}

impl<T: Ticket> Uplink<T> {
    /// A link whose requests wait up to `time_limit`. Its `writer` must be random.
    pub fn new(
        volume: VolumeId,
        facts: VolumeFacts,
        writer: WriterName,
        hosts: Hosts,
        budget: Arc<ResendBudget>,
        time_limit: Duration,
    ) -> Self {
        let state = Mutex::new(State {
            session: None,
            failure: None,
            writer,
            next_writer: WriterName(writer.0.wrapping_add(1)),
            resume: None,
            hosts,
            log: Log::new(budget),
            is_flush_wanted: false,
            stored: Stored::Nothing,
            needs_new_name: false,
            is_name_saved: false,
            kept_all: false,
            last_cause: None,
        });
        Self {
            volume,
            facts,
            is_shared: false,
            time_limit,
            answered: 0.into(),
            locks: RangeLocks::default(),
            state,
            changed: Notify::new(),
        }
    }

    /// Makes it go on where an earlier run left off.
    #[must_use]
    pub fn restored(mut self, saved: Saved) -> Self {
        let state = self.state.get_mut();
        (state.writer, state.resume) = (saved.writer, Some(saved.resume));
        (state.stored, state.needs_new_name) = (Stored::Log { went_back: saved.went_back }, true);
        state.is_name_saved = !self.is_shared;
        state.failure = saved.went_back.then_some(VolumeFailure::Refused(SessionRefusal::WentBack));
        saved.fill(&mut state.log);
        self
    }

    /// It counts from the next hello on.
    pub fn set_hosts(&self, hosts: Hosts) {
        self.state.lock().hosts = hosts;
    }

    /// Makes it a link to a volume that other gateways write to as well.
    #[must_use]
    pub fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    pub(crate) fn kept_all(&self) -> bool {
        self.state.lock().kept_all
    }

    /// Why requests would wait or fail now, if so.
    pub fn problem(&self) -> Option<Problem> {
        let state = self.state.lock();
        match (state.failure, &state.session) {
            (Some(failure), _) => Some(failure.into()),
            (_, Some(session)) if session.is_live() => None,
            _ => Some(Problem::Waiting(format!(
                "waiting for the server: {}",
                state.last_cause.as_deref().unwrap_or("it does not answer")
            ))),
        }
    }

    /// Fails every request from now on.
    pub fn close(&self) {
        let session = {
            let mut state = self.state.lock();
            state.failure = Some(VolumeFailure::Closed);
            state.session.take()
        };
        session.inspect(|session| self.end(session, || VolumeFailure::Closed.to_string()));
        self.changed.notify_waiters();
    }

    async fn closed(&self) {
        self.until(|state| (state.failure == Some(VolumeFailure::Closed)).then_some(())).await;
    }

    /// Waits until a session serves requests.
    pub async fn connected(&self) -> Result<(), VolumeFailure> {
        self.session().await.map(drop)
    }

    async fn session(&self) -> Result<Arc<Session<T>>, VolumeFailure> {
        self.until(|state| {
            state.failure.map(Err).or_else(|| state.session.clone().filter(|it| it.is_live()).map(Ok))
        })
        .await
    }

    async fn until<R>(&self, mut ready: impl FnMut(&mut State<T>) -> Option<R>) -> R {
        loop {
            let changed = self.changed.notified();
            let found = ready(&mut self.state.lock());
            match found {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }

    /// Gives up on `work` once the server has answered no request of this link for as long as the time limit. A slow
    /// link is no reason to start again, since it would be as slow then.
    ///
    /// On the data path, pin `work` first, here and for [`attempt`](Self::attempt). A future that is passed by value
    /// takes its room once more at each level, and every request copies all of that.
    async fn within_time_limit<R>(
        &self,
        clock: &impl Clock,
        work: impl Future<Output = Result<R, IoError>>,
    ) -> Result<R, IoError> {
        let outcome = self.while_others_progress(clock, work).await;
        // It changes only a few times within the time limit, so that threads do not fight over its cache line.
        let period = u64::try_from(clock.now().as_millis() / (self.time_limit.as_millis() / 8).max(1))
            .unwrap_or(u64::MAX);
        if !matches!(outcome, Err(IoError::Unavailable)) && self.answered.load(Ordering::Relaxed) != period {
            self.answered.store(period, Ordering::Relaxed);
        }
        outcome
    }

    /// The same for work whose answer is no sign of progress.
    async fn while_others_progress<R>(
        &self,
        clock: &impl Clock,
        work: impl Future<Output = Result<R, IoError>>,
    ) -> Result<R, IoError> {
        let mut work = pin!(work);
        loop {
            let answered = self.answered.load(Ordering::Relaxed);
            match clock.timeout(self.time_limit, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) if self.answered.load(Ordering::Relaxed) == answered => {
                    return Err(IoError::Unavailable);
                }
                Err(_) => {}
            }
        }
    }

    fn end(&self, session: &Session<T>, cause: impl FnOnce() -> String) {
        session.ended.get_or_init(cause);
        self.changed.notify_waiters();
    }

    async fn open(&self, session: Arc<Session<T>>) -> Option<Queue<T>> {
        // A queue that is dropped half open takes its controller with it.
        let unfinished = EndOnDrop { uplink: self, session: &session };
        let number = session.queues.fetch_add(1, Ordering::SeqCst) + 1;
        let transport = session
            .ticket
            .open(number)
            .await
            .map_err(|error| self.end(&session, || error.to_string()))
            .ok()?;
        std::mem::forget(unfinished);
        Some(Queue { client: Client::new(transport, &session.secret, number), session })
    }

    /// Runs a request, and ends the session unless its outcome is certain. That includes being dropped.
    async fn attempt<R>(
        &self,
        queue: &Queue<T>,
        request: impl Future<Output = Result<R, IoError>>,
    ) -> Result<R, IoError> {
        let unfinished = EndOnDrop { uplink: self, session: &queue.session };
        let outcome = request.await;
        std::mem::forget(unfinished);
        if matches!(outcome, Err(IoError::Unavailable)) {
            self.end(&queue.session, || {
                queue.client.broken().map_or("its store has stopped".into(), |it| it.to_string())
            });
        }
        outcome
    }

    /// Waits until the log may take a change, given `extra` bytes. Returns `false` if other logs have all the room,
    /// since those may be waiting for a server that never comes back.
    ///
    /// It fails while a full disk refuses a resend. No flush can make room then, and a change that waited would keep its
    /// locks from the trims that could.
    async fn room_in_log(&self, extra: usize) -> Result<bool, IoError> {
        loop {
            let changed = self.changed.notified();
            let was_wanted = {
                let mut state = self.state.lock();
                let has_room = state.log.has_room(extra) || state.failure.is_some();
                if has_room || state.log.kept_bytes() == 0 {
                    return Ok(has_room);
                }
                if state.session.iter().flat_map(|it| it.owed()).any(|(_, error)| *error == IoError::NoSpace)
                {
                    return Err(IoError::NoSpace);
                }
                std::mem::replace(&mut state.is_flush_wanted, true)
            };
            if was_wanted { changed.await } else { self.changed.notify_waiters() }
        }
    }

    /// Flushes, and releases the changes before `end`. This session must have acknowledged them all by now.
    async fn flush_until(&self, queue: &Queue<T>, end: Index) -> Result<FlushMark, IoError> {
        let mark = queue.client.flush().await?;
        let mut state = self.state.lock();
        state.resume.iter_mut().for_each(|resume| resume.mark = resume.mark.max(mark));
        state.log.release(end);
        if std::mem::take(&mut state.is_flush_wanted) {
            self.changed.notify_waiters();
        }
        Ok(mark)
    }

    /// Flushes all that was acknowledged so far.
    async fn flush(&self, queue: &Queue<T>) -> Result<FlushMark, IoError> {
        if let Some((_, error)) = queue.session.owed().first() {
            return Err(*error);
        }
        let end = {
            let state = self.state.lock();
            // Once a session has ended, the log may hold changes that only its successor has seen.
            queue.session.is_live().then(|| state.log.end())
        };
        self.flush_until(queue, end.ok_or(IoError::Unavailable)?).await
    }
}

struct EndOnDrop<'a, T: Ticket> {
    uplink: &'a Uplink<T>,
    session: &'a Session<T>,
}

impl<T: Ticket> Drop for EndOnDrop<'_, T> {
    fn drop(&mut self) {
        self.uplink.end(self.session, || "a request was not answered in time".into());
    }
}
