//! Who may write to each volume. A session's successor starts only once the old one's commands have drained,
//! and from then on the old one runs none, so a delayed write can never land late.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hazel_core::VolumeId;
use hazel_link::{Hello, Refusal, Server, Violation, VolumeFacts, Welcome};
use hazel_nvmf::target::Reply;
use hazel_nvmf::{Command, Payload, Status};
use hazel_store::{Anchor, Disk, Volume};
use parking_lot::Mutex;
use tokio::sync::RwLock;

use crate::Keeper;

/// The number of a volume's current session. Each command holds it for reading while it runs.
type Gate = Arc<RwLock<u64>>;

/// The sessions of one disk.
pub struct Sessions<D, A> {
    keeper: Arc<Keeper<D, A>>,
    gates: Mutex<BTreeMap<VolumeId, Gate>>,
    arrivals: AtomicU64,
}

/// A connection's place in the order of arrival, which becomes the number of its session.
///
/// A peer that completes a handshake was alive after its connection arrived. So the hello of a dead writer, however
/// long the network held it back, comes on an earlier connection than its successor's, and cannot depose it.
#[derive(Clone, Copy, Debug)]
pub struct Arrival(u64);

/// The right to use one volume, until the next session or until its store stops.
pub struct Session<D, A> {
    volume: Volume<D, A>,
    gate: Gate,
    number: u64,
}

impl<D: Disk, A: Anchor> Sessions<D, A> {
    /// No sessions yet.
    pub fn new(keeper: Arc<Keeper<D, A>>) -> Self {
        Self { keeper, gates: Mutex::default(), arrivals: AtomicU64::new(1) }
    }

    /// Notes a new connection. Call it before answering any of its handshake.
    pub fn arrival(&self) -> Arrival {
        Arrival(self.arrivals.fetch_add(1, Ordering::SeqCst))
    }

    /// Answers an authentic hello.
    pub async fn admit(
        &self,
        Arrival(number): Arrival,
        hello: Hello,
    ) -> Result<(Session<D, A>, Welcome), Refusal> {
        let store = self.keeper.store().ok_or(Refusal::Recovering)?;
        let volume = store.volume(hello.volume).ok_or(Refusal::UnknownVolume)?;
        let gate = Arc::clone(self.gates.lock().entry(hello.volume).or_default());
        let mut current = gate.write().await;
        let (writer, mark) = volume.history();
        match hello.resume {
            _ if number <= *current => return Err(Refusal::Overtaken),
            // The current session goes on: a writer that was replaced must not disturb its successor.
            Some(_) if writer != Some(hello.writer) => return Err(Refusal::OtherWriter),
            Some(flushed) if mark < flushed => return Err(Refusal::WentBack),
            Some(_) => *current = number,
            None => {
                *current = number;
                volume.claim(hello.writer).await.map_err(|_| Refusal::Recovering)?;
            }
        }
        let spec = volume.spec();
        drop(current);
        let facts =
            VolumeFacts { device: store.device(), sectors: spec.sectors, protection: spec.protection };
        // Only an anchored mark is sure to outlive a crash, and a claim is anchored.
        let mark = hello.resume.unwrap_or(volume.history().1);
        Ok((Session { volume, gate, number }, Welcome { facts, mark }))
    }
}

impl<D: Disk, A: Anchor> Session<D, A> {
    /// Executes a command that arrived on one of this session's queues.
    pub async fn execute(
        &self,
        queue: &Server,
        command: &Command,
        payload: Payload,
    ) -> Result<Reply, Violation> {
        let current = self.gate.read().await;
        if *current != self.number {
            // Unsigned, so the other end gives this session up too.
            return Ok(Status::COMMAND_SEQUENCE_ERROR.into());
        }
        queue.execute(&self.volume, command, payload).await
    }
}
