//! Keeps the patches of `scripts/safeguards` in step with the code that they take a safeguard out of.

use std::path::Path;
use std::process::Command;

#[test]
fn every_patch_still_applies() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let patches: Vec<_> =
        root.join("tests/safeguards").read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!patches.is_empty());
    for patch in patches {
        let mut command = Command::new("patch");
        command
            .args(["--dry-run", "--force", "--strip=1", "--fuzz=0", "--input"])
            .arg(&patch)
            .current_dir(&root);
        let output = command.output().expect("`patch` is installed");
        assert!(
            output.status.success(),
            "{patch:?} no longer applies: {}",
            String::from_utf8_lossy(&output.stdout)
        );
    }
}
