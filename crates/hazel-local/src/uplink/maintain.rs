//! The task that keeps an uplink connected: it dials, resends, and flushes so that the log stays short.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::future::join_all;
use hazel_core::{Clock, IoError, SealedDevice};
use hazel_link::{Hello, Resume, SessionRefusal, Welcome};
use hazel_service::RateLimit;

use super::log::{Index, Resend};
use super::{
    DialError, Dialed, Dialer, LogStorage, Owed, Queue, Saved, Session, State, Stored, Ticket, Uplink,
    VolumeFailure,
};
use crate::Problem;

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_millis(500);
const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// Resends between two flushes. Each flush keeps its progress, even if the link breaks again soon after.
const RESEND_BATCH: usize = 64;

static SAVE_FAILURES: RateLimit = RateLimit::new();

const WENT_BACK: VolumeFailure = VolumeFailure::Refused(SessionRefusal::WentBack);

impl<T> State<T> {
    fn take_new_name(&mut self) {
        (self.writer, self.needs_new_name, self.is_name_saved) = (self.next_writer, false, false);
        self.next_writer.0 = self.next_writer.0.wrapping_add(1);
    }

    fn outdate_storage(&mut self) {
        if self.stored != Stored::Nothing {
            self.stored = Stored::Obsolete;
        }
    }

    /// Gives up the history that it knew, and what it would have resent into that.
    fn start_afresh(&mut self) {
        self.log.clear();
        self.take_new_name();
        self.outdate_storage();
        self.resume = None;
    }

    /// Clears a failure that an operator has put right. A closed link stays closed.
    fn set_failure(&mut self, failure: Option<VolumeFailure>) -> bool {
        self.failure != Some(VolumeFailure::Closed)
            && std::mem::replace(&mut self.failure, failure) != failure
    }
}

impl<T: Ticket> Uplink<T> {
    /// Keeps a session going, and returns only once the volume is closed or has failed for good.
    pub async fn maintain(
        &self,
        dialer: &impl Dialer<Ticket = T>,
        storage: &impl LogStorage,
        clock: &impl Clock,
    ) -> VolumeFailure {
        let (mut pause, mut last_cause, mut has_served) = (FIRST_RETRY, None, false);
        let failure = loop {
            let started = clock.now();
            let hello = {
                let State { writer, resume, hosts, ref log, .. } = *self.state.lock();
                let resume = resume.map(|resume| Resume { has_unsent: log.kept_bytes() > 0, ..resume });
                Hello { volume: self.volume, writer, resume, shared: self.is_shared, hosts, is_probe: false }
            };
            let Some(dialed) = self.unless_closed(clock.timeout(self.time_limit, dialer.dial(hello))).await
            else {
                break VolumeFailure::Closed;
            };
            let cause = match dialed.unwrap_or_else(|error| Err(DialError::Unreachable(error.to_string()))) {
                Ok(Dialed { welcome, .. }) if !welcome.facts.satisfies(self.facts) => {
                    break VolumeFailure::Mismatch { expected: self.facts, found: welcome.facts };
                }
                Ok(dialed) => {
                    has_served = true;
                    self.note_welcome(hello, dialed.welcome);
                    match self.discard_obsolete(storage).await {
                        Err(cause) => cause,
                        Ok(()) => match self.unless_closed(self.run_session(dialed, clock)).await {
                            None => break VolumeFailure::Closed,
                            Some(None) => continue,
                            Some(Some(cause)) => cause,
                        },
                    }
                }
                // What an earlier run has saved says nothing of who may have the volume now.
                Err(DialError::Refused(
                    refusal @ (SessionRefusal::Salvaged | SessionRefusal::OtherWriter),
                )) if hello.resume.is_some() && (refusal == SessionRefusal::Salvaged || !has_served) => {
                    tracing::info!(volume = %self.volume, "starting afresh, since {refusal}");
                    self.state.lock().start_afresh();
                    continue;
                }
                Err(DialError::Refused(
                    refusal @ (SessionRefusal::UnknownVolume | SessionRefusal::OtherWriter),
                )) => {
                    break VolumeFailure::Refused(refusal);
                }
                Err(error) => {
                    if let DialError::Refused(
                        refusal @ (SessionRefusal::WentBack | SessionRefusal::LostWrites),
                    ) = error
                        && self.state.lock().set_failure(Some(VolumeFailure::Refused(refusal)))
                    {
                        let problem = Problem::from(VolumeFailure::Refused(refusal));
                        tracing::error!(volume = %self.volume, "the volume has failed: {problem}");
                    }
                    let went_back = self.state.lock().failure == Some(WENT_BACK);
                    self.save(storage, went_back).await;
                    self.changed.notify_waiters();
                    error.to_string()
                }
            };
            if clock.now().saturating_sub(started) > LAST_RETRY {
                (pause, last_cause) = (FIRST_RETRY, None);
            }
            if last_cause.as_ref() != Some(&cause) {
                self.state.lock().last_cause = Some(cause.clone());
                tracing::warn!(volume = %self.volume, ?cause, "waiting for the server");
            }
            self.unless_closed(clock.sleep(pause)).await;
            (pause, last_cause) = (LAST_RETRY.min(pause * 2), Some(cause));
        };
        self.state.lock().set_failure(Some(failure));
        self.changed.notify_waiters();
        if failure == VolumeFailure::Closed {
            self.save(storage, false).await;
        }
        // An idle thread may hold on to the link for long, and other links need the budget.
        self.state.lock().log.clear();
        failure
    }

