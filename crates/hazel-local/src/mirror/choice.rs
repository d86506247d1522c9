//! Chooses the copy that a read goes to.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use hazel_buf::Buf;
use hazel_core::{IoError, MAX_TRANSFER, Query, Seal, SealedDevice, Usage};

use super::device::{Member, Members, Mirrored};
use super::fan_out::{Sent, next_answer};
use super::{Link, Thread};

/// A request goes to the next copy too once the last has answered nothing for this long.
const SILENCE: Duration = Duration::from_millis(500);

/// How fast a copy answers one thread.
#[derive(Default)]
pub(super) struct Pace {
    in_flight: Cell<u32>,
    answers: Cell<u64>,
    /// A moving average of the time that a request takes for each one in flight.
    service_time: Cell<Duration>,
}

impl Pace {
    /// About how long one more request would take.
    fn wait(&self) -> Duration {
        self.service_time.get().max(Duration::from_micros(1)).saturating_mul(self.in_flight.get() + 1)
    }

    /// A copy that was slow once is tried again some time.
    fn note_passed_over(&self) {
        if self.in_flight.get() == 0 {
            self.service_time.update(|time| time - time / 256);
        }
    }

    async fn measure<A>(
        &self,
        thread: &impl Thread,
        request: impl Future<Output = Result<A, IoError>>,
    ) -> Result<A, IoError> {
        self.in_flight.update(|count| count + 1);
        let (began, depth) = (thread.now(), self.in_flight.get());
        let outcome = request.await;
        let taken = if outcome.is_ok() { thread.now().saturating_sub(began) / depth } else { SILENCE };
        self.service_time.update(|time| time - time / 8 + taken / 8);
        self.in_flight.update(|count| count - 1);
        self.answers.update(|count| count + 1);
        outcome
    }
}

impl<L: Link, T: Thread> Mirrored<L, T> {
    /// Makes a request of the current copy that should be quickest, and of the next if that fails or stays silent.
    /// Damage is returned at once, since the caller has it mended.
    pub(super) async fn on_any<A: 'static, F: Future<Output = Result<A, IoError>> + 'static>(
        &self,
        request: impl Fn(Rc<Member<L>>) -> F,
    ) -> Result<A, IoError> {
        let (mut untried, mut sent, mut error) = (self.current(), Vec::new(), None);
        untried.sort_by_key(|member| std::cmp::Reverse((member.copy.is_suspected(), member.pace.wait())));
        untried.iter().rev().skip(1).for_each(|member| member.pace.note_passed_over());
        let outcome = 'trying: loop {
            untried.retain(|member| member.copy.is_current());
            let Some(member) = untried.pop() else {
                if sent.is_empty() {
                    break Err(error.unwrap_or(IoError::Unavailable));
                }
                match next_answer(&mut sent).await {
                    (member, Err(last)) if !matches!(last, IoError::Damaged { .. }) => {
                        error = self.mildest(error, &member, last)
                    }
                    (_, outcome) => break outcome,
                }
                continue;
            };
            let (own, thread, request) = (member.clone(), self.thread.clone(), request(member.clone()));
            sent.push(Sent {
                state: member.clone(),
                request: Box::pin(async move { own.pace.measure(&thread, request).await }),
            });
            while !untried.is_empty() {
                let answers = member.pace.answers.get();
                match self.thread.timeout(SILENCE, next_answer(&mut sent)).await {
                    Ok((member, Err(last))) if !matches!(last, IoError::Damaged { .. }) => {
                        error = self.mildest(error, &member, last)
                    }
                    Ok((_, outcome)) => break 'trying outcome,
                    Err(_) if member.pace.answers.get() != answers => continue,
                    Err(_) => member.pace.service_time.set(SILENCE),
                }
                break;
            }
        };
        sent.into_iter().for_each(|unanswered| self.thread.detach(unanswered.request.map(drop)));
        outcome
    }

    /// A request that found one copy unavailable may be tried again.
    fn mildest(&self, earlier: Option<IoError>, member: &Rc<Member<L>>, last: IoError) -> Option<IoError> {
        earlier.filter(|error| *error == IoError::Unavailable).or(Some(self.excuse(member, last)))
    }

    /// Makes sure that no other gateway has taken the volume over and dropped a copy, which would still answer this one.
    pub(super) async fn renew_lease(&self) -> Result<(), IoError> {
        let (now, current): (_, Members<L>) = (self.thread.now(), self.current());
        if self.copies.is_frozen || current.iter().all(|member| member.copy.is_confirmed(now)) {
            return Ok(());
        }
        Box::pin(self.ask_all::<Usage>(current, Query::Usage)).await.map(drop)
    }

    pub(super) async fn read_best_copy(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        let (count, sectors) = (seals.len(), first..first.saturating_add(seals.len() as u64));
        if !(1..=MAX_TRANSFER).contains(&count) {
            return Err(IoError::OutOfRange);
        }
        if self.shared().doubts.lock().sectors.overlaps(&sectors) {
            return Box::pin(self.read_and_mend(first, seals)).await;
        }
        self.renew_lease().await?;
        let read = |member: Rc<Member<L>>| async move {
            let mut seals = vec![Seal::LOST; count];
            member.device.read(first, &mut seals).await.map(|data| (data, seals))
        };
        let (data, found) = self.on_any(read).await?;
        seals.copy_from_slice(&found);
        Ok(data)
    }
}
