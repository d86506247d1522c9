//! The target's end of NVMe/RDMA. It exposes no memory: all data moves by its own reads and writes.

mod connection;
mod driver;
pub(super) mod listener;
pub(super) mod peers;
#[cfg(test)]
mod tests;
