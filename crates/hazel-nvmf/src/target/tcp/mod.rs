//! The target's end of NVMe/TCP.

mod connection;
mod driver;
pub(super) mod listener;
#[cfg(test)]
mod tests;
