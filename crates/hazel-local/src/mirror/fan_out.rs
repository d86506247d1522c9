//! Sends a request to several copies, and goes on without those that fail or stay silent once they are dropped.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use hazel_core::IoError;

use super::copies::{Role, Suspicion};
use super::device::{Member, Members, Mirrored};
use super::{Link, Thread};

/// How often a request that waits looks at its copies' roles. Being woken would cost each request a shared lock.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Its answer shows that the disk works.
    Change,
    /// Its answer may come from memory.
    Question,
    /// Some copies may have nothing to do for it, so its answer shows nothing.
    Repair,
}

/// A request that one copy has yet to answer.
pub(super) struct Sent<S, F> {
    pub(super) state: S,
    pub(super) request: Pin<Box<F>>,
}

/// Waits for the first of these to be answered, and takes it out.
pub(super) async fn next_answer<S, F: Future>(sent: &mut Vec<Sent<S, F>>) -> (S, F::Output) {
    poll_fn(|context| {
        for index in 0..sent.len() {
            if let Poll::Ready(outcome) = sent[index].request.as_mut().poll(context) {
                return Poll::Ready((sent.remove(index).state, outcome));
            }
        }
        Poll::Pending
    })
    .await
}

struct Wait<L> {
    index: usize,
    /// When its copy last showed life, and its count of answers then.
    heard: (Duration, u64),
    suspicion: Option<Suspicion<L>>,
}

impl<L: Link, T: Thread> Mirrored<L, T> {
    /// The outcome at each of these copies. One that was dropped before it answered counts as unavailable.
    pub(super) async fn fan_out<A: 'static, F: Future<Output = Result<A, IoError>> + 'static>(
        &self,
        members: &[Rc<Member<L>>],
        kind: Kind,
        request: impl Fn(Rc<Member<L>>) -> F,
    ) -> Vec<Result<A, IoError>> {
        let (began, timing) = (self.thread.now(), self.copies.timing);
        let send = |(index, member): (usize, &Rc<Member<L>>)| Sent {
            state: Wait { index, heard: (began, member.copy.answers.load(Relaxed)), suspicion: None },
            request: Box::pin(request(member.clone())),
        };
        let mut sent: Vec<_> = members.iter().enumerate().map(send).collect();
        let mut outcomes: Vec<_> = members.iter().map(|_| Err(IoError::Unavailable)).collect();
        while !sent.is_empty() {
            if let Ok((Wait { index, .. }, outcome)) =
                self.thread.timeout(POLL_INTERVAL, next_answer(&mut sent)).await
            {
                if outcome.is_ok() && kind != Kind::Repair {
                    members[index].copy.confirm(began);
                    members[index].copy.answers.fetch_add(u64::from(kind == Kind::Change), Relaxed);
                }
                // After an outage of them all, the rest get the usual time to follow the first.
                if sent.len() + 1 == members.len() {
                    let now = self.thread.now();
                    sent.iter_mut()
                        .for_each(|Sent { state, .. }| (state.heard.0, state.suspicion) = (now, None));
                }
                outcomes[index] = outcome;
                continue;
            }
            let now = self.thread.now();
            for Sent { state, .. } in &mut sent {
                let copy = &members[state.index].copy;
                let answers = copy.answers.load(Relaxed);
                if answers != state.heard.1 && now < began + timing.time_limit {
                    state.heard = (now, answers);
                } else if state.suspicion.is_none() && now >= state.heard.0 + timing.drop_after {
                    state.suspicion = self.copies.suspect(copy);
                }
            }
            for gone in sent.extract_if(.., |it| members[it.state.index].copy.role() == Role::Gone) {
                self.thread.detach(gone.request.map(drop));
            }
        }
        outcomes
    }

    /// Makes a request that every current copy among these must have answered, and returns the answers.
    pub(super) async fn on_all<A: 'static, F: Future<Output = Result<A, IoError>> + 'static>(
        &self,
        members: Members<L>,
        kind: Kind,
        request: impl Fn(Rc<Member<L>>) -> F,
    ) -> Result<Vec<(Rc<Member<L>>, A)>, IoError> {
        let deadline = self.thread.now() + self.copies.timing.time_limit;
        let outcomes = self.fan_out(&members, kind, request).await;
        let (mut answers, mut failures) = (Vec::new(), Vec::new());
        for (member, outcome) in members.into_iter().zip(outcomes) {
            match outcome {
                Ok(answer) => answers.push((member, answer)),
                Err(error) => failures.push((member, error)),
            }
        }
        if !failures.is_empty() || answers.is_empty() {
            let good: Members<L> = answers.iter().map(|(member, _)| member.clone()).collect();
            Box::pin(self.do_without(&failures, &good, deadline)).await?;
        }
        Ok(answers)
    }

    /// Waits until the copies that have failed a request are dropped, if one that has made it stays current.
    async fn do_without(
        &self,
        failures: &[(Rc<Member<L>>, IoError)],
        good: &[Rc<Member<L>>],
        deadline: Duration,
    ) -> Result<(), IoError> {
        let current_errors =
            || failures.iter().filter(|(member, _)| member.copy.is_current()).map(|(_, error)| *error);
        if !good.iter().any(|member| member.copy.is_current()) {
            let is_closed = self.copies.is_closed.load(SeqCst);
            let none = if is_closed { IoError::VolumeFailed } else { IoError::Unavailable };
            // The request may yet succeed on a copy that is only away.
            return Err(current_errors().max_by_key(|error| *error == IoError::Unavailable).unwrap_or(none));
        }
        for (member, error) in failures {
            self.copies.note(member.copy.disk, |report| report.problem = Some(error.to_string()));
        }
        let _suspicions: Vec<_> =
            failures.iter().map(|(member, _)| self.copies.suspect(&member.copy)).collect();
        loop {
            let mut staying = good.iter().filter(|member| member.copy.is_current());
            if current_errors().next().is_none() {
                return staying.next().map(drop).ok_or(IoError::Unavailable);
            }
            if staying.all(|member| member.copy.is_suspected()) || self.thread.now() >= deadline {
                return Err(IoError::Unavailable);
            }
            self.thread.sleep(POLL_INTERVAL).await;
        }
    }
}
