//! Reads a service's settings again on SIGHUP.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use serde::Serialize;
use tokio::sync::watch;

use crate::Failure;

static HANGUPS: LazyLock<watch::Sender<u64>> = LazyLock::new(watch::Sender::default);

pub(crate) fn note_hangup() {
    HANGUPS.send_modify(|count| *count += 1);
}

/// The keys whose values differ.
fn differences(one: &impl Serialize, other: &impl Serialize) -> Result<Vec<String>, Failure> {
    let (one, other) = (toml::Table::try_from(one)?, toml::Table::try_from(other)?);
    let keys: BTreeSet<_> = one.keys().chain(other.keys()).collect();
    Ok(keys.into_iter().filter(|key| one.get(*key) != other.get(*key)).cloned().collect())
}

/// On each SIGHUP, for ever, has `apply` take what it can of the settings that `load` reads. One that came while the
/// service was starting counts too.
///
/// `apply` returns the settings that are in force then, so that the log can name those that need a restart. If it
/// fails, it has changed nothing.
pub async fn reload_on_hangup<C: Serialize, T>(
    service: &str,
    load: impl Fn() -> Result<C, Failure>,
    apply: impl AsyncFn(&C) -> Result<C, Failure>,
) -> T {
    let (mut hangups, mut handled) = (HANGUPS.subscribe(), 0);
    loop {
        while *hangups.borrow_and_update() == handled {
            crate::changed(&mut hangups).await;
        }
        handled = *hangups.borrow_and_update();
        let reloaded = async {
            let wanted = load()?;
            differences(&wanted, &apply(&wanted).await?)
        };
        match reloaded.await {
            Ok(keys) if keys.is_empty() => tracing::info!("the {service} has reloaded its settings"),
            Ok(keys) => tracing::warn!(
                "the {service} has reloaded its settings, but needs a restart for: {}",
                keys.join(", ")
            ),
            Err(failure) => {
                tracing::error!("the {service} keeps its settings, since it cannot reload them: {failure}")
            }
        }
    }
}
