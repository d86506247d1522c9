//! Why a runtime could not start, in words that an operator can act on.

use std::io;

/// A runtime could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The kernel lacks io_uring, or a policy forbids it.
    #[error(
        "io_uring is blocked or missing: {0}. In a container, use a seccomp profile that allows \
         io_uring_setup, io_uring_enter and io_uring_register (Docker's default does not; \
         `--security-opt seccomp=unconfined` lifts it). On a host, set `sysctl kernel.io_uring_disabled=0` \
         and use a kernel built with CONFIG_IO_URING"
    )]
    Blocked(io::Error),
    /// The kernel's io_uring lacks features that the runtime relies on.
    #[error("this kernel's io_uring is too old: use Linux 6.1 or later")]
    KernelTooOld,
    /// The system ran out of descriptors or memory for the ring.
    #[error("cannot set up io_uring: {0}. Check the limits on open files and locked memory (`ulimit -n -l`)")]
    Setup(io::Error),
    /// The system refused another thread.
    #[error("cannot start a worker thread: {0}")]
    Thread(io::Error),
    /// [`block_on`](crate::block_on) was called from inside a runtime.
    #[error("this thread already runs a runtime")]
    Nested,
}

impl StartError {
    pub(crate) fn from_ring_setup(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => Self::Blocked(error),
            Some(libc::EINVAL) => Self::KernelTooOld,
            _ => Self::Setup(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_its_remedies() {
        let explain = |code| StartError::from_ring_setup(io::Error::from_raw_os_error(code)).to_string();
        for message in [explain(libc::EPERM), explain(libc::ENOSYS)] {
            assert!(message.contains("seccomp") && message.contains("kernel.io_uring_disabled"), "{message}");
        }
        assert!(explain(libc::EINVAL).contains("Linux 6.1"));
        assert!(explain(libc::ENOMEM).contains("ulimit"));
    }
}
