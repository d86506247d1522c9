//! Files that stay only if the whole of a command succeeds.

use std::fs::File;
use std::path::{Path, PathBuf};

use hazel_service::{Failure, config, files};

use crate::deployment::{self, Deployment, TRUSTED};

/// What was made so far. Dropping it removes all that again.
#[derive(Default)]
pub(crate) struct NewFiles {
    /// Outermost first.
    directories: Vec<PathBuf>,
    trees: Vec<PathBuf>,
    files: Vec<PathBuf>,
    /// From where, and to where, oldest first.
    renamed: Vec<(PathBuf, PathBuf)>,
}

pub(crate) fn refuse_existing(dir: &Path) -> Result<(), Failure> {
    match Deployment::find_part(dir) {
        Some(part) => Err(Failure::new(format!(
            "{dir:?} already holds a deployment ({part:?} exists), and Hazel never overwrites one"
        ))),
        None => Ok(()),
    }
}

impl NewFiles {
    /// Makes a directory and its parents, where they are missing.
    fn directory(&mut self, dir: &Path, mode: u32) -> Result<(), Failure> {
        let missing: Vec<_> =
            dir.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists()).collect();
        for path in missing.into_iter().rev() {
            // A path such as `new/..` exists as soon as its parent does.
            if !path.exists() {
                files::ensure_dirs(path, mode)?;
                self.directories.push(path.into());
            }
        }
        Ok(())
    }

    /// Makes room for a new deployment, and returns the lock on it.
    pub(crate) fn claim(&mut self, dir: &Path) -> Result<File, Failure> {
        self.directory(dir, 0o755)?;
        let lock = deployment::lock(dir)?;
        refuse_existing(dir).map(|()| lock)
    }

    /// Makes a deployment's trusted directory. All that is put there goes with it.
    pub(crate) fn trusted(&mut self, dir: &Path) -> Result<(), Failure> {
        self.tree(dir.join(TRUSTED))
    }

    /// Makes a key directory. All that is put there goes with it.
    pub(crate) fn keys(&mut self, keys: &hazel_control::KeyDirectory) -> Result<(), Failure> {
        let made = keys
            .0
            .parent()
            .map_or(Ok(()), |place| self.directory(place, 0o700))
            .and_then(|()| self.tree(keys.0.clone()));
        made.map_err(|failure| {
            failure.context("cannot keep the keys there; name another place with --keys DIR")
        })?;
        Ok(keys.ensure()?)
    }

    /// Makes a private directory. All that is put there goes with it.
    pub(crate) fn tree(&mut self, path: PathBuf) -> Result<(), Failure> {
        files::create_dir(&path, 0o700)?;
        self.trees.push(path);
        Ok(())
    }

    pub(crate) fn config(&mut self, path: PathBuf, settings: &impl serde::Serialize) -> Result<(), Failure> {
        config::create(&path, settings)?;
        self.files.push(path);
        Ok(())
    }

    /// Durably renames a file within its directory.
    pub(crate) fn rename(&mut self, from: PathBuf, to: PathBuf) -> Result<(), Failure> {
        let failed = |error| Failure::new(error).context(format!("cannot rename {from:?}"));
        std::fs::rename(&from, &to).map_err(failed)?;
        let synced = files::sync_parent(&to).map_err(failed);
        self.renamed.push((from, to));
        synced
    }

    pub(crate) fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for NewFiles {
    /// The error that led here is the one to report, so others are ignored.
    fn drop(&mut self) {
        for (from, to) in self.renamed.iter().rev() {
            drop(std::fs::rename(to, from).and_then(|()| files::sync_parent(from)));
        }
        self.files.iter().for_each(|path| drop(std::fs::remove_file(path)));
        self.trees.iter().for_each(|path| drop(std::fs::remove_dir_all(path)));
        self.directories.iter().rev().for_each(|path| drop(std::fs::remove_dir(path)));
    }
}
