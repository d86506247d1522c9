//! The layers that a volume is served through, as the daemon puts them together.

use std::sync::Arc;

use hazel_core::{Inspect, SealedDevice};
use hazel_doca::HybridCipher;
use hazel_service::WorkerClock;

use crate::handle::VolumeHandle;
use crate::per_thread::PerThread;
use crate::striped::Striped;
use crate::{Connected, Link, Mirrored, Problem, Sealing, Thread};

pub(crate) type Plain<D> = Sealing<Striped<Mirrored<Connected<D>, WorkerClock>>, HybridCipher, WorkerClock>;

pub(crate) type Stack<D> = Arc<PerThread<VolumeHandle<Plain<D>>>>;

/// One thread's handle on a volume's part on one disk.
pub(crate) trait Part: SealedDevice + Inspect + 'static {}

impl<D: SealedDevice + Inspect + 'static> Part for D {}

impl<D: Part> Link for Connected<D> {
    type Device = D;

    fn open(&self) -> D {
        (self.open)()
    }

    fn problem(&self) -> Option<Problem> {
        (self.problem)()
    }
}

impl Thread for WorkerClock {
    fn detach(&self, request: impl Future<Output = ()> + 'static) {
        hazel_rt::spawn(request).detach();
    }
}
