//! Namespaces in which a test may mount file systems and listen on any address, without being root.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use tempfile::TempDir;

use crate::binaries::NESTED;
use crate::{binaries, run, temp_dir};

/// Runs the calling test again in new user, mount and network namespaces, and there calls `test`.
///
/// Call it as the whole of a `#[test]` function. The only network interface is loopback.
pub fn isolated(test: impl FnOnce()) {
    if env::var_os(NESTED).is_some() {
        run(Command::new("ip").args(["link", "set", "lo", "up"])).success();
        return test();
    }
    binaries();
    let mut unshare = Command::new("unshare");
    unshare
        .args(["--map-root-user", "--mount", "--net"])
        .arg(env::current_exe().expect("the test has a path"));
    unshare.args(["--exact", "--nocapture", thread::current().name().expect("a test's thread has its name")]);
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").expect("PATH is set"));
    let output = unshare.env(NESTED, "1").env("PATH", path).output().expect("unshare is installed");
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    print!("{stdout}{stderr}");
    assert!(output.status.success() && stdout.contains(" 1 passed;"), "it failed in its namespaces");
}

/// A file system in memory, for an [`isolated`] test.
pub struct Tmpfs(TempDir);

impl Tmpfs {
    /// Mounts one of a `size` such as `64M`.
    pub fn mount(size: &str) -> Self {
        assert!(env::var_os(NESTED).is_some(), "only an isolated test may mount");
        let dir = temp_dir();
        run(Command::new("mount")
            .args(["-t", "tmpfs", "-o", &format!("size={size}"), "tmpfs"])
            .arg(dir.path()))
        .success();
        Self(dir)
    }

    /// Where it is mounted.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Takes all free space with a new file, whose path it returns.
    pub fn fill(&self, name: &str) -> PathBuf {
        let path = self.path().join(name);
        let mut file = fs::File::create_new(&path).expect("a new file");
        let error =
            std::io::copy(&mut std::io::repeat(1), &mut file).expect_err("the file system has an end");
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
        path
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.path()).status();
    }
}
