//! Chooses a device, and gives no data to one that has not passed its test.

use std::fmt;
use std::path::Path;

use doca_sys::Api;
use hazel_core::Cipher;

use crate::device::{self, Candidate, Context};
use crate::{Error, HybridCipher};

/// The DOCA libraries, which stay loaded until the process ends.
#[derive(Clone, Copy)]
pub struct Doca(&'static Api);

impl Doca {
    /// Loads them from the loader's search path, or else from where NVIDIA installs them.
    pub fn load() -> Result<Self, Error> {
        Ok(Self(Box::leak(Box::new(Api::load()?))))
    }

    /// Loads them from one directory.
    pub fn load_from(directory: &Path) -> Result<Self, Error> {
        Ok(Self(Box::leak(Box::new(Api::load_from(directory)?))))
    }

    /// The first capable device that passes the known-answer test. It must run on a worker thread.
    ///
    /// # Errors
    /// What the last capable device did wrong, or that there is none.
    pub async fn find_accelerator(self) -> Result<Accelerator, Error> {
        let (mut reasons, mut failure) = (Vec::new(), None);
        for candidate in device::candidates(self.0)? {
            let Ok(candidate) = candidate.map_err(|reason| reasons.push(reason)) else { continue };
            // A device may claim chains, and still want a sector and its tag in one piece.
            let unchained = candidate.chains.then(|| Candidate { chains: false, ..candidate.clone() });
            for accelerator in [Some(candidate), unchained].into_iter().flatten().map(Accelerator) {
                match accelerator.open().await {
                    Ok(_) => return Ok(accelerator),
                    Err(error) => {
                        tracing::debug!(%accelerator, %error, "passed over");
                        failure = Some(error);
                    }
                }
            }
        }
        Err(failure.unwrap_or_else(|| Error::NoDevice { version: device::version(self.0), reasons }))
    }
}

/// A device that has passed the known-answer test. Any thread may open it.
#[derive(Clone)]
pub struct Accelerator(Candidate);

impl Accelerator {
    /// Gives this worker thread its own handle, tasks and registrations, and runs the test on those too.
    pub async fn open(&self) -> Result<HybridCipher, Error> {
        let cipher = HybridCipher::on_device(Context::open(&self.0)?)?;
        let fault = match (cipher.check_known_answer().await, cipher.check_device_did_all()) {
            (Ok(()), Ok(())) => return Ok(cipher),
            (Err(fault), _) => fault.to_owned(),
            (_, Err(failure)) => failure.to_string(),
        };
        Err(Error::KnownAnswer { device: self.0.address.clone(), fault })
    }
}

impl fmt::Display for Accelerator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Candidate { api, address, chains, .. } = &self.0;
        let buffers = if *chains { "chained" } else { "contiguous" };
        write!(f, "DOCA {} on {address}, with {buffers} buffers", device::version(api))
    }
}
