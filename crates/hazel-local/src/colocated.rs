//! Holds the policies against the services in the gateway's own process, which no handshake does.

use hazel_catalog::Volume;
use hazel_control::{CatalogWatcher, Peer};
use hazel_service::Causes;

/// Those services, as one volume's tenant and the deployment judge them.
pub(crate) struct ColocatedServices<'a> {
    pub(crate) peers: &'a [Peer],
    pub(crate) watcher: &'a CatalogWatcher,
    pub(crate) volume: &'a Volume,
}

impl ColocatedServices<'_> {
    fn refusal(&self) -> Option<String> {
        let view = self.watcher.view()?;
        let tenant = view.tenant_of(self.volume)?;
        self.peers.iter().find_map(|peer| {
            let cause = view.admit_for(tenant, peer).err()?;
            Some(format!("refusing {peer}: {}", Causes(&cause)))
        })
    }

    /// Waits until all are accepted. Meanwhile it tells `waiting` why.
    pub(crate) async fn accepted(&self, waiting: impl Fn(String)) {
        let (mut views, mut last_cause) = (self.watcher.subscribe(), None);
        while let Some(cause) = self.refusal() {
            if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
                tracing::error!(volume = ?self.volume.name, ?cause, "a volume is not served");
                self.watcher.broker().report_refusal(&cause);
                waiting(cause);
            }
            drop(views.changed().await);
        }
    }

    /// Waits until one is refused.
    pub(crate) async fn refused(&self) {
        let mut views = self.watcher.subscribe();
        while self.refusal().is_none() {
            drop(views.changed().await);
        }
    }
}
