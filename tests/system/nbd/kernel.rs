//! Linux's own client, which takes only simple replies.

use std::process::Command;

use hazel_tests::{Deployment, Mode, Port, isolated, repository};

use super::{MIB, data_extents, uri};

/// 512-byte sectors under 1 KiB blocks make for unaligned requests.
const GUEST: &str = r#"
set -euxo pipefail
modprobe -a nbd ext4 crc32c_generic
attach() { nbd-client -N default -b 512 -C 2 -t 300 10.0.2.2 "$port" /dev/nbd0; }
attach
mkfs.ext4 -q -b 1024 /dev/nbd0
mount /dev/nbd0 /mnt
head -c 3000001 /dev/urandom >/tmp/noise
cp /tmp/noise /mnt/kept
head -c 20M /dev/zero >/mnt/trimmed
sync; rm /mnt/trimmed; sync
fstrim /mnt
umount /mnt
nbd-client -d /dev/nbd0
attach
e2fsck -fn /dev/nbd0
mount /dev/nbd0 /mnt
cmp /tmp/noise /mnt/kept
"#;

#[test]
fn ext4_works_on_the_kernel_client() {
    isolated(|| {
        let port = Port::free();
        let deployment = Deployment::init(&["--size", "64M", "--nbd", &port.to_string()]);
        let hazel = deployment.start(Mode::Up);
        let commands = format!("port={}\n{GUEST}", port.address().port());
        let mut guest = Command::new(repository().join("scripts/guest"));
        let output = guest.args(["--net", "--timeout", "900", "--", &commands]).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{text}");
        let used: u64 = data_extents(&uri(&hazel)).iter().map(|(_, len)| len).sum();
        assert!((3_000_001..20 * MIB).contains(&used), "{used} bytes are in use");
        hazel.stop();
    });
}
