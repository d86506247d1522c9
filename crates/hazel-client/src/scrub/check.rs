//! Checking one volume or snapshot after another, and listing the damage that they share once.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::num::NonZero;
use std::ops::Range;
use std::time::Duration;

use hazel_catalog::Volume;
use hazel_control::admin::{DamagedRange, ScrubRequest, ScrubResponse, VolumeStatus};
use hazel_core::DeviceId;
use hazel_service::Failure;
use serde::Serialize;
use tokio::time::Instant;

use crate::call::{CallError, answer};
use crate::reader::OpenSnapshot;
use crate::{Client, Gateway};

/// Each search reads the whole journal, so after these, a sector that only it could show stale counts as forged.
const JOURNAL_SEARCHES: u32 = 32;
/// The last step reads all of a disk's metadata.
const STEP_TIME: Duration = Duration::from_secs(3600);
/// In each volume. Further damage is kept as ranges, and so may be reported again for each snapshot that shares it.
const TRACKED_SECTORS: usize = 1 << 20;

/// What a scrub has found in one volume or snapshot.
#[derive(Debug, Default, Serialize)]
pub struct Scrubbed {
    /// Its name.
    pub name: String,
    /// Its ID.
    pub id: String,
    /// Whether it is a snapshot.
    pub snapshot: bool,
    /// The bytes that were verified. What a snapshot shares with the next newer one is verified there.
    pub checked: u64,
    /// In order, without what is listed under an earlier volume or snapshot that shares it.
    pub damaged: Vec<Damaged>,
    /// How many damaged bytes that leaves out.
    pub damaged_shared: u64,
    /// How many blocks of metadata were damaged.
    pub damaged_metadata: u64,
}

/// Bytes of a volume that cannot be read.
#[derive(Debug, Serialize)]
pub struct Damaged {
    /// The first.
    pub offset: u64,
    /// How many.
    pub length: u64,
    /// `forged`, `stale`, `unreadable`, `lost` or `keyless`.
    pub cause: &'static str,
    /// The other volumes and snapshots that share these sectors.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<String>,
}

impl Scrubbed {
    /// Whether it has found anything.
    pub fn is_damaged(&self) -> bool {
        !self.damaged.is_empty() || self.damaged_shared > 0 || self.damaged_metadata > 0
    }
}

/// One volume or snapshot, while it is being checked.
struct Subject {
    found: Scrubbed,
    ranges: Vec<DamagedRange>,
    /// That of its volume, which may be itself.
    volume_id: String,
    disk: Option<DeviceId>,
    is_whole: bool,
}

impl Subject {
    fn add(&mut self, range: DamagedRange) {
        let is_tracked = self.ranges.len() < TRACKED_SECTORS;
        match self.ranges.last_mut() {
            Some(last)
                if !is_tracked && last.cause == range.cause && last.offset + last.length == range.offset =>
            {
                (last.length, last.version) = (last.length + range.length, None);
            }
            _ => self.ranges.push(range),
        }
    }

    /// Its damage, joined where it touches.
    fn spans(&self) -> Vec<Range<u64>> {
        let touching = self.ranges.chunk_by(|a, b| a.offset + a.length == b.offset);
        touching
            .filter_map(|run| Some(run.first()?.offset..run.last().map(|it| it.offset + it.length)?))
            .collect()
    }
}

/// A scrub of some volumes of one gateway.
pub(super) struct Scrub<'a> {
    gateway: &'a Gateway,
    rate: NonZero<u64>,
    subjects: Vec<Subject>,
}

impl<'a> Scrub<'a> {
    /// It reads up to `rate` bytes a second.
    pub(super) fn new(gateway: &'a Gateway, rate: NonZero<u64>) -> Self {
        Self { gateway, rate, subjects: Vec::new() }
    }

    /// Checks one of the volumes in the gateway's [status](Gateway::status). `listed` is its record, which tells what it may
    /// share with others. `progress` hears of the allocated bytes that are done.
    pub(super) async fn volume(
        &mut self,
        volume: &VolumeStatus,
        listed: Option<&Volume>,
        progress: impl FnMut(u64),
    ) -> Result<(), Failure> {
        if let Some(problem) = &volume.problem {
            return Err(Failure::new(problem.clone()));
        }
        let (gateway, rate) = (self.gateway, self.rate);
        let subject = self.begin(&volume.name, &volume.id, &volume.id, listed);
        let request = ScrubRequest { volume_id: volume.id.clone(), ..ScrubRequest::default() };
        walk(subject, request, rate, async |request| Ok(gateway.scrub_step(request).await?), progress)
            .await?;
        subject.is_whole = true;
        Ok(())
    }

