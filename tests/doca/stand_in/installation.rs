//! Puts the stand-in where a program can load it as DOCA.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::behaviour::{BEHAVIOUR_FILE, REPORTS_FILE};
use crate::{Behaviour, Report};

/// Which calls the libraries have, and what their files are called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// 2.5: no batched submission, and the older name of one query.
    Oldest,
    /// 3.x, as `.so.3`.
    Newest,
    /// 3.x, under only the unversioned name.
    Unversioned,
}

/// A directory with the two libraries.
pub struct Installation(TempDir);

impl Installation {
    /// Installs libraries that act as `behaviour` says.
    pub fn new(release: Release, behaviour: &Behaviour) -> Self {
        let test = std::env::current_exe().expect("the test has a path");
        let built = test.parent().expect("a directory");
        // `/tmp` may forbid running code.
        let installation = Self(TempDir::with_prefix_in("doca-", built).expect("a temporary directory"));
        let mut library = fs::read(built.join("libdoca_stand_in.so")).expect("cargo has built the stand-in");
        let (suffix, absent): (_, &[&str]) = match release {
            Release::Oldest => {
                ("so.2", &["doca_task_submit_ex", "doca_ctx_flush_tasks", "_get_max_iv_len\0"])
            }
            Release::Newest => ("so.3", &["_get_max_iv_length"]),
            Release::Unversioned => ("so", &["_get_max_iv_length"]),
        };
        absent.iter().for_each(|name| hide(&mut library, name));
        let others = [
            "doca_version",
            "doca_error",
            "doca_dev",
            "doca_mmap",
            "doca_buf",
            "doca_pe",
            "doca_ctx",
            "doca_task",
        ];
        for (name, foreign) in [("common", &["doca_aes_gcm"][..]), ("aes_gcm", &others)] {
            let mut library = library.clone();
            foreign.iter().for_each(|prefix| hide(&mut library, prefix));
            fs::write(installation.path().join(format!("libdoca_{name}.{suffix}")), library).expect("room");
        }
        installation.set(behaviour);
        installation
    }

    /// The directory.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Changes how devices that are opened from now on act, and forgets the reports.
    pub fn set(&self, behaviour: &Behaviour) {
        fs::write(self.path().join(BEHAVIOUR_FILE), serde_json::to_vec(behaviour).expect("JSON"))
            .expect("room");
        fs::write(self.path().join(REPORTS_FILE), "").expect("room");
    }

    /// One for each handle on a device that has been closed, in that order.
    pub fn reports(&self) -> Vec<Report> {
        let lines = fs::read_to_string(self.path().join(REPORTS_FILE)).expect("the reports");
        lines.lines().map(|line| serde_json::from_str(line).expect("a report")).collect()
    }
}

/// Spoils each symbol name that has `part`, so that one build can stand for either library of any release.
fn hide(library: &mut [u8], part: &str) {
    // The linker puts the dynamic symbols at the start.
    let found: Vec<_> = memchr::memmem::find_iter(&library[..64 << 10], part).collect();
    assert!(!found.is_empty(), "the stand-in exports no {part}");
    found.into_iter().for_each(|at| library[at] = b'X');
}
