//! Makes the copies of some sectors agree. Only ciphertext that has opened is ever copied.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use hazel_buf::{Buf, SharedBuf};
use hazel_core::{
    Access, CHUNK_SECTORS, Damage, Digest, Digests, IoError, MAX_SECTORS, MAX_TRANSFER, Query, SECTOR_SIZE,
    Seal, SealState, SealedDevice, SoftwareCipher, Stripes, Untagged, Versions, WINDOW_SECTORS,
};
use hazel_service::RateLimit;

use super::copies::Role;
use super::device::{Members, Mirrored, SharedMember};
use super::fan_out::Kind;
use super::jobs::Step;
use super::{Link, Thread};
use crate::{KeyRing, Secrets};

/// How many chunks a resync copies at a time.
pub(super) const CHUNKS_AT_ONCE: usize = 16;

static MENDS: RateLimit = RateLimit::new();

/// What a copy has in one sector: a seal and its ciphertext, or why that does not open.
type Sector = Result<(Seal, SharedBuf), Damage>;

/// The sectors of a run in one current copy.
type Found<L> = (SharedMember<L>, Vec<Sector>);

fn zeroes() -> SharedBuf {
    Buf::zeroed(SECTOR_SIZE).freeze()
}

/// Tells whether a stripe's sectors open.
#[derive(Clone)]
struct Verifier {
    secrets: Option<Arc<Secrets>>,
    layout: Stripes,
    stripe: usize,
}

impl Verifier {
    async fn read(&self, device: &impl SealedDevice, sectors: Range<u64>) -> Result<Vec<Sector>, IoError> {
        let mut seals = vec![Seal::LOST; sectors.clone().count()];
        let data = match device.read(sectors.start, &mut seals).await {
            Err(IoError::Damaged { cause, .. }) => return Ok(vec![Err(cause); seals.len()]),
            data => data?.freeze(),
        };
        // A ring of its own is dropped at once, so no retired key lingers here.
        let keys =
            self.secrets.as_ref().map(|secrets| secrets.keys().ok_or(IoError::VolumeFailed)).transpose()?;
        let (ring, mut found) = (keys.map(|keys| KeyRing::new(SoftwareCipher::default(), keys)), Vec::new());
        for (index, (sector, seal)) in sectors.zip(seals).enumerate() {
            let (number, data) = (
                self.layout.in_volume(self.stripe, sector),
                data.slice(index * SECTOR_SIZE..(index + 1) * SECTOR_SIZE),
            );
            found.push(match (seal.state(), &ring) {
                (SealState::Lost, _) => Err(Damage::Lost),
                (SealState::Sealed(..), Some(ring)) if ring.lacks_key_of(&seal) => Err(Damage::NoKey),
                (SealState::Sealed(..), Some(ring)) if !ring.opens(number, &seal, &data).await => {
                    Err(Damage::Mismatch)
                }
                _ => Ok((seal, data)),
            });
        }
        Ok(found)
    }

    /// Each sector that fails is read again by itself. A disk does not say which block it could not read, and the
    /// damage may have happened on the way.
    async fn read_twice(
        self,
        device: &impl SealedDevice,
        sectors: Range<u64>,
    ) -> Result<Vec<Sector>, IoError> {
        let mut found = self.read(device, sectors.clone()).await?;
        for (sector, own) in sectors.zip(&mut found).filter(|(_, own)| own.is_err()) {
            *own = self.read(device, sector..sector + 1).await?.remove(0);
        }
        Ok(found)
    }
}

/// For each sector, the first current copy's that opens. Where none does, the cause that leaves the most hope.
fn best<L: Link>(found: &[Found<L>], count: usize) -> Vec<Sector> {
    let rank = |sector: &&Sector| match sector {
        Ok(_) => 0,
        Err(Damage::NoKey) => 1,
        Err(Damage::Mismatch | Damage::Unreadable) => 2,
        Err(Damage::Lost) => 3,
    };
    let at = |index: usize| found.iter().map(|(_, sectors)| &sectors[index]).min_by_key(rank).cloned();
    (0..count).map(|index| at(index).unwrap_or(Err(Damage::Unreadable))).collect()
}

/// Sectors in a row that one copy is to get.
struct Patch {
    first: u64,
    sectors: Vec<(Seal, SharedBuf)>,
}

impl Patch {
    /// Joins neighbours, keeping those that are to be trimmed apart from those that are to be written.
    fn join(sectors: impl Iterator<Item = (u64, (Seal, SharedBuf))>) -> Vec<Self> {
        let mut patches = Vec::<Self>::new();
        for (number, sector) in sectors {
            match patches.last_mut() {
                Some(last) if last.end() == number && last.is_trim() == (sector.0 == Seal::UNWRITTEN) => {
                    last.sectors.push(sector)
                }
                _ => patches.push(Self { first: number, sectors: vec![sector] }),
            }
        }
        patches
    }

