//! A subsystem, as its owner sees it.

use std::sync::Arc;

use hazel_rt::serve::Throttle;
use uuid::Uuid;

use super::block::{BlockAdapter, BlockService, Presentation};
use super::controller::Controller;
use super::handler::Service;
use super::health::Health;
use super::pacing::Pacing;
use super::registry::Registry;
use super::sectors::Sectors;
use super::served::Served;
use super::{Access, BLOCK_SIZE, Listing, TargetError};
use crate::Nqn;
use crate::spec::wire_len;

/// A namespace of 4096-byte blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    /// Its UUID, and also its NGUID and the source of the serial number. Hosts hide a namespace whose UUID they
    /// have seen elsewhere, and drop one whose UUID changes.
    pub uuid: Uuid,
    /// Its size.
    pub blocks: u64,
    /// Bytes of metadata after each block, at most 128. Linux can only use a namespace that has none.
    pub metadata_size: u16,
}

/// A subsystem of a target. It stays there until it is [removed](Self::remove), even if this is dropped.
pub struct Subsystem {
    registry: Arc<Registry>,
    nqn: Nqn,
}

impl Subsystem {
    pub(super) fn add(registry: Arc<Registry>, nqn: Nqn, access: Access) -> Result<Self, TargetError> {
        registry.add_subsystem(&nqn, access)?;
        Ok(Self { registry, nqn })
    }

    /// Its name.
    pub fn nqn(&self) -> &Nqn {
        &self.nqn
    }

    /// Makes the subsystem ready, with `service` seeing whole commands.
    pub fn serve(&self, namespace: Namespace, service: impl Service) -> Result<(), TargetError> {
        self.present(namespace, Presentation::default(), Default::default(), service)
    }

    fn present(
        &self,
        namespace: Namespace,
        presentation: Presentation,
        (throttle, listing): (Arc<Throttle>, Arc<Listing>),
        service: impl Service,
    ) -> Result<(), TargetError> {
        let Namespace { uuid, blocks, metadata_size } = namespace;
        if uuid.is_nil() || blocks == 0 {
            return Err(TargetError::InvalidNamespace("it needs a UUID and at least one block"));
        }
        if metadata_size > 128 || !metadata_size.is_multiple_of(4) {
            return Err(TargetError::InvalidNamespace("metadata must be a multiple of 4 bytes, up to 128"));
        }
        let served = Served {
            uuid,
            metadata_size,
            presentation,
            blocks: blocks.into(),
            path_changes: 0.into(),
            listing,
            health: Health::default(),
            pacing: Pacing::new(throttle),
            memory: self.registry.pool.share(),
        };
        self.registry.serve(&self.nqn, Arc::new(served), Arc::new(service))
    }

    /// Makes the subsystem ready, with `service` seeing checked ranges of blocks.
    pub fn serve_blocks(&self, namespace: Namespace, service: impl BlockService) -> Result<(), TargetError> {
        self.serve_blocks_as(namespace, Presentation::default(), service)
    }

    /// The same, with a choice of how hosts see the namespace.
    pub fn serve_blocks_as(
        &self,
        namespace: Namespace,
        presentation: Presentation,
        service: impl BlockService,
    ) -> Result<(), TargetError> {
        if namespace.metadata_size != 0 {
            return Err(TargetError::InvalidNamespace("the block level has no metadata"));
        }
        let shared = (service.throttle(), service.listing());
        if presentation.small_blocks {
            let transfer_blocks = wire_len(self.registry.limits.transfer_bytes / BLOCK_SIZE);
            let sectors = Sectors { blocks: service, transfer_blocks };
            return self.present(
                namespace,
                presentation,
                shared,
                BlockAdapter(Arc::new(sectors), presentation),
            );
        }
        self.present(namespace, presentation, shared, BlockAdapter(Arc::new(service), presentation))
    }

    /// Changes who is served, and ends each controller that could not connect now as it did then.
    pub fn set_access(&self, access: Access) {
        self.registry.set_access(&self.nqn, access);
    }

    /// Says that other targets serve the namespace too, and which of them this is, counting from 0. New controllers
    /// then get IDs that the first 16 targets never share, and end as soon as their host may have given them up.
    pub fn share(&self, position: usize) {
        self.registry.share(&self.nqn, position);
    }

    /// Tells hosts whether to prefer this target's path to the namespace. They use one that is not optimized only while
    /// they have no other.
    pub fn set_optimized(&self, is_optimized: bool) {
        self.registry.set_optimized(&self.nqn, is_optimized);
    }

    /// Ends each of its controllers, so that their hosts turn to another path.
    pub fn end_controllers(&self) {
        self.registry.end_controllers(&self.nqn);
    }

    /// The host of each controller that has not ended.
    pub fn hosts(&self) -> Vec<Nqn> {
        self.registry.hosts(&self.nqn)
    }

    /// Resolves once each controller that [`set_access`](Self::set_access) has shut out has finished its last command.
    pub fn drained(&self) -> impl Future<Output = ()> + Send + use<> {
        all_gone(self.registry.shut_out_controllers(&self.nqn))
    }

    /// Makes the namespace `blocks` long, unless it is longer already, and tells its hosts.
    pub fn grow(&self, blocks: u64) -> Result<(), TargetError> {
        self.registry.grow(&self.nqn, blocks)
    }

    /// Removes the subsystem and ends its controllers at once. The future, which need not be awaited, resolves
    /// when their last command has finished.
    pub fn remove(self) -> impl Future<Output = ()> + Send + 'static {
        all_gone(self.registry.remove_subsystem(&self.nqn))
    }
}

async fn all_gone(controllers: Vec<Arc<Controller>>) {
    for controller in controllers {
        controller.until(Controller::is_gone).await;
    }
}
