//! What both ends of NVMe/TCP have in common.

pub(crate) mod channel;
pub(crate) mod decode;
pub(crate) mod encode;
#[cfg(any(test, fuzzing))]
pub(crate) mod lab;
pub(crate) mod pdu;
#[cfg(test)]
pub(crate) mod tests;
