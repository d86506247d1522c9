//! A command that a queue has taken on.

use hazel_rt::serve::Turn;

use crate::payload::Layout;
use crate::{Command, Status};

/// A command on its way through the queue.
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub(super) command: Command,
    pub(super) layout: Layout,
    /// The memory that it holds until its reply is sent.
    pub(super) charge: usize,
    /// The answer to a command that must not be executed.
    pub(super) refusal: Option<Status>,
    pub(super) turn: Turn,
}
