//! The operations on one machine's part of a deployment: its directory, keys and disks. `hazelctl` is built on this and
//! on `hazel-client`, which needs none of those.
//!
//! A [`Target`] says which deployment is meant and in whose name, and gives a [`Session`], which is a client. The types
//! that describe an operation are also its command's options.

pub mod backup;
mod bundle;
mod credential;
mod demo;
pub mod deployment;
pub mod disk;
pub mod doctor;
mod hardware;
mod init;
pub mod keys;
mod machine;
mod new_files;
mod options;
pub mod parse;
pub mod salvage;
mod schedules;
pub mod selftest;
mod session;
mod shell;
mod status;
mod up;

pub use bundle::Bundle;
pub use credential::{Recipient, renew};
pub use demo::demo;
pub use init::init;
pub use keys::relocate::MoveKeys;
pub use machine::{Enrolment, update_machine};
pub use options::Options;
pub use session::{ANYONE, Messages, Session, Target, key_here};
pub use shell::shell_word;
pub use up::Up;
