//! Why there is no accelerator to use.

use doca_sys::LoadError;

/// Why DOCA cannot do the work.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The libraries are absent or broken.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// The libraries are there, but no device can do what a sector needs.
    #[error("DOCA {version} finds no capable device{}", reasons.iter().map(|it| format!("; {it}")).collect::<String>())]
    NoDevice {
        /// DOCA's release.
        version: String,
        /// What each device lacks.
        reasons: Vec<String>,
    },
    /// DOCA refused a call.
    #[error("doca_{call} fails with {name}")]
    Call {
        /// The function, without its prefix.
        call: &'static str,
        /// DOCA's name for the status.
        name: String,
    },
    /// The device answered wrongly, or not at all.
    #[error("the device at {device} fails the known-answer test: {fault}")]
    KnownAnswer {
        /// Its PCI address.
        device: String,
        /// What it got wrong.
        fault: String,
    },
    /// The device stopped doing its work.
    #[error("{0}")]
    Fault(&'static str),
}

impl Error {
    /// Whether this machine simply has no accelerator, as opposed to one that does not work.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Load(LoadError::Absent(_)) | Self::NoDevice { .. })
    }
}
