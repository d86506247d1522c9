//! The two messages that start a session. Both travel inside TLS.

use std::fmt;

use hazel_core::{DeviceId, FlushMark, Protection, SECTOR_SIZE, VolumeId};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

const VERSION: u32 = 4;
/// Both messages have this length in every version, so that each end can at least read the other's version.
pub(crate) const MESSAGE_LEN: usize = 64;

/// What `hazel-local` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// The volume that the session is for.
    pub volume: VolumeId,
    /// Who asks.
    pub writer: WriterName,
    /// Absent in a writer's first session, which takes the volume over.
    pub resume: Option<Resume>,
    /// Whether other gateways may write too. Such a writer flushes each change, and so has nothing to resend.
    pub shared: bool,
    /// Whom it serves.
    pub hosts: Hosts,
    /// Whether it only asks if it could take the volume over. It then gets no session, and disturbs none.
    pub is_probe: bool,
}

/// A random name, under which a gateway writes to a volume for a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WriterName(pub u64);

/// Where a writer left off. It is refused unless the volume is still its own, and has come that far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resume {
    /// Its name then. With another in its hello, no copy of what it has saved under this one is taken any more.
    pub writer: WriterName,
    /// Whether it still has changes to resend. If not, a new name also says that the disk lacks none of its writes.
    pub has_unsent: bool,
    /// The mark of its last flush.
    pub mark: FlushMark,
    /// As in its first [`Welcome`].
    pub salvaged_at: u64,
}

/// What decides whether a new writer may have a volume that lacks some of the last one's writes.
///
/// A host that has lived through such a loss believes in those writes, and its next flush would confirm them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hosts {
    /// Changes whenever the gateway's machine starts.
    pub boot: u32,
    /// Whether only that machine can reach the volume, so that no host outlives this boot.
    pub are_local: bool,
    /// Whether the tenant has accepted the loss, or no host can have been promised anything.
    pub accept_loss: bool,
    /// Whether the gateway takes this copy for one that is not current, so that a resync will replace what it lacks.
    pub is_behind: bool,
}

impl Hosts {
    /// Accepts the loss on a copy that the server's own list has as behind too. A gateway's list may be old, and a current
    /// copy that forgot its loss could be preferred to one that has kept all.
    #[must_use]
    pub fn checked_against(self, is_listed_as_behind: bool) -> Self {
        Self { accept_loss: self.accept_loss || self.is_behind && is_listed_as_behind, ..self }
    }
}

/// What both ends must agree that a volume is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VolumeFacts {
    /// The disk that holds it.
    pub device: DeviceId,
    /// Its size.
    pub sectors: u64,
    /// Its protection level.
    pub protection: Protection,
}

impl VolumeFacts {
    /// Whether a volume is what was expected. It may have grown since.
    pub fn satisfies(self, expected: Self) -> bool {
        self.sectors >= expected.sectors && Self { sectors: expected.sectors, ..self } == expected
    }
}

impl fmt::Display for VolumeFacts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.sectors.saturating_mul(SECTOR_SIZE as u64);
        write!(f, "{bytes} bytes with protection {} on device {}", self.protection, self.device)
    }
}

/// The start of a session. By then, no command of an earlier one is running or can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    /// What the volume is.
    pub facts: VolumeFacts,
    /// How far its history has come.
    pub mark: FlushMark,
    /// In a writer's first session, whether the server is sure to have all that it acknowledged to the one before.
    pub kept_all: bool,
    /// Whether the disk may lack what it acknowledged to this writer. It remembers that until the writer takes a new name.
    pub may_lack_writes: bool,
    /// When the disk was last salvaged, or zero.
    pub salvaged_at: u64,
}

