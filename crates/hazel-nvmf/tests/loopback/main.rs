//! The host against the target, over loopback sockets.

mod authentication;
mod blocks;
mod lifecycle;
mod limits;
mod raw;
mod small_blocks;
mod support;
