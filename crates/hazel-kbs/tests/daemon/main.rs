//! The real `hazel-kbs` binary, reached over TLS on loopback.
#![allow(clippy::unwrap_used)]

mod callers;
mod deployment;
mod etcd;
mod lifecycle;
mod measurements;
mod nonces;
mod process;
mod served;
mod sessions;
mod shared_store;
mod swtpm;
mod tenants;
mod tunnel;
mod writers;