    fn end(&self) -> u64 {
        self.first + self.sectors.len() as u64
    }

    fn is_trim(&self) -> bool {
        self.sectors[0].0 == Seal::UNWRITTEN
    }

    async fn apply(&self, device: &impl SealedDevice) -> Result<(), IoError> {
        if self.is_trim() {
            return device.deallocate(self.first..self.end()).await;
        }
        let mut data = Buf::recycled(self.sectors.len() * SECTOR_SIZE);
        data.chunks_mut(SECTOR_SIZE)
            .zip(&self.sectors)
            .for_each(|(place, (_, own))| place.copy_from_slice(own));
        let seals: Vec<_> = self.sectors.iter().map(|(seal, _)| *seal).collect();
        device.write(self.first, data.freeze(), &seals).await
    }
}

/// What each of some copies is to get. One that is not listed gets nothing.
struct Plan<L: Link>(Vec<(SharedMember<L>, Rc<[Patch]>)>);

impl<L: Link> Plan<L> {
    fn patches_of(&self, member: &SharedMember<L>) -> Rc<[Patch]> {
        self.0
            .iter()
            .find(|(own, _)| Rc::ptr_eq(own, member))
            .map(|(_, patches)| patches.clone())
            .unwrap_or_default()
    }

    fn sectors_of(&self, member: &SharedMember<L>) -> u64 {
        self.patches_of(member).iter().map(|patch| patch.sectors.len() as u64).sum()
    }

    fn request(&self, member: SharedMember<L>) -> impl Future<Output = Result<(), IoError>> + use<L> {
        let patches = self.patches_of(&member);
        async move {
            for patch in &*patches {
                patch.apply(&member.device).await?;
            }
            Ok(())
        }
    }
}

/// What a pass over all current copies of some sectors has left.
pub(super) struct Mended {
    sectors: Vec<Sector>,
    /// Whether each copy has every sector that any has.
    pub(super) are_alike: bool,
}

impl Mended {
    /// How many sectors open in no copy.
    pub(super) fn damaged(&self) -> u64 {
        self.sectors.iter().filter(|sector| sector.is_err()).count() as u64
    }
}

impl<L: Link, T: Thread> Mirrored<L, T> {
    /// Reads up to a transfer from each current copy.
    async fn read_each(&self, sectors: Range<u64>) -> Result<Vec<Found<L>>, IoError> {
        let verifier = Verifier {
            secrets: self.copies.secrets.clone(),
            layout: self.copies.layout,
            stripe: self.stripe,
        };
        let read = |member: SharedMember<L>| {
            let (verifier, sectors) = (verifier.clone(), sectors.clone());
            async move { verifier.read_twice(&member.device, sectors).await }
        };
        self.on_all(self.current(), Kind::Question, read).await
    }

