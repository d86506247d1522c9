//! Builds the programs under test, and finds room for their files.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

/// Set for a test that runs itself again, whose parent has built the binaries.
pub(crate) const NESTED: &str = "HAZEL_TEST_NESTED";

/// The root of the repository.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is inside the workspace")
}

fn target_dir() -> PathBuf {
    let test = env::current_exe().expect("the test has a path");
    test.ancestors().nth(3).expect("the test is in TARGET/PROFILE/deps").into()
}

/// The directory of the programs: the one in `HAZEL_TEST_BINARIES`, or else a release build that the first call makes.
pub fn binaries() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(given) = env::var_os("HAZEL_TEST_BINARIES") {
            return given.into();
        }
        if env::var_os(NESTED).is_none() {
            build();
        }
        target_dir().join("release")
    });
    &BUILT
}

fn build() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "--workspace", "--target-dir"]).arg(target_dir());
    cargo.args(["hazelctl", "hazel-kbs", "hazel-remote", "hazel-local"].map(|name| format!("--bin={name}")));
    let features = [cfg!(feature = "rdma").then_some("rdma"), cfg!(feature = "s3").then_some("s3")];
    cargo.args(features.into_iter().flatten().map(|feature| format!("--features={feature}")));
    // Cargo describes this package to its tests. Build scripts that watch those variables would run again.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            cargo.env_remove(name);
        }
    }
    let output = cargo.current_dir(repository()).output().expect("cargo runs");
    assert!(output.status.success(), "the build failed:\n{}", String::from_utf8_lossy(&output.stderr));
}

/// A command for one of Hazel's programs, such as `hazelctl`, that the caller's settings do not reach.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(binaries().join(program));
    for name in ["LOG", "DIR", "CREDENTIAL", "BROKER", "GATEWAY", "POLICY"] {
        command.env_remove(format!("HAZEL_{name}"));
    }
    // Keys must not pile up in the home of whoever runs the tests.
    command.env("XDG_STATE_HOME", target_dir().join("tmp/state"));
    command
}

/// Installs those of these Debian packages that are missing.
pub fn install(packages: &[&str]) {
    crate::run(Command::new(repository().join("scripts/install-tools")).args(packages)).success();
}

/// A new directory on the file system that holds the build, since `/tmp` may be in memory.
pub fn temp_dir() -> TempDir {
    let base = target_dir().join("tmp");
    std::fs::create_dir_all(&base).expect("the target directory is writable");
    TempDir::with_prefix_in("hazel-", base).expect("a temporary directory")
}