/// Why `hazel-remote` started no session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SessionRefusal {
    /// Trying again later may work.
    #[error("its store is recovering")]
    Recovering = 1,
    /// The volume is elsewhere, or gone.
    #[error("it has no such volume")]
    UnknownVolume = 2,
    /// Resending could undo that writer's changes.
    #[error("another gateway has taken the volume over")]
    OtherWriter = 3,
    /// The server was restored to an older state, anchor and all.
    #[error("the volume is older than its last flush, so its disk was rolled back")]
    WentBack = 4,
    /// One end is a release that the other does not know.
    #[error("it speaks another version of the link protocol")]
    Version = 5,
    /// The hello was delayed. One on a new connection may work.
    #[error("a later connection has started a session for the volume")]
    Overtaken = 6,
    /// The gateway is revoked, fails a policy, or has no such attachment. The server's log says which.
    #[error("the broker does not give this gateway the volume")]
    NotAllowed = 7,
    /// Trying again later may work.
    #[error("it cannot ask the broker about this gateway, or about its own disk")]
    Unconfirmed = 8,
    /// The history that the writer knew has been given up. It may start afresh.
    #[error("its disk has been salvaged")]
    Salvaged = 9,
    /// See [`Hosts`].
    #[error("writes that were acknowledged but not flushed may have been lost")]
    LostWrites = 10,
    /// Trying again later may work.
    #[error("the volume is not in its disk's label yet, as when that disk is full")]
    Unlabelled = 11,
    /// The answer to a probe, if nothing would keep a new writer out.
    #[error("it has only asked whether it could take the volume over")]
    Probed = 12,
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct WireHello {
    version: U32,
    resumes: u8,
    shared: u8,
    hosts_are_local: u8,
    accepts_loss: u8,
    volume: [u8; 16],
    writer: U64,
    resumed_writer: U64,
    mark: U64,
    salvaged_at: U64,
    boot: U32,
    has_unsent: u8,
    is_probe: u8,
    is_behind: u8,
    reserved: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct WireWelcome {
    version: U32,
    refusal: u8,
    protection: u8,
    kept_all: u8,
    may_lack_writes: u8,
    device: [u8; 16],
    sectors: U64,
    mark: U64,
    salvaged_at: U64,
    reserved: [u8; 16],
}

impl Hello {
    pub(crate) fn encode(self) -> [u8; MESSAGE_LEN] {
        zerocopy::transmute!(WireHello {
            version: VERSION.into(),
            resumes: self.resume.is_some().into(),
            shared: self.shared.into(),
            is_probe: self.is_probe.into(),
            volume: self.volume.to_bytes(),
            writer: self.writer.0.into(),
            resumed_writer: self.resume.map_or(0, |it| it.writer.0).into(),
            mark: self.resume.map_or(0, |it| it.mark.0).into(),
            salvaged_at: self.resume.map_or(0, |it| it.salvaged_at).into(),
            has_unsent: self.resume.is_some_and(|it| it.has_unsent).into(),
            boot: self.hosts.boot.into(),
            hosts_are_local: self.hosts.are_local.into(),
            accepts_loss: self.hosts.accept_loss.into(),
            is_behind: self.hosts.is_behind.into(),
            ..WireHello::new_zeroed()
        })
    }

    pub(crate) fn decode(bytes: [u8; MESSAGE_LEN]) -> Result<Self, SessionRefusal> {
        let wire: WireHello = zerocopy::transmute!(bytes);
        if wire.version != VERSION {
            return Err(SessionRefusal::Version);
        }
        Ok(Self {
            volume: VolumeId::from_bytes(wire.volume),
            writer: WriterName(wire.writer.get()),
            resume: (wire.resumes != 0).then_some(Resume {
                writer: WriterName(wire.resumed_writer.get()),
                has_unsent: wire.has_unsent != 0,
                mark: FlushMark(wire.mark.get()),
                salvaged_at: wire.salvaged_at.get(),
            }),
            shared: wire.shared != 0,
            is_probe: wire.is_probe != 0,
            hosts: Hosts {
                boot: wire.boot.get(),
                are_local: wire.hosts_are_local != 0,
                accept_loss: wire.accepts_loss != 0,
                is_behind: wire.is_behind != 0,
            },
        })
    }
}

pub(crate) fn encode_answer(answer: Result<Welcome, SessionRefusal>) -> [u8; MESSAGE_LEN] {
    let empty = WireWelcome { version: VERSION.into(), ..WireWelcome::new_zeroed() };
    zerocopy::transmute!(match answer {
        Ok(Welcome { facts, mark, kept_all, may_lack_writes, salvaged_at }) => WireWelcome {
            may_lack_writes: may_lack_writes.into(),
            salvaged_at: salvaged_at.into(),
            kept_all: kept_all.into(),
            protection: facts.protection.code(),
            device: facts.device.to_bytes(),
            sectors: facts.sectors.into(),
            mark: mark.0.into(),
            ..empty
        },
        Err(refusal) => WireWelcome { refusal: refusal as u8, ..empty },
    })
}

pub(crate) fn decode_answer(bytes: [u8; MESSAGE_LEN]) -> Result<Welcome, SessionRefusal> {
    use SessionRefusal::{
        LostWrites, NotAllowed, OtherWriter, Overtaken, Probed, Recovering, Salvaged, Unconfirmed,
        UnknownVolume, Unlabelled, Version, WentBack,
    };
    let wire: WireWelcome = zerocopy::transmute!(bytes);
    if wire.version != VERSION {
        return Err(Version);
    }
    if wire.refusal != 0 {
        let mut known = [
            Recovering,
            UnknownVolume,
            OtherWriter,
            WentBack,
            Overtaken,
            NotAllowed,
            Unconfirmed,
            Salvaged,
            LostWrites,
            Unlabelled,
            Probed,
        ]
        .into_iter();
        return Err(known.find(|&refusal| refusal as u8 == wire.refusal).unwrap_or(Version));
    }
    let protection = Protection::from_code(wire.protection).ok_or(Version)?;
    let facts =
        VolumeFacts { device: DeviceId::from_bytes(wire.device), sectors: wire.sectors.get(), protection };
    Ok(Welcome {
        facts,
        mark: FlushMark(wire.mark.get()),
        kept_all: wire.kept_all != 0,
        may_lack_writes: wire.may_lack_writes != 0,
        salvaged_at: wire.salvaged_at.get(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn messages_round_trip_and_other_versions_are_named(ids: [[u8; 16]; 2], mark: Option<u64>, sectors: u64, numbers: [u64; 3], boot: u32, flags: [bool; 4]) {
            let [writer, earlier, salvaged_at] = numbers;
            let resume = mark.map(|mark| Resume { has_unsent: flags[0], writer: WriterName(earlier), mark: FlushMark(mark), salvaged_at });
            let hosts = Hosts { boot, are_local: flags[1], accept_loss: flags[2], is_behind: flags[3] };
            let hello = Hello { volume: VolumeId::from_bytes(ids[0]), writer: WriterName(writer), resume, shared: flags[0], hosts, is_probe: flags[1] };
            let mut bytes = hello.encode();
            prop_assert_eq!(Hello::decode(bytes), Ok(hello));
            bytes[0] += 1;
            prop_assert_eq!(Hello::decode(bytes), Err(SessionRefusal::Version));

            let facts = VolumeFacts { device: DeviceId::from_bytes(ids[0]), sectors, protection: Protection::Integrity };
            let welcome = |Resume { mark, .. }| Welcome { facts, mark, kept_all: flags[0], may_lack_writes: flags[1], salvaged_at };
            let answer = resume.map(welcome).ok_or(SessionRefusal::Unconfirmed);
            prop_assert_eq!(decode_answer(encode_answer(answer)), answer);
        }
    }
}
