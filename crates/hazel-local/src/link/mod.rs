//! The connections to storage servers. All volumes on a disk share one NVMe controller, and each has its own session there.

mod connection;
mod dial;
mod queues;

pub(crate) use connection::Connections;
pub(crate) use dial::NvmeDialer;
pub(crate) use queues::SessionTicket;
