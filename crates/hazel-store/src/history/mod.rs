//! Snapshots and clones.
//!
//! A snapshot is a row of the table that keeps the tree which a checkpoint wrote for its volume, and becomes that
//! volume's *parent*. A clone starts with its parent's tree. A block can be shared only at the same place in the trees of
//! relatives, so nothing counts references: a block is free once neither the parent nor the child has it.

pub(crate) mod compare;
pub(crate) mod mend;
pub(crate) mod pages;
pub(crate) mod purge;
pub(crate) mod sharing;
pub(crate) mod sizes;
pub(crate) mod take;
