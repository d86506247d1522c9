//! The life of an export, which its connections share.
//!
//! Fields are dropped in order, so an export outlives its `Blocks`, and is reported gone only after both.

use std::sync::Arc;

use hazel_rt::serve::{Pool, Throttle};

use crate::latch::Latch;
use crate::roster::Roster;
use crate::{Client, Export};

pub(crate) struct Offered<E> {
    export: E,
    pub(crate) removed: Latch,
    pub(crate) roster: Arc<Roster>,
    pub(crate) throttle: Arc<Throttle>,
    /// The share of the server's memory that its connections draw through.
    pub(crate) memory: Arc<Pool>,
    gone: SetOnDrop,
}

/// One connection's hold on an export.
pub(crate) struct Opened<E: Export> {
    pub(crate) blocks: E::Blocks,
    _offered: Arc<Offered<E>>,
}

struct SetOnDrop(Arc<Latch>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.set();
    }
}

impl<E: Export> Offered<E> {
    pub(crate) fn new(export: E, memory: Arc<Pool>) -> Arc<Self> {
        Arc::new(Self {
            throttle: export.throttle(),
            memory,
            roster: Arc::default(),
            export,
            removed: Latch::default(),
            gone: SetOnDrop(Arc::default()),
        })
    }

    pub(crate) fn open(self: &Arc<Self>, client: Arc<Client>) -> Opened<E> {
        Opened { blocks: self.export.open(client), _offered: self.clone() }
    }

    /// Ends its connections, and returns what is set once it has been dropped.
    pub(crate) fn withdraw(self: Arc<Self>) -> Arc<Latch> {
        self.removed.set();
        self.gone.0.clone()
    }
}
