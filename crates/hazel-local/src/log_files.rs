//! The files in which uplinks save their state, one for each part of a volume whose server is away.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use hazel_control::{CatalogWatcher, Envelope, IdentityConfig};
use hazel_core::{DeviceId, Key, VolumeId};
use hazel_service::{Failure, OrLog, files};

use crate::{LogStorage, Saved};

/// Their directory.
#[derive(Clone)]
pub(crate) struct LogFiles {
    dir: PathBuf,
    key: Arc<Key>,
}

#[derive(Clone)]
pub(crate) struct LogFile {
    files: LogFiles,
    name: String,
}

impl LogFiles {
    /// Without a machine key the directory is trusted, and the envelope only shows damage.
    pub(crate) fn new(dir: &Path, machine_key: Option<&Key>) -> Self {
        Self { dir: dir.into(), key: Arc::new(machine_key.cloned().unwrap_or(Key::from_bytes(&[0; _]))) }
    }

    pub(crate) fn of(&self, volume: VolumeId, device: DeviceId) -> LogFile {
        LogFile { files: self.clone(), name: format!("{volume}.{device}") }
    }

    /// Removes the files of volumes that are no longer attached, or no longer on that disk, for ever.
    pub(crate) async fn tidy<T>(&self, watcher: &CatalogWatcher) -> T {
        let (mut views, mut history) = (watcher.subscribe(), crate::custody::History::default());
        loop {
            views.next().await;
            // An old catalog may not know an attachment, and a broker that denies this gateway shows none.
            let Some(view) = watcher.view().filter(|view| !history.may_be_old(view) && view.serial > 0)
            else {
                continue;
            };
            let (files, machine) = (self.clone(), watcher.key());
            let tidy = move || {
                for entry in fs::read_dir(&files.dir).into_iter().flatten().flatten() {
                    let name = entry.file_name().to_string_lossy().into_owned();
                    let volume = name.split('.').next().and_then(|id| view.volume(id.parse().ok()?));
                    let device = name.split('.').nth(1).and_then(|id| id.parse().ok());
                    let volume = volume.filter(|it| device.is_none_or(|device| it.placement.uses(device)));
                    let file = LogFile { files: files.clone(), name };
                    // A volume that is withheld is missing from the view, although it is attached.
                    if volume.is_none_or(|volume| volume.attachment_to(machine).is_none())
                        && view.withheld.is_empty()
                        && matches!(file.read(), Ok(Some(saved)) if !saved.went_back())
                    {
                        file.remove().or_log("remove a detached volume's unflushed writes");
                    }
                }
            };
            blocking::unblock(tidy).await;
        }
    }
}

/// Rewrites the files in a gateway's `resend_dir` for another machine key. It can be repeated.
pub fn reseal_logs(dir: &Path, from: &IdentityConfig, to: &IdentityConfig) -> Result<(), Failure> {
    let files = |identity: &IdentityConfig| {
        Ok::<_, Failure>(LogFiles::new(dir, identity.bound_machine_key()?.as_ref()))
    };
    let (from, to) = (files(from)?, files(to)?);
    for entry in fs::read_dir(dir).into_iter().flatten() {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let (old, new) =
            (LogFile { files: from.clone(), name: name.clone() }, LogFile { files: to.clone(), name });
        // One that does not open is done already, or else is reported when its volume is served.
        if let Ok(bytes) = old.envelope().open(&fs::read(old.path())?, |bytes| Some(bytes.to_vec())) {
            new.write(&bytes)?;
        }
    }
    Ok(())
}

impl LogFile {
    fn path(&self) -> PathBuf {
        self.files.dir.join(&self.name)
    }

    /// The name is part of the key, so that no file passes for another volume's.
    fn envelope(&self) -> Envelope<'_> {
        let key_for = |salt: &[u8; 32]| self.files.key.derive(&[self.name.as_bytes(), salt]);
        Envelope::derived(b"HAZELLOG", "machine key or name", key_for)
    }

    fn read(&self) -> Result<Option<Saved>, Failure> {
        match fs::read(self.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => Ok(Some(self.envelope().open(&bytes?, Saved::decode)?)),
        }
    }

    pub(crate) async fn load(&self) -> Result<Option<Saved>, Failure> {
        let file = self.clone();
        blocking::unblock(move || file.read()).await.map_err(|failure| {
            let path = self.path();
            failure.context(format!(
                "cannot read its unflushed writes from {path:?} (deleting that gives them up)"
            ))
        })
    }

    fn write(&self, bytes: &[u8]) -> Result<(), Failure> {
        files::ensure_dir(&self.files.dir, 0o700)?;
        Ok(files::put(&self.path(), &self.envelope().seal(bytes), 0o600)?)
    }

    fn remove(&self) -> io::Result<()> {
        match fs::remove_file(self.path()).and_then(|()| files::sync_parent(&self.path())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

impl LogStorage for LogFile {
    async fn save(&self, bytes: Vec<u8>) -> io::Result<()> {
        let file = self.clone();
        blocking::unblock(move || file.write(&bytes)).await.map_err(|it| io::Error::other(it.to_string()))
    }

    async fn discard(&self) -> io::Result<()> {
        let file = self.clone();
        blocking::unblock(move || file.remove()).await
    }
}