    /// Reads up to a transfer from all current copies, and writes each sector again where it is damaged.
    pub(super) async fn mend(&self, sectors: Range<u64>) -> Result<Mended, IoError> {
        let chunks =
            sectors.start / CHUNK_SECTORS * CHUNK_SECTORS..sectors.end.next_multiple_of(CHUNK_SECTORS);
        let _lock = self.shared().locks.lock(chunks.clone(), Access::Exclusive).await;
        for first in chunks.step_by(size_of::<Versions>() / size_of::<Untagged>()) {
            if self.shared().doubts.lock().sectors.overlaps(&(first..first + CHUNK_SECTORS)) {
                self.reconcile_chunk(first, None).await?;
            }
        }
        let found = self.read_each(sectors.clone()).await?;
        let mut best = best(&found, sectors.clone().count());
        // The copies differ there, and a moment ago none opened. No answer may be given that another could contradict.
        for (_, sector) in
            sectors.clone().zip(&mut best).filter(|(it, _)| self.shared().doubts.lock().sectors.contains(it))
        {
            *sector = sector.clone().and(Err(Damage::Unreadable));
        }
        let patches = |(member, own): &Found<L>| {
            let damaged = sectors.clone().zip(own.iter().zip(&best)).filter(|(_, (own, _))| own.is_err());
            let patches =
                Patch::join(damaged.filter_map(|(number, (_, best))| Some((number, best.clone().ok()?))));
            (!patches.is_empty()).then(|| (member.clone(), patches.into()))
        };
        let plan = Plan(found.iter().filter_map(patches).collect());
        let damaged: Members<L> = plan.0.iter().map(|(member, _)| member.clone()).collect();
        // A copy that cannot be mended is no worse than it was, so it stays.
        let outcomes = self.fan_out(&damaged, Kind::Change, |member| plan.request(member)).await;
        for (member, _) in damaged.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok()) {
            let (disk, count) = (member.copy.disk, plan.sectors_of(member));
            self.copies.note(disk, |report| report.mended += count);
            if let Some(suppressed) = MENDS.admit() {
                tracing::warn!(device = %disk, sectors = count, suppressed, "mended a damaged copy from another");
            }
        }
        Ok(Mended { sectors: best, are_alike: outcomes.iter().all(Result::is_ok) })
    }

    pub(super) async fn read_and_mend(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        if !(1..=MAX_TRANSFER).contains(&seals.len()) || first >= MAX_SECTORS {
            return Err(IoError::OutOfRange);
        }
        let Mended { sectors, .. } = self.mend(first..first + seals.len() as u64).await?;
        let mut data = Buf::recycled(seals.len() * SECTOR_SIZE);
        for ((sector, found), (seal, place)) in
            (first..).zip(sectors).zip(seals.iter_mut().zip(data.chunks_mut(SECTOR_SIZE)))
        {
            let (own, ciphertext) = found.map_err(|cause| IoError::Damaged { sector, cause })?;
            *seal = own;
            place.copy_from_slice(&ciphertext);
        }
        Ok(data)
    }

    /// Flushes, unless that was done since the last change failed. Returns how many had failed by then.
    async fn flush_failed_changes(&self) -> Result<u64, IoError> {
        let (raised, flushed) = {
            let doubts = self.shared().doubts.lock();
            (doubts.raised, doubts.flushed)
        };
        if flushed < raised {
            let flush = |member: SharedMember<L>| async move { member.device.flush().await };
            self.on_all(self.written(), Kind::Change, flush).await?;
            let mut doubts = self.shared().doubts.lock();
            doubts.flushed = doubts.flushed.max(raised);
        }
        Ok(raised)
    }

    /// The copies that get changes, and perhaps one more that is to be made like them.
    fn compared(&self, guest: Option<&SharedMember<L>>) -> Members<L> {
        self.written().into_iter().chain(guest.cloned()).collect()
    }

    /// Makes all copies agree in the chunk from sector `first` on, which the caller has locked. Returns how many sectors
    /// differed.
    async fn reconcile_chunk(&self, first: u64, guest: Option<&SharedMember<L>>) -> Result<u64, IoError> {
        self.flush_failed_changes().await?;
        let versions = self.ask_all::<Versions>(self.compared(guest), Query::Versions(first)).await?;
        let (members, unwritten): (Members<L>, _) =
            (versions.iter().map(|(member, _)| member.clone()).collect(), Seal::UNWRITTEN.untagged());
        let (mut runs, mut unsettled) = (Vec::<(Range<u64>, bool)>::new(), Vec::new());
        let of_current = |index: usize| {
            versions.iter().filter(|(member, _)| member.copy.is_current()).map(move |(_, own)| own[index])
        };
        for (index, sector) in (first..first + CHUNK_SECTORS).enumerate() {
            let one = versions[0].1[index];
            let is_telling = one == unwritten || self.copies.has_versions && Seal::from(one).has_data();
            if is_telling && versions.iter().all(|(_, own)| own[index] == one) {
                continue;
            }
            let is_trimmed = of_current(index).all(|version| version == unwritten);
            match runs.last_mut() {
                Some((run, was_trimmed))
                    if run.end == sector
                        && *was_trimmed == is_trimmed
                        && run.clone().count() < MAX_TRANSFER =>
                {
                    run.end += 1
                }
                _ => runs.push((sector..sector + 1, is_trimmed)),
            }
            unsettled.extend(
                (of_current(index).min_by_key(as_key) != of_current(index).max_by_key(as_key))
                    .then_some(sector),
            );
        }
        if of_current(0).next().is_none() {
            return Err(IoError::Unavailable);
        }
        for (run, is_trimmed) in &runs {
            let best = self.copy_run(run.clone(), *is_trimmed, &members).await?;
            unsettled
                .retain(|sector| !run.clone().zip(&best).any(|(own, best)| own == *sector && best.is_ok()));
        }
        let doubts = &mut self.shared().doubts.lock().sectors;
        doubts.remove(first..first + CHUNK_SECTORS);
        doubts.extend(unsettled.into_iter().map(|sector| sector..sector + 1));
        Ok(runs.iter().map(|(run, _)| run.end - run.start).sum())
    }

    /// Gives each of these copies the sectors of the first current one in which they open, and returns those.
    async fn copy_run(
        &self,
        run: Range<u64>,
        is_trimmed: bool,
        members: &Members<L>,
    ) -> Result<Vec<Sector>, IoError> {
        let (count, has_versions) = (run.clone().count(), self.copies.has_versions);
        // A snapshot may be smaller than the volume that it is brought to, and cannot be read past its end.
        let found = match is_trimmed {
            true => self
                .current()
                .into_iter()
                .map(|member| (member, vec![Ok((Seal::UNWRITTEN, zeroes())); count]))
                .collect(),
            false => self.read_each(run.clone()).await?,
        };
        let (best, mut plan) = (best(&found, count), Plan(Vec::new()));
        for member in members {
            let own = found.iter().position(|(own, _)| Rc::ptr_eq(own, member));
            let mut wanted = Vec::new();
            for (index, (sector, best)) in run.clone().zip(&best).enumerate() {
                let has = |seal: &Seal| {
                    own.is_some_and(|own| {
                        (has_versions || own == 0)
                            && found[own].1[index].as_ref().is_ok_and(|it| it.0 == *seal)
                    })
                };
                match best {
                    Ok((seal, _)) if has(seal) => {}
                    Ok(best) => wanted.push((sector, best.clone())),
                    // A current copy's sector may be whole after all.
                    Err(_) if own.is_some() || member.copy.is_current() => {}
                    // A later backup may have the key. And a sector that is kept in place cannot be marked as lost.
                    &Err(cause) if cause == Damage::NoKey || !has_versions => {
                        return Err(IoError::Damaged { sector, cause });
                    }
                    // It must not keep its old value, which would pass for the latest.
                    Err(_) => wanted.push((sector, (Seal::LOST, zeroes()))),
                }
            }
            plan.0.push((member.clone(), Patch::join(wanted.into_iter()).into()));
        }
        let members = members.iter().filter(|member| member.copy.role() != Role::Gone).cloned().collect();
        for (member, ()) in self.on_all(members, Kind::Repair, |member| plan.request(member)).await? {
            self.copies.note(member.copy.disk, |report| report.resynced += plan.sectors_of(&member));
        }
        Ok(best)
    }

    /// Makes all copies agree in the first window from sector `from` on that holds anything. The digests need no lock:
    /// where they are equal, each later change goes to all copies, or else is doubted.
    pub(super) async fn reconcile_window(
        &self,
        from: u64,
        guest: Option<&SharedMember<L>>,
    ) -> Result<Step, IoError> {
        let (from, raised) = (from / WINDOW_SECTORS * WINDOW_SECTORS, self.flush_failed_changes().await?);
        let answers = self.ask_all::<Digests>(self.compared(guest), Query::Digests(from)).await?;
        let first = answers
            .iter()
            .filter_map(|(_, digests)| digests.first())
            .min()
            .filter(|&first| first < MAX_SECTORS);
        let (mut step, mut alike) = (Step::default(), Vec::new());
        alike.push(from..first.unwrap_or(MAX_SECTORS));
        let mut differing = Vec::new();
        if let Some(first) = first.map(|first| first.max(from)) {
            let in_window = |digests: &&Digests| digests.first() == Some(first);
            for (index, chunk) in
                (0..WINDOW_SECTORS / CHUNK_SECTORS).map(|it| first + it * CHUNK_SECTORS).enumerate()
            {
                let mut digests = answers
                    .iter()
                    .map(|(_, own)| Some(own).filter(in_window).map_or(Digest::BLANK, |it| it.chunks[index]));
                let one = digests.next().unwrap_or(Digest::BLANK);
                let is_telling = one == Digest::BLANK || self.copies.has_versions && one != Digest::UNKNOWN;
                match is_telling && digests.all(|other| other == one) {
                    true => alike.push(chunk..chunk + CHUNK_SECTORS),
                    false => differing.push(chunk),
                }
            }
            let current = answers.iter().filter(|(member, _)| member.copy.is_current()).map(|(_, own)| own);
            step.passed = current.filter(in_window).map(|it| it.written.get()).max().unwrap_or(0);
            step.next = Some(first + WINDOW_SECTORS);
        }
        {
            let mut doubts = self.shared().doubts.lock();
            if doubts.raised == raised {
                alike
                    .into_iter()
                    .filter(|it| !it.is_empty())
                    .for_each(|sectors| doubts.sectors.remove(sectors));
            }
        }
        Ok(Step { moved: self.reconcile_chunks(differing, guest).await?, ..step })
    }

    /// Makes all copies agree in the chunks from these sectors on, and returns how many sectors differed.
    pub(super) async fn reconcile_chunks(
        &self,
        chunks: Vec<u64>,
        guest: Option<&SharedMember<L>>,
    ) -> Result<u64, IoError> {
        let reconcile = async |first: u64| {
            let _lock = self.shared().locks.lock(first..first + CHUNK_SECTORS, Access::Exclusive).await;
            self.reconcile_chunk(first, guest).await
        };
        let outcomes: Vec<_> =
            stream::iter(chunks).map(reconcile).buffer_unordered(CHUNKS_AT_ONCE).collect().await;
        outcomes.into_iter().sum()
    }
}

fn as_key(version: &Untagged) -> [u8; size_of::<Untagged>()] {
    zerocopy::transmute!(*version)
}
