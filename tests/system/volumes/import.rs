//! `hazelctl volume import`: all or nothing, from a pipe, and only of what a host can use.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;

use hazel_tests::{Deployment, Mode, Process, Service, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{pipeline, wait_until_unused, with_nbd};
use crate::ctl::{attach, column, connect, ctl, json, ok, open, shell, typed};

fn names(deployment: &Deployment) -> serde_json::Value {
    column(&json(deployment, "volume list")["volumes"], "name")
}

/// An import that has written some of the image, and waits for the rest or for its end.
fn half_done(deployment: &Deployment, arguments: &str) -> (Process, File) {
    shell(deployment, "rm -f pipe; mkfifo pipe");
    let before = deployment.disk().allocated();
    let import = Process::spawn(&mut typed(deployment, &format!("volume import {arguments} pipe")));
    // A blocking open would wait for ever if the import had failed.
    let (path, mut first) = (deployment.root().join("pipe"), None);
    wait_for("the import to open its pipe", || {
        first = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&path).ok();
        first.is_some()
    });
    let mut pipe = File::create(&path).expect("a pipe");
    pipe.write_all(&vec![b'x'; 10 << 20]).expect("the import reads");
    wait_for("its data", || deployment.disk().allocated() > before + (4 << 20));
    (import, pipe)
}

fn fill(deployment: &Deployment, version: u32) {
    let client = open(deployment, "default");
    client.write(0..64, version.into()).and_then(|()| client.flush()).expect("a write");
    drop(client);
    wait_until_unused(deployment, "default");
}

#[test]
fn an_import_that_is_killed_changes_nothing_and_leaves_nothing() {
    for mode in Mode::ALL {
        let deployment = with_nbd();
        let _hazel = deployment.start(mode);
        fill(&deployment, 1);
        let used = deployment.disk().allocated();
        for (arguments, signal) in [("new", Signal::SIGTERM), ("default --yes", Signal::SIGKILL)] {
            let (mut import, _pipe) = half_done(&deployment, arguments);
            let part = names(&deployment)[1].as_str().unwrap().to_owned();
            ctl(&deployment, "volume export new copy").failure(2, &["no volume"]);
            ctl(&deployment, &format!("volume export {part} copy")).failure(1, &["has not finished"]);
            ctl(&deployment, &format!("attach {part}")).failure(1, &["has not finished"]);
            assert!(!shell(&deployment, "nbdinfo --list 'nbd+unix:///?socket=nbd'").contains(&part));
            import.signal(signal);
            assert!(!import.wait().status.success());
            wait_for("the part to go", || names(&deployment) == json!(["default"]));
            wait_for("its space", || deployment.disk().allocated() < used + (2 << 20));
            wait_until_unused(&deployment, "default");
        }
        open(&deployment, "default").assert_holds(0..64, 1);
    }
}

#[test]
fn an_import_gives_way_to_a_host_to_another_import_and_to_a_restart() {
    let deployment = with_nbd();
    let mut hazel = deployment.start(Mode::Daemons);
    let mut overtaken = |arguments, words, meanwhile: &mut dyn FnMut(&mut hazel_tests::Hazel)| {
        let used = deployment.disk().allocated();
        let (mut import, pipe) = half_done(&deployment, arguments);
        meanwhile(&mut hazel);
        drop(pipe);
        import.wait().failure(1, &["nothing was imported", words]);
        assert_eq!(names(&deployment), json!(["default"]));
        wait_for("its space", || deployment.disk().allocated() < used + (3 << 20));
    };
    overtaken("default", "a host has used", &mut |_| fill(&deployment, 2));
    overtaken("default --yes", "", &mut |hazel| {
        hazel.kill(Service::Local);
        hazel.start(Service::Local);
    });
    open(&deployment, "default").assert_holds(0..64, 2);
    wait_until_unused(&deployment, "default");
    shell(&deployment, "head -c 8K /dev/urandom >short");
    overtaken("default --yes", "replaced meanwhile", &mut |_| {
        drop(ok(&deployment, "volume import default short --yes"))
    });
    shell(&deployment, "qemu-img compare -f raw -F raw short 'nbd+unix:///?socket=nbd'");
}

#[test]
fn a_volume_that_is_replaced_keeps_its_nqn_settings_and_hosts() {
    for mode in Mode::ALL {
        let deployment = with_nbd();
        let hazel = deployment.start(mode);
        fill(&deployment, 1);
        ok(&deployment, "volume export default image");
        ok(&deployment, "volume create vm --size 80M --strict --protection integrity");
        ok(&deployment, "volume limit vm --iops 100000");
        let attached = json(&deployment, "attach vm --host nqn.2026-01.test:host");
        connect(&attached).unwrap().write(60..70, 2).unwrap();
        wait_until_unused(&deployment, "vm");
        let settings = || {
            let shown = json(&deployment, "volume show vm");
            ["nqn", "size", "strict", "protection", "limits", "attached_to", "disks"]
                .map(|key| shown[key].clone())
        };
        let before = settings();
        for _ in 0..2 {
            assert!(ok(&deployment, "volume import vm image --yes").contains("in no backup"));
        }
        assert_eq!((settings(), names(&deployment)), (before, json!(["default", "vm"])));
        connect(&attached).unwrap().assert_holds(0..64, 1);
        drop(hazel);
        let _hazel = deployment.start(mode);
        attach(&deployment, "vm").assert_holds(64..70, 0);
    }
}

