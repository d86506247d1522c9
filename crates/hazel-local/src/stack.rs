//! The layers that a volume is served through, as the daemon puts them together.

use std::sync::Arc;

use hazel_doca::HybridCipher;
use hazel_service::WorkerClock;

use crate::Sealing;
use crate::handle::VolumeHandle;
use crate::per_thread::PerThread;
use crate::striped::Striped;

pub(crate) type Plain<D> = Sealing<Striped<D>, HybridCipher, WorkerClock>;

pub(crate) type Stack<D> = Arc<PerThread<VolumeHandle<Plain<D>>>>;
