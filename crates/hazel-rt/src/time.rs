//! Timers. They cost no kernel operation: the earliest one bounds the event loop's wait.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::executor;
use crate::timers::{Key, Timers};

/// Longer waits are cut to this, so that adding one to an instant cannot overflow.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// The time at which this tick began, or the present on a thread with no runtime.
pub fn now() -> Instant {
    executor::try_current().map_or_else(Instant::now, |runtime| runtime.timers.now())
}

/// Waits for at least `duration`, counted from this call.
pub fn sleep(duration: Duration) -> Sleep {
    // The tick's time would end the wait early after a task that blocked.
    sleep_until(Instant::now() + duration.min(CENTURY))
}

/// Waits until [`now`] reaches `deadline`.
pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { deadline, registration: None }
}

/// Runs `future` for at most `duration`, counted from this call. A result that is ready wins over the limit.
pub fn timeout<F: Future>(duration: Duration, future: F) -> Timeout<F> {
    Timeout { future, limit: sleep(duration) }
}

/// The future of [`sleep`] and [`sleep_until`].
#[must_use = "futures do nothing unless awaited"]
pub struct Sleep {
    deadline: Instant,
    registration: Option<(Rc<Timers>, Key)>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let deadline = self.deadline;
        let (timers, key) = self.registration.get_or_insert_with(|| {
            let timers = Rc::clone(&executor::current().timers);
            let serial = timers.next_serial.replace(timers.next_serial.get() + 1);
            (timers, (deadline, serial))
        });
        if deadline <= timers.now.get() {
            return Poll::Ready(());
        }
        let mut waiting = timers.waiting.borrow_mut();
        waiting
            .entry(*key)
            .and_modify(|waker| waker.clone_from(cx.waker()))
            .or_insert_with(|| cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some((timers, key)) = &self.registration {
            timers.waiting.borrow_mut().remove(key);
        }
    }
}

/// A [`timeout`] ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct Elapsed;

pin_project_lite::pin_project! {
    /// The future of [`timeout`].
    #[must_use = "futures do nothing unless awaited"]
    pub struct Timeout<F> {
        #[pin]
        future: F,
        limit: Sleep,
    }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, Elapsed>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if let Poll::Ready(output) = this.future.poll(cx) {
            return Poll::Ready(Ok(output));
        }
        Pin::new(this.limit).poll(cx).map(|()| Err(Elapsed))
    }
}