#[test]
fn a_stream_makes_a_volume_of_its_own_length_unless_it_is_cut_short() {
    let deployment = with_nbd();
    let hazel = deployment.start(Mode::Up);
    shell(&deployment, "head -c 11M /dev/urandom >image; truncate -s 70M image; echo end >>image");
    pipeline(&deployment, "cat image | hazelctl volume import one -; hazelctl volume import two - <image")
        .success();
    pipeline(&deployment, "hazelctl volume export one - | hazelctl volume import three /dev/stdin").success();
    drop(hazel);
    let _hazel = deployment.start(Mode::Daemons);
    assert_eq!(json(&deployment, "volume show one")["size"], (70 << 20) + 4096);
    ok(&deployment, "volume resize one --size 1G");
    for name in ["one", "two", "three"] {
        shell(&deployment, &format!("qemu-img compare -f raw -F raw image 'nbd+unix:///{name}?socket=nbd'"));
    }
    fill(&deployment, 1);
    pipeline(&deployment, "truncate -s 32M gpt ext; echo ,,L | sfdisk -qX gpt gpt; mkfs.ext4 -q -b 4096 ext")
        .success();
    for (source, arguments, words) in [
        ("cat image", "default - --yes", "resize it first"),
        ("echo x", "default -", "give --yes"),
        ("true", "default - --yes", "it is empty"),
        ("head -c 1M image", "default - --yes --length 2M", "--length says"),
        ("head -c 3M image", "new - --length 2M", "--length says"),
        ("head -c 20M gpt", "new -", "cut short"),
        ("head -c 20M ext", "default - --yes", "cut short"),
    ] {
        pipeline(&deployment, &format!("{source} | hazelctl volume import {arguments}")).failure(1, &[words]);
    }
    assert_eq!(names(&deployment), json!(["default", "one", "two", "three"]));
    open(&deployment, "default").assert_holds(0..64, 1);
}

#[test]
fn an_image_that_is_not_raw_is_refused_with_a_command_that_makes_it_so() {
    let deployment = with_nbd();
    let _hazel = deployment.start(Mode::Up);
    fill(&deployment, 1);
    shell(&deployment, "head -c 1M /dev/urandom >raw");
    let formats =
        ["qcow", "qcow2", "qed", "vmdk", "vdi", "vhdx", "vpc", "vpc -o subformat=fixed", "parallels"];
    let converted = formats.map(|format| format!("qemu-img convert -O {format} raw 'an image'"));
    let packed =
        ["gzip -c", "xz -c", "bzip2 -c", "zstd -c", "tar -c"].map(|tool| format!("{tool} raw >'an image'"));
    for make in converted.iter().chain(&packed) {
        let refused =
            pipeline(&deployment, &format!("{make}; hazelctl volume import default 'an image' --yes"));
        let stderr = refused.failure(1, &["needs a raw image"]).stderr;
        let command = stderr.split('`').nth(1).unwrap().replace("import default", "import unpacked --yes");
        let result = if make.starts_with("qemu-img") {
            "image.raw"
        } else if make.starts_with("tar") {
            "raw"
        } else {
            "'nbd+unix:///unpacked?socket=nbd'"
        };
        pipeline(&deployment, &format!("{command}; qemu-img compare -f raw -F raw raw {result}")).success();
        wait_until_unused(&deployment, if command.contains("unpacked") { "unpacked" } else { "default" });
    }
    pipeline(&deployment, "gzip <raw >packed; cat packed | hazelctl volume import default - --yes")
        .failure(1, &["gzip -dc"]);
    open(&deployment, "default").assert_holds(0..64, 1);
    ok(&deployment, "volume import archive packed --as-is");
    shell(&deployment, "qemu-img compare -f raw -F raw packed 'nbd+unix:///archive?socket=nbd'");
}

#[test]
fn a_new_volume_gets_the_sectors_that_its_image_was_made_for() {
    let deployment = with_nbd();
    let _hazel = deployment.start(Mode::Up);
    let fdisk = |label, sector, start| {
        format!("printf '{label}\\nn\\n{start}\\n\\n\\nw\\n' | fdisk -b {sector} image")
    };
    let images = [
        (fdisk("g", 512, "\\n"), 512),
        (fdisk("g", 4096, "\\n"), 4096),
        (fdisk("o", 512, "p\\n\\n"), 512),
        (fdisk("o", 4096, "p\\n\\n"), 4096),
        (fdisk("o", 4096, "p\\n\\n2048") + "; mkfs.ext4 -qF -b 4096 -E offset=8388608 image 4M", 4096),
        ("mkfs.ext4 -q -b 1024 image".into(), 512),
        ("mkfs.ext4 -q -b 4096 image".into(), 4096),
        ("mkfs.vfat image".into(), 512),
        ("mkfs.vfat -S 4096 image".into(), 4096),
        ("truncate -s 300M image; mkfs.xfs -q -s size=512 image".into(), 512),
        (fdisk("g", 512, "\\n"), 512),
    ];
    for (number, (make, sector_size)) in images.iter().enumerate() {
        let script =
            format!("rm -f image; truncate -s 16M image; {make}; hazelctl volume import v{number} image");
        pipeline(&deployment, &script).success();
        assert_eq!(
            json(&deployment, &format!("volume show v{number}"))["sector_size"],
            *sector_size,
            "{make}"
        );
    }
    pipeline(&deployment, "cat image | hazelctl volume import piped -").success();
    assert_eq!(json(&deployment, "volume show piped")["sector_size"], 512);
    ctl(&deployment, "volume import default image")
        .failure(1, &["GPT is for 512-byte sectors", "--sector-size 4096"]);
    assert!(
        ok(&deployment, "volume import default image --sector-size 4096")
            .contains("warning: the image's GPT")
    );
}
