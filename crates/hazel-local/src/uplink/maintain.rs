//! The task that keeps an uplink connected: it dials, resends, and flushes so that the log stays short.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::future::join_all;
use hazel_core::{Clock, IoError, SealedDevice};
use hazel_link::{Hello, Refusal};

use super::log::{Index, Resend};
use super::{DialError, Dialed, Dialer, Owed, Queue, Session, Ticket, Uplink, VolumeFailure};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_millis(500);
const FLUSH_INTERVAL: Duration = Duration::from_secs(1);
/// Resends between two flushes. Each flush keeps its progress, even if the link breaks again soon after.
const RESEND_BATCH: usize = 64;

impl<T: Ticket> Uplink<T> {
    /// Keeps a session going, and returns only if the volume fails.
    pub async fn maintain(&self, dialer: &impl Dialer<Ticket = T>, clock: &impl Clock) -> VolumeFailure {
        let (mut pause, mut last_cause) = (FIRST_RETRY, None);
        let failure = loop {
            let started = clock.now();
            let resume = self.state.lock().mark;
            let hello = Hello { volume: self.volume, writer: self.writer, resume, shared: self.is_shared };
            let dialed = clock.timeout(self.patience, dialer.dial(hello)).await;
            let cause = match dialed.unwrap_or_else(|error| Err(DialError::Unreachable(error.to_string()))) {
                Ok(Dialed { welcome, .. }) if !welcome.facts.satisfies(self.facts) => {
                    break VolumeFailure::Mismatch { expected: self.facts, found: welcome.facts };
                }
                Ok(dialed) => self.run_session(dialed, clock).await,
                Err(DialError::Refused(
                    refusal @ (Refusal::UnknownVolume | Refusal::OtherWriter | Refusal::WentBack),
                )) => {
                    break VolumeFailure::Refused(refusal);
                }
                Err(error) => error.to_string(),
            };
            if clock.now().saturating_sub(started) > LAST_RETRY {
                (pause, last_cause) = (FIRST_RETRY, None);
            }
            if last_cause.as_ref() != Some(&cause) {
                self.state.lock().last_cause = Some(cause.clone());
                tracing::warn!(volume = %self.volume, ?cause, "waiting for hazel-remote");
            }
            clock.sleep(pause).await;
            (pause, last_cause) = (LAST_RETRY.min(pause * 2), Some(cause));
        };
        self.state.lock().failure = Some(failure);
        self.changed.notify_waiters();
        failure
    }

    /// Returns why the session ended.
    async fn run_session(&self, dialed: Dialed<impl Dialer<Ticket = T>>, clock: &impl Clock) -> String {
        let Dialed { connection: _connection, ticket, secret, welcome } = dialed;
        {
            let mut state = self.state.lock();
            if state.mark.is_none() {
                (state.mark, state.kept_all) = (Some(welcome.mark), welcome.kept_all);
            }
        }
        let session = Arc::new(Session {
            ticket,
            secret,
            queues: 0.into(),
            ended: Default::default(),
            owed: Default::default(),
        });
        let watch = async {
            let error = session.ticket.closed().await;
            self.end(&session, || error.to_string());
            std::future::pending().await
        };
        let work = async {
            if let Err(error) = self.serve(&session, clock).await {
                self.end(&session, || format!("cannot resend or flush: {error}"));
            }
            std::future::pending().await
        };
        let cause = or(self.until(|_| session.ended.get().cloned()), or(watch, work)).await;
        self.state.lock().session = None;
        cause
    }

    async fn serve(&self, session: &Arc<Session<T>>, clock: &impl Clock) -> Result<(), IoError> {
        let queue = self.open(session.clone()).await.ok_or(IoError::Unavailable)?;
        let (resends, end) = {
            let state = self.state.lock();
            (state.log.to_resend(), state.log.end())
        };
        let mut owed = Vec::new();
        for (number, batch) in (1..).zip(resends.chunks(RESEND_BATCH)) {
            let done_until = resends.get(number * RESEND_BATCH).map_or(end, |next| next.index);
            self.patiently(clock, self.attempt(&queue, self.resend(&queue, batch, done_until, &mut owed)))
                .await?;
        }
        tracing::info!(volume = %self.volume, resent = resends.len() - owed.len(), "connected to hazel-remote");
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
            let half_full = self.until(|state| (state.log.kept_bytes() >= self.budget / 2).then_some(()));
            if clock.timeout(FLUSH_INTERVAL, half_full).await.is_err() {
                self.state.lock().log.sweep(usize::MAX);
            }
            if self.state.lock().log.kept_bytes() > 0 {
                self.patiently(clock, self.attempt(&queue, self.flush(&queue))).await?;
            }
        }
    }

    /// Sends changes that do not overlap, and adds those that the disk refuses to `owed`. While there are none,
    /// it then flushes and releases the log before `end`.
    async fn resend(
        &self,
        queue: &Queue<T>,
        batch: &[Resend],
        end: Index,
        owed: &mut Vec<Owed>,
    ) -> Result<(), IoError> {
        let send = async |Resend { sectors, write, .. }: &Resend| match write {
            Some((data, seals)) => queue.client.write(sectors.start, data.clone(), seals).await,
            None => queue.client.deallocate(sectors.clone()).await,
        };
        for (resend, outcome) in batch.iter().zip(join_all(batch.iter().map(send)).await) {
            match outcome {
                Err(IoError::Unavailable) | Ok(()) => outcome?,
                Err(error) => owed.push((resend.sectors.clone(), error)),
            }
        }
        if owed.is_empty() { self.flush_until(queue, end).await.map(drop) } else { Ok(()) }
    }
}