    /// Checks a snapshot of a volume that the gateway has. If the last thing that was checked is that volume or another of its
    /// snapshots, only what differs from that is read.
    pub(super) async fn snapshot(
        &mut self,
        client: &Client,
        snapshot: &Volume,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Failure> {
        let (gateway, rate, id) = (self.gateway, self.rate, snapshot.id.to_string());
        let volume_id = client.volume_of(snapshot)?.id.to_string();
        let relative = self.subjects.last().filter(|it| it.is_whole && it.volume_id == volume_id);
        let (since, inherited) = relative.map(|it| (it.found.id.clone(), it.spans())).unzip();
        let subject = self.begin(snapshot.name.as_str(), &id, &volume_id, Some(snapshot));
        let check = async |open: &OpenSnapshot| {
            let step = async |request: ScrubRequest| {
                open.retrying(async || gateway.scrub_step(request.clone()).await).await
            };
            let all = ScrubRequest { volume_id: id.clone(), ..ScrubRequest::default() };
            // An import gives a volume all new data, which cannot be compared with its older snapshots.
            let probe = ScrubRequest { since: since.clone(), end: Some(0), ..all.clone() };
            let since = if since.is_some() && step(probe).await.is_ok() { since } else { None };
            walk(subject, ScrubRequest { since, ..all.clone() }, rate, &step, &mut progress).await?;
            for Range { start, end } in
                inherited.into_iter().flatten().filter(|span| span.start < snapshot.size)
            {
                walk(
                    subject,
                    ScrubRequest { offset: start, end: Some(end), ..all.clone() },
                    rate,
                    &step,
                    drop,
                )
                .await?;
            }
            subject.is_whole = true;
            Ok(())
        };
        let outcome =
            OpenSnapshot::during(&client.broker, (gateway, gateway.attest().await?.key()), snapshot, check)
                .await;
        subject.ranges.sort_by_key(|range| range.offset);
        subject.ranges.dedup_by_key(|range| range.offset);
        outcome
    }

    fn begin(&mut self, name: &str, id: &str, volume_id: &str, listed: Option<&Volume>) -> &mut Subject {
        self.subjects.push_mut(Subject {
            found: Scrubbed {
                name: name.into(),
                id: id.into(),
                snapshot: id != volume_id,
                ..Scrubbed::default()
            },
            ranges: Vec::new(),
            volume_id: volume_id.into(),
            disk: listed.and_then(|it| it.placement.current().next()),
            is_whole: false,
        })
    }

    /// Each that was checked to its end, or has damage. A damaged sector is listed once, under the first that has it.
    pub(super) fn finish(self) -> Vec<Scrubbed> {
        // A version names one write on one disk. Where it is unknown, only one volume's snapshots count as sharing.
        let key = |subject: &Subject, range: &DamagedRange| {
            let write = range.version.zip(subject.disk).ok_or_else(|| subject.volume_id.clone());
            (write, range.offset, range.length, range.cause)
        };
        let mut sharers = BTreeMap::<_, Vec<String>>::new();
        for subject in &self.subjects {
            for range in &subject.ranges {
                sharers
                    .entry(key(subject, range))
                    .and_modify(|also| also.push(subject.found.name.clone()))
                    .or_default();
            }
        }
        let report = |mut subject: Subject| {
            for range in std::mem::take(&mut subject.ranges) {
                let (DamagedRange { offset, length, .. }, cause) = (range, range.cause().name());
                let Entry::Occupied(entry) = sharers.entry(key(&subject, &range)) else {
                    subject.found.damaged_shared += length;
                    continue;
                };
                match (subject.found.damaged.last_mut(), entry.remove()) {
                    (Some(last), also)
                        if (last.cause, &last.also, last.offset + last.length) == (cause, &also, offset) =>
                    {
                        last.length += length;
                    }
                    (_, also) => subject.found.damaged.push(Damaged { offset, length, cause, also }),
                }
            }
            (subject.is_whole || subject.found.is_damaged()).then_some(subject.found)
        };
        self.subjects.into_iter().filter_map(report).collect()
    }
}

impl Gateway {
    pub(crate) async fn scrub_step(&self, request: ScrubRequest) -> Result<ScrubResponse, CallError> {
        answer(STEP_TIME, self.client().scrub(request)).await
    }
}

/// Takes steps from `request` on, until there is no next one.
async fn walk(
    subject: &mut Subject,
    request: ScrubRequest,
    rate: NonZero<u64>,
    step: impl AsyncFn(ScrubRequest) -> Result<ScrubResponse, Failure>,
    mut progress: impl FnMut(u64),
) -> Result<(), Failure> {
    let (mut next, mut journal_searches, mut passed) = (Some(request.offset), JOURNAL_SEARCHES, 0);
    while let Some(offset) = next {
        let started = Instant::now();
        let step = step(ScrubRequest { offset, journal_searches, ..request.clone() }).await?;
        (next, journal_searches, passed) =
            (step.next_offset, step.journal_searches_left, passed + step.passed);
        subject.found.checked += step.checked;
        subject.found.damaged_metadata += step.damaged_metadata;
        step.damaged.into_iter().for_each(|range| subject.add(range));
        progress(passed);
        tokio::time::sleep_until(started + Duration::from_secs_f64(step.checked as f64 / rate.get() as f64))
            .await;
    }
    Ok(())
}
