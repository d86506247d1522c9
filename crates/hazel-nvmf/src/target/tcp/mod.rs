//! The target's end of NVMe/TCP.

#[cfg(test)]
mod access_tests;
mod connection;
mod driver;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
#[cfg(any(test, fuzzing))]
pub(super) mod lab;
pub(super) mod listener;
#[cfg(test)]
mod tests;
