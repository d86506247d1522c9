//! What a test chooses, and what it learns afterwards. Both travel as files beside the library.

use serde::{Deserialize, Serialize};

pub(crate) const BEHAVIOUR_FILE: &str = "behaviour.json";
pub(crate) const REPORTS_FILE: &str = "reports.jsonl";

/// One answer to each question that NVIDIA's documents leave open.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Answers {
    /// A sector and its tag may be two chained buffers. Otherwise a list has one element.
    pub chains: bool,
    /// A refused tag stops the context, and fails the tasks behind it.
    pub mismatch_stops: bool,
    /// Keys still work after a stop.
    pub keys_survive: bool,
    /// A refused tag is `AUTHENTICATION`, not `IO_FAILED`.
    pub names_mismatch: bool,
    /// The tasks behind it get the same status, not `SHUTDOWN`.
    pub blames_bystanders: bool,
    /// A refused sector's plaintext is left in the destination.
    pub leaves_plaintext: bool,
    /// A full queue is `NO_MEMORY`, not `AGAIN`.
    pub full_is_no_memory: bool,
    /// The IV is read when the task runs, not when it is set.
    pub reads_iv_late: bool,
    /// Output goes behind the destination's data, whose length grows. Otherwise it overwrites, and that stays.
    pub appends: bool,
    /// Submit flag 0 sends the task at once, instead of at the next flush.
    pub flag_zero_flushes: bool,
    /// The largest buffer is a sector and its tag, not 2 MiB.
    pub small_buffers: bool,
    /// Associated data is copied to the front of the output, whose room is otherwise skipped.
    pub copies_aad: bool,
    /// A short IV gets zeroes in front, not behind.
    pub pads_iv_in_front: bool,
}

impl Answers {
    /// Takes each answer from `next`.
    pub fn from_fn(mut next: impl FnMut() -> bool) -> Self {
        Self {
            chains: next(),
            mismatch_stops: next(),
            keys_survive: next(),
            names_mismatch: next(),
            blames_bystanders: next(),
            leaves_plaintext: next(),
            full_is_no_memory: next(),
            reads_iv_late: next(),
            appends: next(),
            flag_zero_flushes: next(),
            small_buffers: next(),
            copies_aad: next(),
            pads_iv_in_front: next(),
        }
    }
}

/// What a listed device can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    /// All that Hazel needs.
    Capable,
    /// No AES-GCM, like a BlueField-2.
    NoAesGcm,
    /// Only tags of 12 bytes.
    ShortTags,
    /// Buffers of 4096 bytes at most.
    TinyBuffers,
}

/// A way for a device to be broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// One bit of each ciphertext is wrong.
    WrongCiphertext,
    /// No tag is refused.
    AcceptsAnyTag,
    /// Only 12 bytes of a tag are compared.
    ChecksShortTag,
    /// It claims chains, and fails each task that has one.
    BrokenChains,
    /// It cannot register more than 16 MiB.
    LittleMemory,
    /// Tasks succeed and write nothing.
    WritesNothing,
    /// Every task fails.
    FailsAll,
    /// Every seventh task fails, and leaves its source in its destination.
    FailsSome,
    /// Tasks fail, and the context stops and cannot be started.
    Dies,
    /// Tasks fail, and the context never finishes stopping.
    StaysStopping,
    /// No task comes back.
    Hangs,
    /// One task never comes back, and the device keeps writing to its destination.
    LosesOne,
    /// The queue is always full.
    TakesNothing,
    /// No key can be made.
    RefusesKeys,
    /// The notification descriptor never becomes readable.
    NeverNotifies,
}

/// How the stand-in acts. It is read whenever devices are listed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Behaviour {
    /// The open questions.
    pub answers: Answers,
    /// The devices.
    pub devices: Vec<Device>,
    /// What is wrong with them.
    pub fault: Option<Fault>,
    /// How many tasks each handle on a device runs before the fault shows.
    pub healthy_tasks: u64,
    /// The limit on both task pools together.
    pub max_tasks: u32,
    /// How many submitted tasks fill the queue.
    pub queue_depth: usize,
    /// A task takes between half of this and all of it.
    pub latency_micros: u64,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            answers: Answers {
                chains: true,
                mismatch_stops: true,
                leaves_plaintext: true,
                ..Answers::default()
            },
            devices: vec![Device::NoAesGcm, Device::Capable],
            fault: None,
            healthy_tasks: 0,
            max_tasks: 4096,
            queue_depth: 4096,
            latency_micros: 40,
        }
    }
}

/// What one handle on a device did. It is written when the handle is closed, which all its keys, buffers and
/// registrations must precede.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Tasks that were run.
    pub tasks: u64,
    /// Those of them that finished before an older one.
    pub overtakes: u64,
    /// Tasks whose sector was read from and written to the largest registration, and so was not copied.
    pub in_largest_map: u64,
    /// Times that tasks were sent to the device.
    pub doorbells: u64,
    /// Submissions that found the queue full.
    pub refused_as_full: u64,
    /// Times that the context was started.
    pub starts: u64,
    /// Memory registrations.
    pub registrations: u64,
    /// The most keys that existed at once.
    pub most_keys: usize,
    /// Calls of `doca_pe_progress`.
    pub polls: u64,
    /// Waits in which the notification descriptor became readable.
    pub notifications: u64,
}
