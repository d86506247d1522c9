//! How large a queue pair is.

/// The sizes of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// How many messages may be on their way in each direction, and how many exposures may be open.
    pub depth: u16,
    /// The longest message to send.
    pub send_len: usize,
    /// The longest message to receive. A longer one ends the connection.
    pub receive_len: usize,
    /// Whether to expose memory through windows, if the device has them.
    pub windows: bool,
}

impl Shape {
    pub(crate) fn messages(self) -> usize {
        self.depth.max(1).into()
    }

    pub(crate) fn requests(self) -> usize {
        2 * self.messages() + 2
    }
}
