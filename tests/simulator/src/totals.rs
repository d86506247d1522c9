//! Counts what the runs exercised, since a simulator that reaches nothing passes too.

use std::fmt;
use std::ops::AddAssign;

use hazel_core::Layout;

macro_rules! events {
    ($($name:ident: $label:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Event {
            $($name,)*
        }

        const LABELS: &[&str] = &[$($label,)*];
    };
}

events! {
    Seed: "seeds",
    OneProcess: "seeds with all services in one process",
    StripedSeed: "seeds with the gateway's whole stack, over several servers",
    UnstripedSeed: "seeds with the gateway's whole stack, over one",
    PartialWrite: "writes to a part of a sector",
    Throttled: "requests held up by a limit",
    CatalogChange: "changes of the catalog",
    CatalogCrash: "crashes during a change of the catalog",
    KeyRetired: "keys destroyed after a re-seal",
    MirrorSeed: "seeds with mirrors",
    ResyncStep: "steps of a resync that copied something",
    SettleStep: "steps of a check, or that made current copies agree",
    SectorMended: "sectors mended from another copy",
    CopyReplaced: "copies rebuilt elsewhere unaided",
    CopyRemoved: "copies removed",
    CopyCompared: "sectors of copies found alike in the end",
    Takeover: "takeovers by a standby",
    CatalogRestored: "catalogs restored under a mirror",
SnapshotSeed: "seeds with snapshots",
    SnapshotTaken: "snapshots taken",
    SnapshotsTogether: "times that several were taken at one instant",
    SnapshotFailed: "snapshots given up",
    SnapshotRead: "sectors of snapshots checked",
    SnapshotsCompared: "comparisons of two snapshots checked",
    SnapshotDeleted: "snapshots deleted",
    VolumeRolledBack: "volumes rolled back to a snapshot",
    VolumeCloned: "volumes cloned from another's snapshot",
    AllDeleted: "disks found empty once all was deleted",
    RelativesSwapped: "blocks swapped between snapshots and their relatives",
    Crash: "crashes of hazel-local, hazel-remote or both",
    PowerCut: "power cuts",
    CrashInRecovery: "crashes during a recovery",
    CrashInCheckpoint: "crashes during a checkpoint",
    CleanStop: "clean stops",
    BrokerCrash: "crashes of hazel-kbs",
    BrokerRestored: "restores of hazel-kbs from a backup",
    Read: "reads checked",
    Write: "writes acknowledged",
    Trim: "deallocations acknowledged",
    Flush: "flushes acknowledged",
    RefusedRead: "reads rightly refused",
    NoSpace: "changes refused for lack of space",
    Unavailable: "requests that timed out",
    Nonce: "nonces recorded",
    Lease: "leases given",
    LeaseReturned: "leases returned",
    LeaseNotRecorded: "leases that could not be recorded",
    Session: "sessions",
    Resend: "changes resent",
    SavedLogLoaded: "saved logs loaded by a new hazel-local",
    LossReported: "losses reported to a new writer",
    Recovery: "recoveries",
    RecoveryInPlace: "recoveries without a restart",
    JournalWrite: "journal writes",
    JournalWrap: "journal wraps",
    MetadataWrite: "metadata writes",
    Checkpoint: "checkpoints",
    CacheMiss: "set sectors read",
    DiskFlush: "disk flushes",
    AnchorUpdate: "anchor updates",
    Migration: "disks of format 1 migrated",
    CrashInMigration: "crashes during a migration",
    Audit: "audits of every block's owner",
    BlockLost: "unflushed blocks lost",
    ReadFailed: "disk reads failed",
    WriteFailed: "disk writes failed",
    FlushFailed: "disk flushes failed",
    AnchorFailed: "anchor updates failed",
    DiskFull: "writes that met a full disk",
    Stall: "disk stalls",
    Linger: "writes that waited for others to share a request",
    BlockFlipped: "blocks flipped",
    BlockZeroed: "blocks zeroed",
    BlockSwapped: "blocks swapped",
    BlockReplayed: "blocks replayed",
    BlockRotted: "blocks made unreadable",
    Rollback: "disks rolled back, whole or in part",
    Wipe: "disks blanked or truncated",
    RefusedDisk: "disks rightly refused",
    Dropped: "messages dropped",
    Delayed: "messages delayed and overtaken",
    Repeated: "messages repeated",
    Altered: "messages altered",
    Forged: "replies forged",
    Cut: "connections cut",
    Violation: "commands refused by hazel-remote",
    // These happen only on the inline layout.
    Refresh: "sectors gathered in one process, where no resend looks alike",
    StampReplayed: "sectors replayed with their old stamps",
    TrimmedStampReplayed: "of those, from before a trim",
    CrashedStampReplayed: "of those, from before a crash or a stop",
    FailedStampReplayed: "of those, from a write that failed or was cut short",
    RefreshedStampReplayed: "of those, from or before a gathering",
    ForeignStampReplayed: "of those, from another volume",
    // The rest happen only on the plain layout.
    BlockTorn: "unflushed blocks torn",
}

/// How often each kind of thing happened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Totals([u64; LABELS.len()]);

impl Default for Totals {
    fn default() -> Self {
        Self([0; LABELS.len()])
    }
}

impl Totals {
    pub(crate) fn count(&mut self, event: Event) {
        self.0[event as usize] += 1;
    }

    /// The kinds that can happen on `layout`, and never did.
    pub fn missing(&self, layout: Layout) -> Vec<&'static str> {
        let (inline, plain) =
            (Event::Refresh as usize..Event::BlockTorn as usize, Event::BlockTorn as usize..LABELS.len());
        let impossible = if layout == Layout::Plain { inline } else { plain };
        (0..LABELS.len())
            .filter(|kind| self.0[*kind] == 0 && !impossible.contains(kind))
            .map(|kind| LABELS[kind])
            .collect()
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(total, count)| *total += count);
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        LABELS.iter().zip(self.0).try_for_each(|(label, count)| writeln!(f, "{count:>12}  {label}"))
    }
}
