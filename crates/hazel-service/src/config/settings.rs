//! Traces a fault to the key and the line of the setting that causes it.

use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{ConfigError, Fault, decode, line_of, read, resolve};
use crate::Failure;

/// The one text that means something when it is empty: the whole of a cluster.
const MAY_BE_EMPTY: &str = "etcd.prefix";

/// A setting that is well-formed, and turns out to name nothing. [`trace`] adds its file and line.
#[derive(Debug, thiserror::Error)]
#[error("`{key}` {problem}")]
pub struct BadSetting {
    /// With its sections, as in `etcd.endpoints`.
    pub key: &'static str,
    /// The rest of a sentence that starts with the key.
    pub problem: String,
}

/// A key with its value, or with one entry of its list.
struct Setting {
    key: String,
    line: usize,
    text: Option<String>,
}

fn settings_in(text: &str) -> Vec<Setting> {
    let (table, mut found) = (DeTable::parse_recoverable(text).0, Vec::new());
    let mut pending: Vec<(String, &Spanned<DeValue<'_>>)> =
        table.get_ref().iter().map(|(key, value)| (key.get_ref().to_string(), value)).collect();
    while let Some((key, value)) = pending.pop() {
        match value.get_ref() {
            DeValue::Table(table) => pending
                .extend(table.iter().map(|(inner, value)| (format!("{key}.{}", inner.get_ref()), value))),
            DeValue::Array(entries) => pending.extend(entries.iter().map(|entry| (key.clone(), entry))),
            _ => {}
        }
        found.push(Setting {
            key,
            line: line_of(text, value.span().start),
            text: value.get_ref().as_str().map(String::from),
        });
    }
    found.sort_by_key(|setting| setting.line);
    found
}

/// An empty path would stand for the file's own directory.
pub(super) fn refuse_empty(text: &str) -> Result<(), Fault> {
    match settings_in(text).into_iter().find(|it| it.text.as_deref() == Some("") && it.key != MAY_BE_EMPTY) {
        Some(Setting { key, line, .. }) => {
            Err(Fault::Invalid { line: Some(line), message: format!("`{key}` is empty") })
        }
        None => Ok(()),
    }
}

impl BadSetting {
    /// With its line in this file, if it is there.
    pub fn in_file(&self, file: &Path) -> ConfigError {
        let line = settings_of(file).into_iter().find(|it| it.key == self.key).map(|it| it.line);
        ConfigError { path: file.into(), fault: Fault::Invalid { line, message: self.to_string() } }
    }
}

fn settings_of(file: &Path) -> Vec<Setting> {
    read(file).and_then(decode).map(|text| settings_in(&text)).unwrap_or_default()
}

/// Says where in these files a failure comes from, if it is a [`BadSetting`], or is about a path that one of them
/// gives and that does not exist. The first file that has the setting counts.
pub fn trace(failure: Failure, files: &[PathBuf]) -> Failure {
    let message = failure.to_string();
    for file in files {
        for Setting { key, line, text } in settings_of(file) {
            if let Some(bad) = failure.cause::<BadSetting>().filter(|bad| bad.key == key) {
                return bad.in_file(file).into();
            }
            // Errors quote their paths, so a word that is no path matches none.
            let is_blamed = |path: PathBuf| {
                let quoted = format!("{path:?}");
                let is_named = message.contains(&quoted)
                    || message.contains(&format!("{}/", &quoted[..quoted.len() - 1]));
                is_named && path.try_exists().is_ok_and(|exists| !exists)
            };
            if text.map(|text| resolve(file, Path::new(&text))).is_some_and(is_blamed) {
                return failure.context(format!("config file {file:?}: line {line}: `{key}`"));
            }
        }
    }
    failure
}
