//! One thread's way to the copies of one stripe.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::{
    Access, Asker, FailFast, FlushMark, Inspect, IoError, Query, Seal, SealedDevice, SetReport, Usage,
};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::choice::Pace;
use super::copies::{Copies, Linked, Role, Stripe};
use super::fan_out::Kind;
use super::{Link, Thread};
use crate::Striped;

/// One thread's handle on a copy.
pub(super) struct Member<L: Link> {
    pub(super) copy: Arc<Linked<L>>,
    pub(super) device: L::Device,
    pub(super) pace: Pace,
}

pub(super) type SharedMember<L> = Rc<Member<L>>;
pub(super) type Members<L> = Vec<SharedMember<L>>;

/// A stripe's copies, as one thread has last seen them.
struct Roster<L: Link> {
    edition: u64,
    all: Members<L>,
    /// The only one that gets requests, if there is only one. No takeover can go past it, and there is nothing to keep alike.
    sole: Option<SharedMember<L>>,
}

/// One stripe of a volume, in as many copies as it has.
pub struct Mirrored<L: Link, T> {
    pub(super) copies: Arc<Copies<L>>,
    pub(super) stripe: usize,
    pub(super) thread: T,
    roster: RefCell<Roster<L>>,
}

impl<L: Link, T: Thread> Mirrored<L, T> {
    /// All stripes of a volume, for the calling thread.
    pub fn striped(copies: &Arc<Copies<L>>, thread: &T) -> Striped<Self> {
        let stripe = |stripe| Self {
            copies: copies.clone(),
            stripe,
            thread: thread.clone(),
            roster: Roster { edition: 0, all: Vec::new(), sole: None }.into(),
        };
        Striped::new((0..copies.stripes.len()).map(stripe).collect())
    }

    pub(super) fn shared(&self) -> &Stripe {
        &self.copies.stripes[self.stripe]
    }

    fn roster(&self) -> std::cell::Ref<'_, Roster<L>> {
        let edition = self.copies.edition.load(SeqCst);
        if self.roster.borrow().edition != edition {
            let old = std::mem::take(&mut self.roster.borrow_mut().all);
            let member = |copy: Arc<Linked<L>>| {
                old.iter().find(|member| Arc::ptr_eq(&member.copy, &copy)).cloned().or_else(|| {
                    let device = copy.link.lock().as_ref()?.open();
                    Some(Rc::new(Member { copy, device, pace: Pace::default() }))
                })
            };
            let all: Members<L> = self
                .copies
                .all()
                .into_iter()
                .filter(|copy| copy.stripe == self.stripe)
                .filter_map(member)
                .collect();
            let mut busy = all.iter().filter(|member| member.copy.role() != Role::Idle);
            let sole = busy.next().filter(|only| only.copy.is_current() && busy.next().is_none()).cloned();
            self.roster.replace(Roster { edition, all, sole });
        }
        self.roster.borrow()
    }

    pub(super) fn sole(&self) -> Option<SharedMember<L>> {
        self.roster().sole.clone()
    }

    /// The copies that have one of these roles now.
    pub(super) fn members(&self, roles: &[Role]) -> Members<L> {
        self.roster().all.iter().filter(|member| roles.contains(&member.copy.role())).cloned().collect()
    }

    pub(super) fn current(&self) -> Members<L> {
        self.members(&[Role::Current])
    }

    /// The copies that get changes.
    pub(super) fn written(&self) -> Members<L> {
        self.members(&[Role::Current, Role::Joining])
    }

    /// A copy may have been dropped while a request waited for it. That request can then be repeated on the others.
    pub(super) fn excuse(&self, member: &Member<L>, error: IoError) -> IoError {
        let was_dropped = member.copy.role() == Role::Gone && !self.copies.is_closed.load(SeqCst);
        if was_dropped { IoError::Unavailable } else { error }
    }

    /// Whether its asker has left no longer matters here. No other gateway can write until it has fenced this one off.
    async fn change(&self, sectors: Range<u64>, write: Option<(SharedBuf, &[Seal])>) -> Result<(), IoError> {
        let _lock = self.shared().locks.lock(sectors.clone(), Access::Exclusive).await;
        if self.copies.is_closed.load(SeqCst) {
            return Err(IoError::VolumeFailed);
        }
        let write = write.map(|(data, seals)| (data, Rc::<[Seal]>::from(seals)));
        let request = |member: SharedMember<L>| {
            let (sectors, write) = (sectors.clone(), write.clone());
            async move {
                match write {
                    Some((data, seals)) => member.device.write(sectors.start, data, &seals).await,
                    None => member.device.deallocate(sectors).await,
                }
            }
        };
        let outcome = self.on_all(self.written(), Kind::Change, request).await;
        outcome.map(drop).inspect_err(|_| self.copies.doubt(self.stripe, sectors))
    }

    pub(super) async fn flush_copies(&self) -> Result<FlushMark, IoError> {
        let request = |member: SharedMember<L>| async move { member.device.flush().await };
        let marks = self.on_all(self.current(), Kind::Change, request).await?;
        Ok(marks.into_iter().map(|(_, mark)| mark).max().unwrap_or_default())
    }

    /// The answer of each of these copies that is not dropped for want of one.
    pub(super) async fn ask_all<A: FromBytes + 'static>(
        &self,
        members: Members<L>,
        query: Query,
    ) -> Result<Vec<(SharedMember<L>, A)>, IoError> {
        self.on_all(members, Kind::Question, |member| async move { member.device.ask(query).await }).await
    }

    async fn answers<A: FromBytes + 'static>(&self, query: Query) -> Result<Vec<A>, IoError> {
        Ok(self.ask_all(self.current(), query).await?.into_iter().map(|(_, answer)| answer).collect())
    }

    async fn inspect_copies(&self, query: Query) -> Result<Buf, IoError> {
        match query {
            Query::Usage => {
                let usage = self.answers::<Usage>(query).await?.into_iter().reduce(joint_usage);
                Ok(Buf::copy_from(usage.ok_or(IoError::Unavailable)?.as_bytes()))
            }
            Query::NextSet(from) => {
                Ok(Buf::copy_from(SetReport::union(&self.answers(query).await?, from).as_bytes()))
            }
            // A copy may lack the relative, which is no reason to drop it.
            Query::NextChange { from, .. } => {
                let request = |member: SharedMember<L>| async move { member.device.ask(query).await };
                let outcomes = self.fan_out(&self.current(), Kind::Question, request).await;
                let reports: Vec<SetReport> = outcomes.iter().flatten().copied().collect();
                match outcomes.first() {
                    _ if !reports.is_empty() => {
                        Ok(Buf::copy_from(SetReport::union(&reports, from).as_bytes()))
                    }
                    failure => Err(failure.and_then(|it| it.err()).unwrap_or(IoError::Unavailable)),
                }
            }
            Query::CheckSet(_) | Query::Metadata => {
                let counts = self.answers::<U64>(query).await?.into_iter().map(U64::get);
                Ok(Buf::copy_from(&counts.fold(0, u64::saturating_add).to_le_bytes()))
            }
            // A disk that refuses a snapshot is not dropped for it.
            Query::Snapshot(..) => {
                let request = |member: SharedMember<L>| async move { member.device.ask(query).await };
                let answers = self.fan_out(&self.current(), Kind::Question, request).await;
                Ok(Buf::copy_from(crate::snapshot::combine(answers)?.as_bytes()))
            }
            _ => {
                let request = |member: SharedMember<L>| async move { member.device.inspect(query).await };
                self.on_any(request).await
            }
        }
    }
}

