//! Where a volume's sectors are kept, and which of its copies have them all.

use std::collections::BTreeSet;

use hazel_core::{DeviceId, Stripes};
use serde::{Deserialize, Serialize};

/// The most copies that a volume can ask for.
pub const MAX_COPIES: u8 = 3;

/// The disks of a volume. Each stripe has at least one current copy, and no disk has two copies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub struct Placement {
    /// In the order of their stripes.
    pub copies: Vec<DiskCopy>,
    /// How many copies each stripe is to have.
    pub wanted: u8,
    /// Rises with each change of `copies`.
    pub epoch: u64,
    /// The run of a gateway that has opened the copies, and has not closed them. They may differ in its last writes.
    pub writer: Option<u64>,
    /// The disks with a current copy whose labels do not have this epoch yet.
    pub unlabelled: Vec<DeviceId>,
}

/// One copy of one stripe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DiskCopy {
    /// Where it is.
    pub disk: DeviceId,
    /// Which stripe it holds, from 0.
    pub stripe: u8,
    /// Whether it may be read.
    pub state: CopyState,
    /// Whether it goes once the other copies of its stripe are current.
    pub is_leaving: bool,
    /// A label whose serial is higher than this one lists it.
    pub added: u64,
}

/// How much of its stripe a copy has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CopyState {
    /// Every acknowledged write.
    Current,
    /// It was current once.
    Stale,
    /// It has never been current.
    New,
}

impl DiskCopy {
    /// Whether it has every acknowledged write.
    pub fn is_current(&self) -> bool {
        self.state == CopyState::Current
    }
}

impl Placement {
    /// All on one disk.
    pub fn on(device: DeviceId) -> Self {
        Self::over(&[device], 1)
    }

    /// That of a new volume. Each `wanted` disks in a row mirror one stripe.
    pub(crate) fn over(disks: &[DeviceId], wanted: u8) -> Self {
        let stripes = (0..=u8::MAX).flat_map(|stripe| std::iter::repeat_n(stripe, wanted.into()));
        let copy = |(&disk, stripe)| DiskCopy {
            disk,
            stripe,
            state: CopyState::Current,
            is_leaving: false,
            added: 0,
        };
        let copies = disks.iter().zip(stripes).map(copy).collect();
        Self { copies, wanted, epoch: 0, writer: None, unlabelled: Vec::new() }
    }

    /// The same copies, for a snapshot or a clone.
    pub(crate) fn inherited(&self) -> Self {
        Self { writer: None, unlabelled: Vec::new(), ..self.clone() }
    }

    /// Whether it keeps the rules of its type.
    pub fn is_valid(&self) -> bool {
        let disks: BTreeSet<_> = self.devices().collect();
        disks.len() == self.copies.len()
            && (1..=MAX_COPIES).contains(&self.wanted)
            && self.copies.is_sorted_by_key(|copy| copy.stripe)
            && (0..=self.last_stripe()).all(|stripe| self.of_stripe(stripe).any(DiskCopy::is_current))
    }

    /// Each disk that has a copy, in any state.
    pub fn devices(&self) -> impl Iterator<Item = DeviceId> + Clone {
        self.copies.iter().map(|copy| copy.disk)
    }

    /// The disks with a current copy.
    pub fn current(&self) -> impl Iterator<Item = DeviceId> + Clone {
        self.copies.iter().filter(|copy| copy.is_current()).map(|copy| copy.disk)
    }

    /// The copy on this disk.
    pub fn copy_on(&self, device: DeviceId) -> Option<&DiskCopy> {
        self.copies.iter().find(|copy| copy.disk == device)
    }

    pub(crate) fn copy_on_mut(&mut self, device: DeviceId) -> Option<&mut DiskCopy> {
        self.copies.iter_mut().find(|copy| copy.disk == device)
    }

    /// Whether this disk has a copy, in any state.
    pub fn uses(&self, device: DeviceId) -> bool {
        self.copy_on(device).is_some()
    }

    /// Whether this disk has a current copy.
    pub fn is_current_on(&self, device: DeviceId) -> bool {
        self.copy_on(device).is_some_and(DiskCopy::is_current)
    }

    /// Whether this disk has a copy that is not current.
    pub fn is_behind_on(&self, device: DeviceId) -> bool {
        self.copy_on(device).is_some_and(|copy| !copy.is_current())
    }

    /// The copies of one stripe.
    pub fn of_stripe(&self, stripe: u8) -> impl Iterator<Item = &DiskCopy> + Clone {
        self.copies.iter().filter(move |copy| copy.stripe == stripe)
    }

    /// The other copies of the stripe that this disk has.
    pub fn beside(&self, device: DeviceId) -> impl Iterator<Item = &DiskCopy> + Clone {
        let stripe = self.copy_on(device).map(|copy| copy.stripe);
        self.copies.iter().filter(move |copy| Some(copy.stripe) == stripe && copy.disk != device)
    }

    /// The number of its last stripe.
    pub fn last_stripe(&self) -> u8 {
        self.copies.last().map_or(0, |copy| copy.stripe)
    }

    /// How the sectors are dealt out to the stripes.
    pub fn stripes(&self) -> Stripes {
        Stripes::over(usize::from(self.last_stripe()) + 1)
    }

    /// Whether any stripe has several copies, if only for a move.
    pub fn is_mirrored(&self) -> bool {
        self.copies.len() > usize::from(self.last_stripe()) + 1
    }

    /// Whether any stripe has fewer current copies than it is to have.
    pub fn is_degraded(&self) -> bool {
        let current = |stripe| self.of_stripe(stripe).filter(|copy| copy.is_current()).count();
        (0..=self.last_stripe()).any(|stripe| current(stripe) < self.wanted.into())
    }

    /// Whether every copy is current, and none is leaving.
    pub fn is_complete(&self) -> bool {
        self.copies.iter().all(|copy| copy.is_current() && !copy.is_leaving)
    }

    /// Whether both have each stripe on the same disks.
    pub(crate) fn has_disks_of(&self, other: &Self) -> bool {
        let places = |it: &Self| it.copies.iter().map(|it| (it.disk, it.stripe)).collect::<BTreeSet<_>>();
        places(self) == places(other)
    }
}

/// A volume that has always had one copy is stored as the list of its disks.
impl Serialize for Placement {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let disks: Vec<_> = self.devices().collect();
        if *self == Self::over(&disks, 1) { disks.serialize(out) } else { Self::serialize(self, out) }
    }
}

impl<'a> Deserialize<'a> for Placement {
    fn deserialize<D: serde::Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Stored {
            Disks(Vec<DeviceId>),
            Copies(#[serde(deserialize_with = "Placement::deserialize")] Placement),
        }
        let placement = match Stored::deserialize(input)? {
            Stored::Disks(disks) => Self::over(&disks, 1),
            Stored::Copies(placement) => placement,
        };
        Some(placement)
            .filter(Self::is_valid)
            .ok_or_else(|| serde::de::Error::custom("a stripe of a volume has no current copy"))
    }
}
