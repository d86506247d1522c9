//! Keeps a change that was held up on its way from one gateway from landing on a newer one from another.
//!
//! A host that gives up on a gateway repeats its writes through another, and only the first gateway can tell that it
//! has. So a change says in which *round* its gateway last saw that the host was still there. If another gateway has
//! changed those sectors since that round began, the change is refused with [`IoError::Conflict`], and the next round
//! begins. The gateway then looks at its host again before it resends. No I/O happens here.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Weak};

use hazel_buf::{Buf, SharedBuf};
use hazel_core::{Access, FlushMark, Inspect, IoError, Query, RangeGuard, RangeLocks, Seal, SealedDevice};
use hazel_link::Round;
use parking_lot::Mutex;

/// The changes of others that a session remembers. Forgetting one costs it a new round.
const REMEMBERED: usize = 1024;

/// The sessions that share one volume.
#[derive(Default)]
pub(crate) struct Rivals {
    /// A change that has passed must be over before another to its sectors is judged.
    locks: RangeLocks,
    sessions: Mutex<Vec<Weak<Mutex<Missed>>>>,
}

/// One of them.
pub(crate) struct Rival {
    all: Arc<Rivals>,
    missed: Arc<Mutex<Missed>>,
}

/// What the others have changed, by the rounds of one session.
#[derive(Default)]
struct Missed {
    round: Round,
    /// Oldest first.
    changes: VecDeque<(Round, Range<u64>)>,
    /// The round of the newest change that is no longer listed.
    forgotten: Option<Round>,
}

impl Missed {
    fn note(&mut self, sectors: Range<u64>) {
        if self.changes.len() == REMEMBERED {
            self.forgotten = self.changes.pop_front().map(|(round, _)| round);
        }
        self.changes.push_back((self.round, sectors));
    }

    fn judge(&mut self, round: Round, sectors: &Range<u64>) -> Result<(), IoError> {
        if round > self.round {
            return Err(IoError::OutOfRange);
        }
        let mut since = self.changes.iter().rev().take_while(|(noted, _)| *noted >= round);
        if self.forgotten >= Some(round)
            || since.any(|(_, other)| other.start < sectors.end && sectors.start < other.end)
        {
            self.round = self.round.max(round.saturating_add(1));
            return Err(IoError::Conflict);
        }
        Ok(())
    }
}

impl Rivals {
    /// Round 0 of a new session begins now.
    pub(crate) fn join(self: &Arc<Self>) -> Rival {
        let (missed, mut sessions) = (Arc::default(), self.sessions.lock());
        sessions.retain(|session| session.strong_count() > 0);
        sessions.push(Arc::downgrade(&missed));
        Rival { all: self.clone(), missed }
    }
}

impl Rival {
    /// `volume`, for a command of this session that was sent in `round`.
    pub(crate) fn guard<'a, V>(&'a self, volume: &'a V, round: Round) -> Guarded<'a, V> {
        Guarded { rival: self, volume, round }
    }

    async fn begin_change(&self, round: Round, sectors: Range<u64>) -> Result<RangeGuard<'_>, IoError> {
        let lock = self.all.locks.lock(sectors.clone(), Access::Exclusive).await;
        self.missed.lock().judge(round, &sectors)?;
        let sessions = self.all.sessions.lock();
        for other in sessions.iter().filter_map(Weak::upgrade).filter(|it| !Arc::ptr_eq(it, &self.missed)) {
            other.lock().note(sectors.clone());
        }
        Ok(lock)
    }
}

pub(crate) struct Guarded<'a, V> {
    rival: &'a Rival,
    volume: &'a V,
    round: Round,
}

impl<V: SealedDevice> SealedDevice for Guarded<'_, V> {
    fn read(&self, first: u64, seals: &mut [Seal]) -> impl Future<Output = Result<Buf, IoError>> {
        self.volume.read(first, seals)
    }

    async fn write(&self, first: u64, data: SharedBuf, seals: &[Seal]) -> Result<(), IoError> {
        let _lock =
            self.rival.begin_change(self.round, first..first.saturating_add(seals.len() as u64)).await?;
        self.volume.write(first, data, seals).await
    }

    async fn deallocate(&self, sectors: Range<u64>) -> Result<(), IoError> {
        let _lock = self.rival.begin_change(self.round, sectors.clone()).await?;
        self.volume.deallocate(sectors).await
    }

    fn flush(&self) -> impl Future<Output = Result<FlushMark, IoError>> {
        self.volume.flush()
    }
}

impl<V: Inspect> Inspect for Guarded<'_, V> {
    fn inspect(&self, query: Query) -> impl Future<Output = Result<Buf, IoError>> {
        self.volume.inspect(query)
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    fn change(rival: &Rival, round: Round, sectors: Range<u64>) -> Result<(), IoError> {
        block_on(rival.begin_change(round, sectors)).map(drop)
    }

    #[test]
    fn a_change_conflicts_only_with_what_others_did_to_its_sectors_since_its_round_began() {
        let rivals = Arc::<Rivals>::default();
        let (one, other) = (rivals.join(), rivals.join());
        assert_eq!([change(&other, 0, 4..8), change(&other, 0, 4..8)], [Ok(()); 2]);
        assert_eq!([change(&one, 0, 0..4), change(&one, 0, 8..9)], [Ok(()); 2]);
        assert_eq!(change(&one, 1, 7..8), Err(IoError::OutOfRange));
        assert_eq!([change(&one, 0, 7..8), change(&one, 0, 4..5)], [Err(IoError::Conflict); 2]);
        assert_eq!([change(&one, 1, 7..8), change(&one, 0, 9..10)], [Ok(()); 2]);
        assert_eq!(change(&other, 0, 7..8), Err(IoError::Conflict));
        assert_eq!(change(&rivals.join(), 0, 0..100), Ok(()));
    }

    #[test]
    fn what_is_forgotten_conflicts_with_everything() {
        let rivals = Arc::<Rivals>::default();
        let (one, other) = (rivals.join(), rivals.join());
        (0..=REMEMBERED as u64).for_each(|sector| change(&other, 0, sector..sector + 1).unwrap());
        assert_eq!([change(&one, 0, 0..1), change(&one, 1, 0..1)], [Err(IoError::Conflict), Ok(())]);
    }

    #[test]
    fn a_change_that_has_passed_is_not_overtaken() {
        let rivals = Arc::<Rivals>::default();
        let (one, other) = (rivals.join(), rivals.join());
        let _running = block_on(one.begin_change(0, 0..2)).unwrap();
        assert!(block_on(poll_once(other.begin_change(1, 1..2))).is_none());
    }
}
