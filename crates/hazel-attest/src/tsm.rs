//! Reports from a confidential guest's firmware, through the kernel's configfs-tsm.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use crate::{AttestError, Binding, MAX_EVIDENCE_LEN};

pub(crate) const REPORTS: &str = "/sys/kernel/config/tsm/report";

/// The entry that root makes for programs which may not make their own. See `deploy/libexec/devices`.
const SHARED: &str = "hazel";

/// One request for a report. The kernel fills the directory when it is made.
pub(crate) struct Entry {
    path: PathBuf,
    /// The lock on the shared entry, if this is that.
    turn: Option<File>,
}

impl Entry {
    /// Waits for its turn with the shared entry, if that is there for this user, and else makes a new one.
    pub(crate) fn create(reports: &Path) -> Result<Self, AttestError> {
        let path = reports.join(SHARED);
        if let Ok(turn) = File::open(&path) {
            turn.lock().map_err(AttestError::at(&path))?;
            return Ok(Self { path, turn: Some(turn) });
        }
        match tempfile::Builder::new().prefix("hazel-").tempdir_in(reports) {
            // `TempDir` would try to unlink the attributes, which configfs forbids.
            Ok(dir) => Ok(Self { path: dir.keep(), turn: None }),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Err(AttestError::Unusable(format!(
                    "only root may ask {} for reports; `/usr/libexec/hazel/devices reports` lets the user hazel do so",
                    reports.display()
                )))
            }
            Err(error) => Err(AttestError::at(reports)(error)),
        }
    }

    /// Asks `provider` for a report that holds `binding`, and reads the named `blobs` of it.
    pub(crate) fn report<const N: usize>(
        &self,
        provider: &str,
        binding: &Binding,
        blobs: [&str; N],
    ) -> Result<[Vec<u8>; N], AttestError> {
        let found = self.text("provider")?;
        if found != provider {
            return Err(AttestError::Unusable(format!(
                "this guest's reports come from {found:?}, but its kind of attestation needs {provider:?}"
            )));
        }
        let mut expected = self.generation()?;
        // Under an SVSM the guest may not ask for the default level, 0.
        if self.path.join("privlevel_floor").exists() {
            self.write("privlevel", self.text("privlevel_floor")?.as_bytes())?;
            expected += 1;
        }
        self.write("inblob", binding)?;
        expected += 1;
        let mut contents = [const { Vec::new() }; N];
        for (content, blob) in contents.iter_mut().zip(blobs) {
            *content = read_limited(&self.path.join(blob))?;
        }
        let generation = self.generation()?;
        if generation != expected {
            return Err(AttestError::Unusable(format!(
                "the request for a report is at generation {generation}, not {expected}: \
                 the kernel refused it, or another process changed it"
            )));
        }
        Ok(contents)
    }

    fn generation(&self) -> Result<u64, AttestError> {
        let text = self.text("generation")?;
        let generation = text.parse::<u32>().map(u64::from);
        generation.map_err(|_| AttestError::Unusable(format!("{text:?} is not the generation of a report")))
    }

    fn text(&self, attribute: &str) -> Result<String, AttestError> {
        Ok(String::from_utf8_lossy(&read_limited(&self.path.join(attribute))?).trim().to_owned())
    }

    fn write(&self, attribute: &str, value: &[u8]) -> Result<(), AttestError> {
        let path = self.path.join(attribute);
        let written = OpenOptions::new().write(true).open(&path).and_then(|mut file| file.write_all(value));
        written.map_err(AttestError::at(&path))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // An entry that stays costs a little memory, which is no reason to withhold a report.
        if self.turn.is_none() {
            let _ = fs::remove_dir(&self.path);
        }
    }
}

/// Reads a file that is to go into evidence.
pub(crate) fn read_limited(path: &Path) -> Result<Vec<u8>, AttestError> {
    let read = || {
        let mut content = Vec::new();
        File::open(path)?.take(MAX_EVIDENCE_LEN as u64 + 1).read_to_end(&mut content)?;
        if content.len() > MAX_EVIDENCE_LEN { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(content) }
    };
    read().map_err(AttestError::at(path))
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::thread;

    use super::*;

    /// Plays the kernel's part: `outblob` is a pipe, which echoes `inblob` once the generation has moved.
    fn ask(provider: &str, floor: Option<&str>, writes: u32) -> Result<[Vec<u8>; 1], AttestError> {
        let reports = tempfile::tempdir().unwrap();
        let entry = Entry::create(reports.path()).unwrap();
        let path = |name| entry.path.join(name);
        let files = [("provider", provider), ("generation", "0\n"), ("inblob", ""), ("privlevel", "")];
        for (name, content) in files.into_iter().chain(floor.map(|floor| ("privlevel_floor", floor))) {
            fs::write(path(name), content).unwrap();
        }
        assert!(Command::new("mkfifo").arg(path("outblob")).status().unwrap().success());
        thread::scope(|scope| {
            if provider == "sev_guest\n" {
                scope.spawn(|| {
                    let mut outblob = OpenOptions::new().write(true).open(path("outblob")).unwrap();
                    fs::write(path("generation"), format!("{writes}\n")).unwrap();
                    for input in ["privlevel", "inblob"] {
                        outblob.write_all(&fs::read(path(input)).unwrap()).unwrap();
                    }
                });
            }
            entry.report("sev_guest", &[7; 64], ["outblob"])
        })
    }

    #[test]
    fn asks_for_the_binding_at_the_guests_own_level() {
        assert_eq!(ask("sev_guest\n", None, 1).unwrap(), [vec![7; 64]]);
        assert_eq!(ask("sev_guest\n", Some("2\n"), 2).unwrap(), [[&b"2"[..], &[7; 64]].concat()]);
    }

    #[test]
    fn refuses_another_provider_and_a_disturbed_request() {
        assert!(ask("tdx_guest\n", None, 1).unwrap_err().to_string().contains("tdx_guest"));
        assert!(ask("sev_guest\n", None, 2).unwrap_err().to_string().contains("generation 2, not 1"));
    }

    #[test]
    fn takes_turns_with_the_entry_that_root_has_made_and_leaves_it() {
        let reports = tempfile::tempdir().unwrap();
        let shared = reports.path().join(SHARED);
        fs::create_dir(&shared).unwrap();
        let entry = Entry::create(reports.path()).unwrap();
        assert_eq!(entry.path, shared);
        assert!(File::open(&shared).unwrap().try_lock().is_err());
        drop(entry);
        File::open(&shared).unwrap().lock().unwrap();
    }

    #[test]
    fn removes_its_entry_after_a_failure() {
        let reports = tempfile::tempdir().unwrap();
        let entry = Entry::create(reports.path()).unwrap();
        assert!(entry.report("sev_guest", &[7; 64], ["outblob"]).is_err());
        assert_eq!(fs::read_dir(&reports).unwrap().count(), 1);
        drop(entry);
        assert_eq!(fs::read_dir(&reports).unwrap().count(), 0);
    }
}
