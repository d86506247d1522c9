//! A volume that is dealt out over one or more disks.

use std::ops::Range;

use futures_lite::future::zip;
use futures_util::future::join_all;
use hazel_buf::{Buf, SharedBuf};
use hazel_core::{
    Asker, FailFast, FlushMark, Inspect, IoError, Query, Relative, SECTOR_SIZE, Seal, SealedDevice,
    SetReport, Stripes, Usage,
};
use zerocopy::little_endian::U64;
use zerocopy::{FromZeros, IntoBytes};

/// Its requests always run to their end on every member, even if one fails.
pub struct Striped<D> {
    members: Vec<D>,
    stripes: Stripes,
}

impl<D: SealedDevice> Striped<D> {
    /// The members are in the order of the volume's placement.
    pub fn new(members: Vec<D>) -> Self {
        Self { stripes: Stripes::over(members.len()), members }
    }

    pub(crate) fn members(&self) -> &[D] {
        &self.members
    }

    /// How many of a transfer's sectors are on the member that has the first, unless all are.
    fn split(&self, first: u64, count: usize) -> Option<usize> {
        Some(Stripes::first_run(first..first + count as u64).count())
            .filter(|&head| self.members.len() > 1 && head < count)
    }

    fn place(&self, first: u64) -> (usize, u64) {
        if self.members.len() == 1 { (0, first) } else { self.stripes.locate(first) }
    }

    async fn read_run(&self, first: u64, seals: &mut [Seal], of_all_copies: bool) -> Result<Buf, IoError> {
        let (member, there) = self.place(first);
        let read = match of_all_copies {
            // Boxed, or every read would carry room for both.
            true => Box::pin(self.members[member].read_all_copies(there, seals)).await,
            false => self.members[member].read(there, seals).await,
        };
        read.map_err(|error| match error {
            IoError::Damaged { sector, cause } => {
                IoError::Damaged { sector: self.stripes.in_volume(member, sector), cause }
            }
            other => other,
        })
    }

    fn write_run(
        &self,
        asker: &impl Asker,
        first: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> impl Future<Output = Result<(), IoError>> {
        let (member, there) = self.place(first);
        self.members[member].write_for(asker, there, data, seals)
    }

    async fn read_runs(&self, first: u64, seals: &mut [Seal], of_all_copies: bool) -> Result<Buf, IoError> {
        let Some(head) = self.split(first, seals.len()) else {
            return self.read_run(first, seals, of_all_copies).await;
        };
        let (mut data, (before, after)) =
            (Buf::recycled(seals.len() * SECTOR_SIZE), seals.split_at_mut(head));
        // Boxed, or every read would carry room for two.
        let read = |first, seals| Box::pin(self.read_run(first, seals, of_all_copies));
        let parts = zip(read(first, before), read(first + head as u64, after)).await;
        data[..head * SECTOR_SIZE].copy_from_slice(&parts.0?);
        data[head * SECTOR_SIZE..].copy_from_slice(&parts.1?);
        Ok(data)
    }
}

impl<D: SealedDevice> SealedDevice for Striped<D> {
    fn read(&self, first: u64, seals: &mut [Seal]) -> impl Future<Output = Result<Buf, IoError>> {
        self.read_runs(first, seals, false)
    }

    fn read_all_copies(&self, first: u64, seals: &mut [Seal]) -> impl Future<Output = Result<Buf, IoError>> {
        self.read_runs(first, seals, true)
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
        let Some(head) = self.split(first, seals.len()) else {
            return self.write_run(asker, first, data, seals).await;
        };
        let part = |part: Range<usize>| {
            let bytes = data.slice(part.start * SECTOR_SIZE..part.end * SECTOR_SIZE);
            Box::pin(self.write_run(asker, first + part.start as u64, bytes, &seals[part]))
        };
        let (before, after) = zip(part(0..head), part(head..seals.len())).await;
        before.and(after)
    }

