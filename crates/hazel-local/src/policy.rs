//! Holds the deployment's policy and a tenant's against the services that a volume depends on.

use std::sync::Arc;

use hazel_catalog::{Name, View};
use hazel_control::{CatalogWatcher, Peer};
use hazel_service::Causes;

/// Judges the server of a session, or the services in the gateway's own process, which no handshake does.
pub(crate) struct PolicyCheck {
    pub(crate) watcher: Arc<CatalogWatcher>,
    pub(crate) tenant: Name,
    pub(crate) peers: Vec<Peer>,
}

impl PolicyCheck {
    /// Why one of them is refused, if so. A tenant that has left the view has no say: its session stays for its last flush.
    pub(crate) fn refusal(&self, view: &View) -> Option<String> {
        let tenant = view.tenants.iter().find(|tenant| tenant.name == self.tenant)?;
        self.peers.iter().find_map(|peer| {
            let cause = view.admit_for(tenant, peer).err()?;
            Some(format!("refusing {peer}: {}", Causes(&cause)))
        })
    }

    /// Waits until all are accepted. Meanwhile it tells `waiting` why.
    pub(crate) async fn accepted(&self, volume: &Name, waiting: impl Fn(String)) {
        let (mut views, mut last_cause) = (self.watcher.subscribe(), None);
        while let Some(cause) = views.current().and_then(|view| self.refusal(&view)) {
            if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
                tracing::error!(?volume, ?cause, "a volume is not served");
                self.watcher.broker().report_refusal(&cause);
                waiting(cause);
            }
            views.next().await;
        }
    }

    /// Waits until one is refused.
    pub(crate) async fn refused(&self) {
        if self.peers.is_empty() {
            return std::future::pending().await;
        }
        self.watcher.subscribe().until(|view| self.refusal(view).is_some()).await;
    }
}
