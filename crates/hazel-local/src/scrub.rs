//! Verifies a volume a step at a time, and finds out what is wrong with each sector that fails.

use std::collections::BTreeMap;
use std::ops::Range;

use hazel_buf::Buf;
use hazel_control::admin::{Cause, DamagedRange, ScrubResponse};
use hazel_core::{
    Cipher, Clock, Damage, Inspect, IoError, MAX_SECTORS, Query, Relative, SECTOR_SIZE, Seal, SealSource,
    SealState, SealedDevice, SetReport,
};
use zerocopy::FromBytes;
use zerocopy::little_endian::U64;

use crate::overlap::overlapped;
use crate::{KeyRing, Sealing};

const SETS_PER_STEP: usize = 32;
const SECTOR: u64 = SECTOR_SIZE as u64;

/// The part of a volume that a scrub or an export goes through.
#[derive(Clone, Copy)]
pub(crate) struct Scope {
    /// Only what differs from this relative.
    pub(crate) since: Option<Relative>,
    /// Only what lies before this byte.
    pub(crate) end: Option<u64>,
}

impl Scope {
    /// The next set from byte `offset` on, cut to this scope, and the offset after that. At the scope's end, the set is
    /// empty and the offset is that of the next one.
    pub(crate) async fn next_set(
        self,
        volume: &impl Inspect,
        offset: u64,
    ) -> Result<(SetReport, Option<u64>), IoError> {
        let set: SetReport = volume.ask(Query::next(offset / SECTOR, self.since)).await?;
        let part = set.clip(&(offset / SECTOR..self.end.map_or(MAX_SECTORS, |end| end / SECTOR)));
        Ok((part, set.end().map(|_| part.end().unwrap_or(part.first.get()).saturating_mul(SECTOR))))
    }

    pub(crate) fn covers(self, offset: u64) -> bool {
        self.end.is_none_or(|end| offset / SECTOR < end / SECTOR)
    }
}

struct Step<'a, D, C: Cipher, K> {
    volume: &'a Sealing<D, C, K>,
    damaged: BTreeMap<u64, Cause>,
    /// Those that are known of the damaged sectors.
    versions: BTreeMap<u64, u64>,
    journal_searches: u32,
}

impl<D: SealedDevice + Inspect, C: Cipher + Clone, K: Clock> Sealing<D, C, K> {
    /// Checks the next few touched sets from byte `offset` on, and after the last one the disk's own metadata.
    pub(crate) async fn scrub(
        &self,
        offset: u64,
        scope: Scope,
        journal_searches: u32,
    ) -> Result<ScrubResponse, IoError> {
        let mut step =
            Step { volume: self, damaged: BTreeMap::new(), versions: BTreeMap::new(), journal_searches };
        let mut answer = ScrubResponse { next_offset: Some(offset), ..ScrubResponse::default() };
        let (mut starts, mut runs) = (Vec::new(), Vec::new());
        for _ in 0..SETS_PER_STEP {
            let Some(offset) = answer.next_offset else { break };
            let (set, next_offset) = scope.next_set(&self.device, offset).await?;
            // In a comparison, set sectors are verified only as they enter the cache.
            starts.extend(set.end().filter(|_| scope.since.is_none()).map(|_| set.first.get()));
            answer.passed += set.sectors.get() * SECTOR;
            answer.next_offset = next_offset.filter(|&next| scope.covers(next));
            runs.extend(set.written_runs());
        }
        let check = async |&first: &u64| self.device.ask::<U64>(Query::CheckSet(first)).await;
        let bad_blocks = overlapped(&starts, check).await?;
        answer.damaged_metadata = bad_blocks.into_iter().map(U64::get).fold(0, u64::saturating_add);
        let damages = overlapped(&runs, async |run| step.damage(run.clone()).await).await?;
        for (run, damage) in runs.into_iter().zip(damages) {
            answer.checked += (run.end - run.start) * SECTOR;
            if damage.is_some() {
                step.diagnose(run).await?;
            }
        }
        if answer.next_offset.is_none() && scope.end.is_none() {
            answer.damaged_metadata += self.device.ask::<U64>(Query::Metadata).await?.get();
        }
        let range = |(sector, cause): (u64, Cause)| DamagedRange {
            offset: sector * SECTOR,
            length: SECTOR,
            cause: cause.into(),
            version: step.versions.get(&sector).copied(),
        };
        answer.damaged = step.damaged.into_iter().map(range).collect();
        answer.journal_searches_left = step.journal_searches;
        Ok(answer)
    }
}

impl<D: SealedDevice + Inspect, C: Cipher + Clone, K: Clock> Step<'_, D, C, K> {
    async fn damage(&self, sectors: Range<u64>) -> Result<Option<Damage>, IoError> {
        match self.volume.read_sealed(sectors.start, &mut vec![Seal::LOST; sectors.count()], true).await {
            Ok(_) => Ok(None),
            Err(IoError::Damaged { cause, .. }) => Ok(Some(cause)),
            Err(other) => Err(other),
        }
    }

    /// Finds out which sectors of a run are damaged, and how.
    async fn diagnose(&mut self, run: Range<u64>) -> Result<(), IoError> {
        let mut suspects = Vec::new();
        for sector in run.clone() {
            let cause = match self.damage(sector..sector + 1).await? {
                None => continue,
                Some(Damage::Unreadable) => Cause::Unreadable,
                Some(Damage::Lost) => Cause::Lost,
                Some(Damage::NoKey) => Cause::NoKey,
                Some(Damage::Mismatch) => {
                    let seal = &mut [Seal::LOST];
                    let ciphertext = self.volume.device.read(sector, seal).await;
                    if let SealState::Sealed(version, _) = seal[0].state() {
                        self.versions.insert(sector, version.counter ^ u64::from(version.key_id.0) << 32);
                    }
                    suspects.extend(ciphertext.map(|ciphertext| (sector, seal[0], ciphertext)));
                    Cause::Forged
                }
            };
            self.damaged.insert(sector, cause);
        }
        match self.volume.ring()? {
            Some(ring) => self.find_stale(&ring, run, suspects).await,
            None => Ok(()),
        }
    }

    /// A sector that opens under an older seal is stale. No other test can tell it from a forgery.
    async fn find_stale(
        &mut self,
        ring: &KeyRing<C>,
        run: Range<u64>,
        mut suspects: Vec<(u64, Seal, Buf)>,
    ) -> Result<(), IoError> {
        let count = u8::try_from(run.end - run.start).map_err(|_| IoError::OutOfRange)?;
        for source in [SealSource::Stored, SealSource::Previous, SealSource::Journal] {
            if suspects.is_empty() || (source == SealSource::Journal && self.journal_searches == 0) {
                break;
            }
            self.journal_searches -= u32::from(source == SealSource::Journal);
            let answer =
                self.volume.device.inspect(Query::OlderSeals { first: run.start, count, source }).await?;
            let older = <[Seal]>::ref_from_bytes(&answer).map_err(|_| IoError::OutOfRange)?;
            for (sector, seal) in run.clone().zip(older) {
                let Some(index) = suspects.iter().position(|suspect| suspect.0 == sector) else { continue };
                let (_, current, ciphertext) = &suspects[index];
                if seal != current && ring.opens(sector, seal, ciphertext).await {
                    self.damaged.insert(sector, Cause::Stale);
                    suspects.swap_remove(index);
                }
            }
        }
        Ok(())
    }
}