    async fn deallocate_for(&self, asker: &impl Asker, sectors: Range<u64>) -> Result<(), IoError> {
        let share = |member| {
            self.stripes.on_member(member, sectors.start)..self.stripes.on_member(member, sectors.end)
        };
        let shares = self.members.iter().enumerate().map(|(member, device)| (device, share(member)));
        let requests = shares
            .filter(|(_, share)| !share.is_empty())
            .map(|(device, share)| device.deallocate_for(asker, share));
        join_all(requests).await.into_iter().collect()
    }

    async fn flush(&self) -> Result<FlushMark, IoError> {
        let marks = join_all(self.members.iter().map(D::flush)).await;
        marks.into_iter().try_fold(FlushMark::default(), |latest, mark| Ok(latest.max(mark?)))
    }
}

impl<D: SealedDevice + Inspect> Striped<D> {
    async fn usage(&self) -> Result<Usage, IoError> {
        let (mut sum, mut least) = (Usage::new_zeroed(), u64::MAX);
        for part in join_all(self.members.iter().map(|member| member.ask::<Usage>(Query::Usage))).await {
            let (part, add) = (part?, |sum: U64, part: U64| sum.get().saturating_add(part.get()).into());
            least = least.min(part.sectors.get());
            sum = Usage {
                sectors: least.into(),
                allocated: add(sum.allocated, part.allocated),
                salvages: add(sum.salvages, part.salvages),
                salvaged_at: sum.salvaged_at.max(part.salvaged_at),
                fast_reads: add(sum.fast_reads, part.fast_reads),
                slow_reads: add(sum.slow_reads, part.slow_reads),
                layout: sum.layout.max(part.layout),
            };
        }
        Ok(sum)
    }

    /// The first part of any member's set that is in one piece in the volume.
    async fn next_set(&self, from: u64, since: Option<Relative>) -> Result<SetReport, IoError> {
        let ask = async |(member, device): (usize, &D)| {
            let from = self.stripes.on_member(member, from);
            let set = device.ask::<SetReport>(Query::next(from, since)).await?;
            let Some(end) = set.end().filter(|&end| end > from) else { return Ok(None) };
            let part = set.clip(&Stripes::first_run(set.first.get().max(from)..end));
            Ok(Some(SetReport { first: self.stripes.in_volume(member, part.first.get()).into(), ..part }))
        };
        let parts = join_all(self.members.iter().enumerate().map(ask))
            .await
            .into_iter()
            .collect::<Result<Vec<_>, IoError>>()?;
        Ok(parts.into_iter().flatten().min_by_key(|part| part.first).unwrap_or_else(SetReport::new_zeroed))
    }
}

/// The size in its [`Usage`] is that of its smallest member.
impl<D: SealedDevice + Inspect> Inspect for Striped<D> {
    async fn inspect(&self, query: Query) -> Result<Buf, IoError> {
        match query {
            _ if self.members.len() == 1 => self.members[0].inspect(query).await,
            Query::Usage => Ok(Buf::copy_from(self.usage().await?.as_bytes())),
            Query::NextSet(from) => Ok(Buf::copy_from(self.next_set(from, None).await?.as_bytes())),
            Query::NextChange { from, since } => {
                Ok(Buf::copy_from(self.next_set(from, Some(since)).await?.as_bytes()))
            }
            Query::Snapshot(..) => {
                let answers = join_all(self.members.iter().map(|member| member.ask(query))).await;
                Ok(Buf::copy_from(crate::snapshot::combine(answers)?.as_bytes()))
            }
            Query::Metadata => {
                let counts = join_all(self.members.iter().map(|member| member.ask::<U64>(query))).await;
                let sum = counts
                    .into_iter()
                    .try_fold(0u64, |sum, count| count.map(|it| sum.saturating_add(it.get())))?;
                Ok(Buf::copy_from(&sum.to_le_bytes()))
            }
            // Only the copies of one stripe are compared.
            Query::Digests(_) | Query::Versions(_) | Query::StartRound(_) | Query::Dirty(_) => {
                Err(IoError::OutOfRange)
            }
            Query::CheckSet(first) => {
                let (member, first) = self.place(first);
                self.members[member].inspect(Query::CheckSet(first)).await
            }
            Query::OlderSeals { first, count, source } => {
                let (member, first) = self.place(first);
                self.members[member].inspect(Query::OlderSeals { first, count, source }).await
            }
        }
    }
}