/// A salvage counts only if no copy has escaped it.
fn joint_usage(one: Usage, other: Usage) -> Usage {
    let add = |one: U64, other: U64| one.get().saturating_add(other.get()).into();
    Usage {
        sectors: one.sectors.min(other.sectors),
        allocated: one.allocated.max(other.allocated),
        fast_reads: add(one.fast_reads, other.fast_reads),
        slow_reads: add(one.slow_reads, other.slow_reads),
        layout: one.layout.max(other.layout),
        ..std::cmp::min_by_key(one, other, |usage| usage.salvages)
    }
}

/// The ways for several copies are boxed, or every request to a sole one would carry room for them.
impl<L: Link, T: Thread> SealedDevice for Mirrored<L, T> {
    async fn read(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        match self.sole() {
            Some(sole) => sole.device.read(first, seals).await.map_err(|error| self.excuse(&sole, error)),
            None => Box::pin(self.read_best_copy(first, seals)).await,
        }
    }

    async fn read_all_copies(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        match self.sole() {
            Some(sole) => sole.device.read(first, seals).await.map_err(|error| self.excuse(&sole, error)),
            None => Box::pin(self.read_and_mend(first, seals)).await,
        }
    }

    fn write(
        &self,
        first: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> impl Future<Output = Result<(), IoError>> {
        self.write_for(&FailFast, first, data, seals)
    }

    fn deallocate(&self, sectors: Range<u64>) -> impl Future<Output = Result<(), IoError>> {
        self.deallocate_for(&FailFast, sectors)
    }

    async fn write_for(
        &self,
        asker: &impl Asker,
        first: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> Result<(), IoError> {
        match self.sole() {
            Some(sole) => sole.device.write_for(asker, first, data, seals).await,
            None => {
                Box::pin(self.change(first..first.saturating_add(seals.len() as u64), Some((data, seals))))
                    .await
            }
        }
    }

    async fn deallocate_for(&self, asker: &impl Asker, sectors: Range<u64>) -> Result<(), IoError> {
        match self.sole() {
            Some(sole) => sole.device.deallocate_for(asker, sectors).await,
            None => Box::pin(self.change(sectors, None)).await,
        }
    }

    async fn flush(&self) -> Result<FlushMark, IoError> {
        match self.sole() {
            Some(sole) => sole.device.flush().await.map_err(|error| self.excuse(&sole, error)),
            None => Box::pin(self.flush_copies()).await,
        }
    }
}

impl<L: Link, T: Thread> Inspect for Mirrored<L, T> {
    async fn inspect(&self, query: Query) -> Result<Buf, IoError> {
        match self.sole() {
            Some(sole) => sole.device.inspect(query).await.map_err(|error| self.excuse(&sole, error)),
            None => Box::pin(self.inspect_copies(query)).await,
        }
    }
}
