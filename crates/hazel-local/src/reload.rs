//! The settings that a running gateway takes from its file again.

use std::sync::Arc;

use hazel_service::Failure;

use crate::stack::Part;
use crate::volumes::Volumes;
use crate::{Config, export};

impl<D: Part> Volumes<D> {
    /// Takes the rules for hosts and the certificates for NBD, and returns the settings in force. When it returns, no NVMe
    /// host is served that they do not allow.
    pub(crate) fn reload(&self, wanted: &Config) -> Result<Config, Failure> {
        let mut config = Config::clone(&self.config());
        config.allowed_hosts.clone_from(&wanted.allowed_hosts);
        (config.open_on_loopback, config.allow_plaintext) = (wanted.open_on_loopback, wanted.allow_plaintext);
        if let Some((_, dir)) = config.nbd_tls.as_ref().zip(wanted.nbd_tls.as_ref()) {
            self.nbd.reload_certificates(dir)?;
            config.nbd_tls = Some(dir.clone());
        }
        let entries = self.entries.lock();
        *self.config.lock() = Arc::new(config.clone());
        let is_suspended = self.in_force.lock().is_suspended;
        for entry in entries.values().filter(|entry| !entry.stop.is_requested()) {
            let access = export::access(&config, &entry.volume.borrow(), entry.is_at_home, is_suspended);
            entry.subsystem.lock().as_ref().inspect(|subsystem| subsystem.set_access(access));
        }
        config.plaintext_problem().inspect(|problem| tracing::warn!("{problem}"));
        Ok(config)
    }
}
