//! Keeps a disk busy during bulk work.

use std::cell::{Cell, RefCell};

use futures_util::future::join_all;
use hazel_core::IoError;

/// With 128 KiB each, this is enough for a fast disk, and hosts do not wait long behind it on a slow one.
const REQUESTS_AT_ONCE: usize = 12;

/// Makes a request for each item, and returns their results in order. Several are under way at once, and the next
/// starts as soon as one ends. It fails only when all that it has started have ended, so that no write outlives its locks.
pub(crate) async fn overlapped<I, T>(
    items: &[I],
    request: impl AsyncFn(&I) -> Result<T, IoError>,
) -> Result<Vec<T>, IoError> {
    let (next, outcomes) = (Cell::new(0), RefCell::new(Vec::with_capacity(items.len())));
    let one_after_another = async |_| {
        while let Some(item) = items.get(next.get()) {
            let index = next.replace(next.get() + 1);
            let outcome = request(item).await.inspect_err(|_| next.set(items.len()));
            outcomes.borrow_mut().push((index, outcome));
        }
    };
    join_all((0..items.len().min(REQUESTS_AT_ONCE)).map(one_after_another)).await;
    let mut outcomes = outcomes.into_inner();
    outcomes.sort_unstable_by_key(|(index, _)| *index);
    outcomes.into_iter().map(|(_, outcome)| outcome).collect()
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, yield_now};

    use super::*;

    /// Runs 100 requests of unequal lengths. Also returns how many have started, and the most that were under way.
    fn run(failing: Option<usize>) -> (Result<Vec<usize>, IoError>, usize, usize) {
        let [started, ended, most] = [0; 3].map(Cell::new);
        let request = async |&item: &usize| {
            started.update(|count| count + 1);
            most.update(|most| most.max(started.get() - ended.get()));
            for _ in 0..=item * 7 % 5 {
                yield_now().await;
            }
            ended.update(|count| count + 1);
            if Some(item) == failing { Err(IoError::NoSpace) } else { Ok(item) }
        };
        let outcome = block_on(overlapped(&Vec::from_iter(0..100), request));
        assert_eq!(started.get(), ended.get());
        (outcome, started.get(), most.get())
    }

    #[test]
    fn results_keep_their_order() {
        assert_eq!(run(None), (Ok(Vec::from_iter(0..100)), 100, REQUESTS_AT_ONCE));
    }

    #[test]
    fn a_failure_starts_no_more_and_awaits_those_under_way() {
        let (outcome, started, _) = run(Some(20));
        assert_eq!(outcome, Err(IoError::NoSpace));
        assert!(started <= 20 + REQUESTS_AT_ONCE, "{started}");
    }
}