    async fn unless_closed<R>(&self, work: impl Future<Output = R>) -> Option<R> {
        let closed = async {
            self.closed().await;
            None
        };
        or(closed, async { Some(work.await) }).await
    }

    fn note_welcome(&self, Hello { writer, resume, .. }: Hello, welcome: Welcome) {
        let mut state = self.state.lock();
        state.resume =
            Some(Resume { writer, has_unsent: false, mark: welcome.mark, salvaged_at: welcome.salvaged_at });
        state.needs_new_name |= welcome.may_lack_writes;
        state.set_failure(None);
        if resume.is_none() {
            state.kept_all = welcome.kept_all;
        }
    }

    /// Saves what a restart must not forget, unless that is done already. No session may be serving.
    async fn save(&self, storage: &impl LogStorage, went_back: bool) {
        let saved = {
            let mut state = self.state.lock();
            let is_news = match state.stored {
                Stored::Log { went_back: was_known } => went_back && !was_known,
                Stored::Nothing | Stored::Obsolete => went_back || state.log.kept_bytes() > 0,
            };
            let Some(resume) = state.resume.filter(|_| is_news) else { return };
            // Even a save that fails may have landed.
            state.stored = Stored::Obsolete;
            (state.needs_new_name, state.is_name_saved) = (!self.is_shared, !self.is_shared);
            Saved { writer: state.writer, resume, went_back, changes: state.log.to_resend() }
        };
        match storage.save(saved.encode()).await {
            Ok(()) => self.state.lock().stored = Stored::Log { went_back },
            Err(error) => {
                if let Some(suppressed) = SAVE_FAILURES.admit() {
                    tracing::error!(volume = %self.volume, %error, suppressed, "cannot save its unflushed writes, so a restart may lose them");
                }
            }
        }
    }

    async fn discard_obsolete(&self, storage: &impl LogStorage) -> Result<(), String> {
        if self.state.lock().stored == Stored::Obsolete {
            match storage.discard().await {
                Ok(()) => self.state.lock().stored = Stored::Nothing,
                // Under a name that is still good, a restart would send them on top of later writes.
                Err(error) if self.state.lock().needs_new_name => {
                    return Err(format!("cannot discard its saved writes: {error}"));
                }
                Err(error) => {
                    tracing::warn!(volume = %self.volume, %error, "cannot discard its saved writes")
                }
            }
        }
        Ok(())
    }

