//! A volume's answers to a scrub, to a resync, to the steps of a snapshot and to a status report.

use std::sync::atomic::Ordering::Relaxed;

use hazel_buf::Buf;
use hazel_core::{CHUNK_SECTORS, Inspect, IoError, Query, Seal, SetReport, Usage};
use zerocopy::{FromZeros, IntoBytes};

use super::Volume;
use crate::format::geometry::SetKey;
use crate::history::{compare, pages, take};
use crate::{Anchor, Disk, scrub};

impl<D: Disk, A: Anchor> Inspect for Volume<D, A> {
    async fn inspect(&self, query: Query) -> Result<Buf, IoError> {
        let store = &*self.store;
        let _loaded = match query {
            Query::NextChange { .. } => None,
            _ => Box::pin(pages::load(store, &self.state)).await?,
        };
        let answer = match query {
            Query::NextChange { from, since } => Buf::copy_from(
                Box::pin(compare::next_change(store, &self.state, from, since)).await?.as_bytes(),
            ),
            Query::Snapshot(step, id) => {
                Buf::copy_from(take::step(store, &self.state, step, id).await?.as_bytes())
            }
            Query::Metadata if self.state.frozen().is_some() => {
                Buf::copy_from(&Box::pin(scrub::snapshot_metadata(store, &self.state)).await?.to_le_bytes())
            }
            Query::Digests(from) => Buf::copy_from(Box::pin(self.digests(from)).await.as_bytes()),
            Query::Versions(first) => {
                let end = first.checked_add(CHUNK_SECTORS).ok_or(IoError::OutOfRange)?;
                Buf::copy_from(Box::pin(self.versions(first..end)).await.as_bytes())
            }
            Query::StartRound(number) => {
                self.state.dirty.start_round(number);
                Buf::copy_from(&number.to_le_bytes())
            }
            Query::Dirty(from) => Buf::copy_from(self.state.dirty.ranges(from).as_bytes()),
            Query::Usage => Buf::copy_from(self.usage().as_bytes()),
            Query::NextSet(from) => Buf::copy_from(self.report_next_set(from).await.as_bytes()),
            Query::CheckSet(first) => Buf::copy_from(&self.check_set(first).await.to_le_bytes()),
            Query::Metadata => Buf::copy_from(&Box::pin(scrub::shared_metadata(store)).await?.to_le_bytes()),
            Query::OlderSeals { first, count, source } => {
                let (piece, None) = self.pieces(first, count.into())? else {
                    return Err(IoError::OutOfRange);
                };
                Buf::copy_from(scrub::older_seals(store, &piece, source).await.as_bytes())
            }
        };
        store.media.health.check()?;
        // The pages of a volume that was deleted meanwhile are gone, and must not be taken for blank ones.
        self.state.check_open().map(|()| answer)
    }
}

impl<D: Disk, A: Anchor> Volume<D, A> {
    fn usage(&self) -> Usage {
        let ([slow, all], salvages) =
            ([1, 0].map(|kind| self.state.reads[kind].load(Relaxed)), self.store.salvages);
        Usage {
            sectors: self.spec().sectors.into(),
            allocated: self.state.allocated().into(),
            fast_reads: all.saturating_sub(slow).into(),
            slow_reads: slow.into(),
            layout: self.layout().code(),
            salvages: salvages.count.into(),
            salvaged_at: salvages.last.into(),
        }
    }

    fn next_set(&self, from: u64) -> Option<SetKey> {
        self.store.map.next_set(self.layout(), self.state.number, from, self.spec().sectors)
    }

    async fn check_set(&self, first: u64) -> u64 {
        let store = &*self.store;
        let Some(set) = self.next_set(first).filter(|set| set.whole().sectors().start == first) else {
            return 0;
        };
        let is_first_of_page = store.map.sets_of(set.page).first() == Some(&set);
        let is_page_bad = is_first_of_page && !scrub::leaf_page(store, &self.state, set.page).await;
        u64::from(is_page_bad) + u64::from(!scrub::set_sector(store, &self.state, set).await)
    }

    async fn report_next_set(&self, from: u64) -> SetReport {
        let (store, mut report) = (&*self.store, SetReport::new_zeroed());
        let Some(set) = self.next_set(from) else { return report };
        // Sets are listed one after another, so the disk would idle while each waited for its set sector.
        let entries = match store.map.with(set.page, |page| page.is_full(set)) {
            Some(true) => None,
            _ => Some(store.map.entries(&store.media, &set.whole()).await),
        };
        let sectors = set.whole().sectors();
        let sectors = sectors.start..sectors.end.min(self.spec().sectors);
        for index in 0..sectors.clone().count() {
            let is_written = entries.as_ref().is_none_or(|entries| entries[index].seal != Seal::UNWRITTEN);
            report.written[index / 8] |= u8::from(is_written) << (index % 8);
        }
        report.first.set(sectors.start);
        report.sectors.set(sectors.end - sectors.start);
        report
    }
}
