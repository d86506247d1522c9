//! Data goes in and comes out right, through libnbd, QEMU and fio.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;

use hazel_tests::{Mode, Process, Service, run, wait_for};

use super::{MIB, data_extents, qemu_io, tool, uri, with_nbd};

#[test]
fn nbdinfo_sees_the_volume_and_every_feature() {
    let deployment = with_nbd(&["--size", "64M"]);
    let hazel = deployment.start(Mode::Up);
    let uri = uri(&hazel);
    let server = uri.strip_suffix("default").unwrap();
    let facts = [
        "newstyle-fixed",
        "export=\"default\"",
        "export-size: 67108864",
        "base:allocation",
        "can_flush: true",
        "can_fua: true",
        "can_multi_conn: true",
        "can_trim: true",
        "can_zero: true",
        "block_size_minimum: 1\n",
        "block_size_preferred: 4096",
        "block_size_maximum: 33554432",
    ];
    for arguments in [&[&uri[..]][..], &[server], &["--list", server]] {
        let report = tool("nbdinfo", arguments).success().stdout;
        assert_eq!(facts.iter().find(|&fact| !report.contains(fact)), None, "{report}");
    }
    tool("nbdinfo", &[&format!("{server}other")]).failure(1, &["other"]);
}

#[test]
fn images_survive_nbdcopy_and_qemu_img_in_both_modes() {
    let deployment = with_nbd(&["--size", "48M"]);
    let [image, copy] = ["image", "copy"].map(|name| deployment.root().join(name).display().to_string());
    let make_image = |seed| {
        let (file, mut rng) = (File::create(&image).unwrap(), fastrand::Rng::with_seed(seed));
        file.set_len(48 * MIB).unwrap();
        let mut noise = vec![0; 3 << 20];
        rng.fill(&mut noise);
        (0..12).for_each(|_| {
            file.write_all_at(&noise[rng.usize(..noise.len())..], rng.u64(..45 * MIB)).unwrap()
        });
    };
    let compare = |uri: &str| tool("qemu-img", &["compare", "-f", "raw", "-F", "raw", &image, uri]).success();

    make_image(1);
    let hazel = deployment.start(Mode::Up);
    tool("nbdcopy", &["--connections=4", "--threads=4", "--request-size=33554432", &image, &uri(&hazel)])
        .success();
    hazel.stop();

    let mut hazel = deployment.start(Mode::Daemons);
    compare(&uri(&hazel));
    make_image(2);
    tool("qemu-img", &["convert", "-n", "-W", "-f", "raw", "-O", "raw", &image, &uri(&hazel)]).success();
    hazel.kill(Service::Local);
    hazel.stop();

    let hazel = deployment.start(Mode::Up);
    compare(&uri(&hazel));
    tool("nbdcopy", &["--no-extents", "--request-size=33554432", &uri(&hazel), &copy]).success();
    assert!(fs::read(&copy).unwrap() == fs::read(&image).unwrap());
}

#[test]
fn the_map_of_a_huge_volume_shows_exactly_what_is_written() {
    for mode in Mode::ALL {
        let deployment = with_nbd(&["--size", "1T"]);
        let hazel = deployment.start(mode);
        let uri = uri(&hazel);
        assert_eq!(data_extents(&uri), []);
        let changes = [
            "write -P 1 0 3M",
            "discard 1M 4k",
            "write -zu 2097151 8194",
            "write -z 1G 8k",
            "write -fP 2 1023G 1",
        ];
        qemu_io(&uri, &changes).success();
        let written = [
            (0, MIB),
            (MIB + 4096, MIB - 4096),
            (2 * MIB + 8192, MIB - 8192),
            (1 << 30, 8192),
            (1023 << 30, 4096),
        ];
        assert_eq!(data_extents(&uri), written);
        qemu_io(&uri, &["read -P 1 2097150 1", "read -P 0 2097151 8194", "read -P 1 2105345 1"]).success();
        hazel.stop();
        assert_eq!(data_extents(&super::uri(&deployment.start(mode))), written);
    }
}

/// Four connections write interleaved runs of 1000 bytes, so each sector is shared by all of them.
#[test]
fn fio_verifies_unaligned_writes_that_share_sectors() {
    let common = "--ioengine=nbd --iodepth=16 --verify=crc32c --verify_fatal=1 --verify_state_save=0";
    let shared = "--name=shared --numjobs=4 --rw=write:3000 --bs=1000 --offset_increment=1000 --size=2000000 --io_size=500000";
    let mixed = "--name=mixed --rw=randwrite --bsrange=512-300k --bs_unaligned=1 --offset=4194305 --size=16M";
    for mode in Mode::ALL {
        let deployment = with_nbd(&["--size", "32M"]);
        deployment.set("local.toml", "workers", 2);
        let hazel = deployment.start(mode);
        for phase in ["--do_verify=0", "--verify_only=1"] {
            let arguments = format!("{common} --uri={} {phase} {shared} {mixed}", uri(&hazel));
            let report = run(Command::new("fio").args(arguments.split(' '))).success().stdout;
            assert_eq!(report.contains("READ:"), phase.contains("only"), "{report}");
        }
    }
}

/// The byte that NBD writes is the one that every NVMe write puts there too.
#[test]
fn a_partial_write_never_undoes_a_write_over_nvme() {
    let deployment = with_nbd(&["--size", "8K"]);
    deployment.set("local.toml", "workers", 2);
    let hazel = deployment.start(Mode::Up);
    let (client, byte) = (hazel.connect(), hazel_tests::MARKER[0]);
    let bench = format!("bench -f raw -w -c 1000000000 -d 2 -s 1 -S 4096 --pattern={byte} {}", uri(&hazel));
    let mut patcher = Process::spawn(Command::new("qemu-img").args(bench.split(' ')));
    wait_for("the first partial write", || {
        client.run(async |host| host.queue().read(0, 1).await.unwrap()[0]) == byte
    });
    for stamp in 1..200 {
        client.write(0..2, stamp).unwrap();
        client.assert_holds(0..2, stamp);
    }
    assert!(patcher.is_running());
    hazel.stop();
}