    /// Returns why the session ended, unless it only had to resend, and the next can follow at once.
    async fn run_session(
        &self,
        dialed: Dialed<impl Dialer<Ticket = T>>,
        clock: &impl Clock,
    ) -> Option<String> {
        let Dialed { connection: _connection, ticket, secret, .. } = dialed;
        let session = Arc::new(Session {
            ticket,
            secret,
            queues: 0.into(),
            round: 0.into(),
            ended: Default::default(),
            owed: Default::default(),
        });
        let watch = async {
            let error = session.ticket.closed().await;
            self.end(&session, || error.to_string());
            std::future::pending().await
        };
        let work = async {
            self.serve(&session, clock).await.err().map(|error| format!("cannot resend or flush: {error}"))
        };
        let cause = or(self.until(|_| session.ended.get().cloned().map(Some)), or(watch, work)).await;
        self.end(&session, || cause.clone().unwrap_or_default());
        self.state.lock().session = None;
        session.ended.get().cloned().filter(|_| cause.is_some())
    }

    /// Resends, and then keeps the log short. It returns `Ok` if another session has to do the serving.
    async fn serve(&self, session: &Arc<Session<T>>, clock: &impl Clock) -> Result<(), IoError> {
        let queue = self.open(session.clone()).await.ok_or(IoError::Unavailable)?;
        let (resends, end) = {
            let state = self.state.lock();
            (state.log.to_resend(), state.log.end())
        };
        let mut owed = Vec::new();
        for (number, batch) in (1..).zip(resends.chunks(RESEND_BATCH)) {
            let done_until = resends.get(number * RESEND_BATCH).map_or(end, |next| next.index);
            self.attempt(&queue, self.resend(&queue, clock, batch, done_until, &mut owed)).await?;
        }
        {
            let mut state = self.state.lock();
            let (is_done, is_stored) = (
                state.is_name_saved || state.needs_new_name && owed.is_empty(),
                matches!(state.stored, Stored::Log { .. }),
            );
            if is_done {
                state.take_new_name();
            }
            if is_done || is_stored {
                tracing::info!(volume = %self.volume, resent = resends.len() - owed.len(), "sent its unflushed writes again");
                state.outdate_storage();
                return Ok(());
            }
        }
        tracing::info!(volume = %self.volume, resent = resends.len() - owed.len(), "connected to the server");
        drop(resends);
        let refusal = session.owed.get_or_init(|| owed).first().map(|(_, error)| *error);
        self.state.lock().session = Some(session.clone());
        self.changed.notify_waiters();
        if let Some(error) = refusal {
            // Meanwhile the tenant can free space or overwrite. The next session tries whatever is left.
            clock.sleep(FLUSH_INTERVAL).await;
            return Err(error);
        }

        loop {
            self.until(|state| state.log.holds_memory().then_some(())).await;
            let is_due = |state: &mut State<T>| {
                state.log.is_due() || state.is_flush_wanted && state.log.kept_bytes() > 0
            };
            let due = self.until(|state| is_due(state).then_some(()));
            if clock.timeout(FLUSH_INTERVAL, due).await.is_err() {
                self.state.lock().log.sweep(usize::MAX);
            }
            if self.state.lock().log.kept_bytes() > 0 {
                self.within_time_limit(clock, self.attempt(&queue, self.flush(&queue))).await?;
            }
        }
    }

    /// Sends changes that do not overlap, and adds those that the disk refuses to `owed`. While there are none,
    /// it then flushes and releases the log before `end`.
    async fn resend(
        &self,
        queue: &Queue<T>,
        clock: &impl Clock,
        batch: &[Resend],
        end: Index,
        owed: &mut Vec<Owed>,
    ) -> Result<(), IoError> {
        let send = async |Resend { sectors, write, .. }: &Resend| match write {
            Some((data, seals)) => queue.client.write(sectors.start, data.clone(), seals).await,
            None => queue.client.deallocate(sectors.clone()).await,
        };
        for (resend, outcome) in
            batch.iter().zip(join_all(batch.iter().map(|it| self.within_time_limit(clock, send(it)))).await)
        {
            match outcome {
                Err(IoError::Unavailable) | Ok(()) => outcome?,
                Err(error) => owed.push((resend.sectors.clone(), error)),
            }
        }
        if owed.is_empty() {
            self.within_time_limit(clock, self.flush_until(queue, end)).await.map(drop)
        } else {
            Ok(())
        }
    }
}
