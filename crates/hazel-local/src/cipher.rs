//! Which engine seals and opens sectors: the setting, and what it comes to on this machine.

use std::cell::OnceCell;
use std::sync::Arc;

use futures_util::future::join_all;
use hazel_core::SoftwareCipher;
use hazel_doca::{Doca, HybridCipher};
use hazel_rt::WorkerHandle;
use hazel_service::Failure;
use serde::{Deserialize, Serialize};

use crate::per_thread::PerThread;

/// The `cipher` setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) enum CipherChoice {
    /// DOCA if a device passes its test, and else the CPU.
    #[default]
    Auto,
    Doca,
    Software(SoftwareCipher),
}

impl From<CipherChoice> for String {
    fn from(choice: CipherChoice) -> Self {
        match choice {
            CipherChoice::Auto => "auto".into(),
            CipherChoice::Doca => "doca".into(),
            CipherChoice::Software(cipher) => cipher.to_string(),
        }
    }
}

impl TryFrom<String> for CipherChoice {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let all = || {
            [Self::Auto, Self::Doca]
                .into_iter()
                .chain(SoftwareCipher::ALL.iter().copied().map(Self::Software))
        };
        all().find(|&choice| String::from(choice) == name).ok_or_else(|| {
            let known: Vec<_> = all().map(String::from).collect();
            format!("there is no cipher {name:?}; choose one of {}", known.join(", "))
        })
    }
}

/// Each worker's cipher, which all its volumes share.
#[derive(Clone)]
pub(crate) enum Ciphers {
    Cpu(SoftwareCipher),
    Doca(Arc<PerThread<OnceCell<HybridCipher>>>),
}

impl Ciphers {
    /// Settles the choice, and logs it.
    pub(crate) async fn start(choice: CipherChoice, workers: &[WorkerHandle]) -> Result<Self, Failure> {
        if let CipherChoice::Software(cipher) = choice {
            tracing::info!(%cipher, "sealing on the CPU");
            return Ok(Self::Cpu(cipher));
        }
        let cipher = SoftwareCipher::default();
        match Self::start_doca(workers).await? {
            Ok(ciphers) => return Ok(ciphers),
            Err(cause) if choice == CipherChoice::Doca => {
                let advice = "cannot serve with cipher = \"doca\" (\"auto\" would use the CPU instead)";
                return Err(Failure::new(cause).context(advice));
            }
            Err(cause @ hazel_doca::Error::NoDevice { .. }) => {
                tracing::info!(%cipher, "sealing on the CPU, since {cause}")
            }
            // Most machines have no DOCA, and their users need not hear of it.
            Err(cause) if cause.is_absence() => tracing::debug!(%cipher, "sealing on the CPU, since {cause}"),
            Err(cause) => tracing::warn!(%cipher, "sealing on the CPU, since {cause}"),
        }
        Ok(Self::Cpu(cipher))
    }

    async fn start_doca(workers: &[WorkerHandle]) -> Result<Result<Self, hazel_doca::Error>, Failure> {
        let accelerator = match workers[0].spawn(async || Doca::load()?.find_accelerator().await).await? {
            Ok(accelerator) => accelerator,
            Err(cause) => return Ok(Err(cause)),
        };
        let ciphers = Arc::new(PerThread::new(OnceCell::new));
        let opening = workers.iter().map(|worker| {
            let (accelerator, ciphers) = (accelerator.clone(), ciphers.clone());
            worker.spawn(async move || accelerator.open().await.map(|cipher| drop(ciphers.get().set(cipher))))
        });
        for opened in join_all(opening).await {
            if let Err(cause) = opened? {
                return Ok(Err(cause));
            }
        }
        tracing::info!(cipher = %"doca", "sealing with {accelerator}");
        Ok(Ok(Self::Doca(ciphers)))
    }

    /// This worker's.
    pub(crate) fn get(&self) -> HybridCipher {
        match self {
            Self::Cpu(cipher) => HybridCipher::on_cpu(*cipher),
            Self::Doca(ciphers) => ciphers.get().get().expect("every worker opened the device").clone(),
        }
    }
}
