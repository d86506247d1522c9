//! What a client is told about a damaged or a full disk.

use hazel_tests::{Hazel, Mode, Service, Tmpfs, isolated, wait_for};

use super::{MIB, data_extents, qemu_io, tool, uri, with_nbd};

#[track_caller]
fn assert_fails(uri: &str, command: &str, cause: &str) {
    let exit = qemu_io(uri, &[command]).failure(1, &[]);
    assert!(exit.stdout.contains(cause), "{exit:?}");
}

#[test]
fn a_damaged_sector_is_an_io_error_until_all_of_it_is_rewritten() {
    let deployment = with_nbd(&["--size", "4M"]);
    let (hazel, disk) = (deployment.start(Mode::Up), deployment.disk());
    let uri = uri(&hazel);
    qemu_io(&uri, &["write -P 7 0 2M"]).success();
    let before = disk.blocks();
    qemu_io(&uri, &["write -P 7 1M 4k"]).success();
    let is_ciphertext = |block: &[u8]| block.iter().filter(|&&byte| byte == 0).count() < 64;
    let mut changed = disk.blocks().into_iter().filter(|(number, block)| before.get(number) != Some(block));
    let (place, _) = changed.find(|(_, block)| is_ciphertext(block)).unwrap();
    disk.put(place, &before[&place]);

    for command in ["read 1048577 1", "read 0 2M", "write 1M 512"] {
        assert_fails(&uri, command, "Input/output error");
    }
    hazel.gateway().wait_log(&["sector 256 is refused"]);
    qemu_io(&uri, &["read -P 7 0 1M", "read -P 7 1028k 1020k"]).success();
    assert_eq!(data_extents(&uri), [(0, 2 * MIB)]);
    tool("nbdcopy", &[&uri, "null:"]).failure(1, &["Input/output error"]);
    qemu_io(&uri, &["write -P 7 1M 4k", "read -P 7 0 2M"]).success();
}

#[test]
fn sectors_whose_metadata_is_lost_are_never_called_holes() {
    let deployment = with_nbd(&["--size", "4M"]);
    let (hazel, disk) = (deployment.start(Mode::Up), deployment.disk());
    qemu_io(&uri(&hazel), &["write -P 7 0 4k"]).success();
    hazel.stop();
    // Which block describes the sector is the store's business, so each one takes its turn to be zeroed.
    let (intact, mut losses) = (disk.blocks(), 0);
    for (&place, block) in &intact {
        disk.put(place, &[0; 4096]);
        let mut hazel = Hazel::stopped(&deployment);
        let up = hazel.adopt(Service::Up, deployment.spawn(Service::Up));
        wait_for("a start or a refusal", || up.is_ready() || !up.is_running());
        if up.is_ready() {
            let extents = data_extents(&uri(&hazel));
            assert_eq!(extents.first().map(|extent| extent.0), Some(0));
            losses += usize::from(extents[0].1 > 4096);
            hazel.stop();
        }
        if !disk.blocks().contains_key(&place) {
            disk.put(place, block);
        }
    }
    assert!(losses > 0);
}

#[test]
fn a_full_disk_is_reported_as_such() {
    isolated(|| {
        let tmpfs = Tmpfs::mount("32M");
        let deployment = with_nbd(&["--size", "64M", "--disk", tmpfs.path().join("disk").to_str().unwrap()]);
        let hazel = deployment.start(Mode::Up);
        let uri = uri(&hazel);
        qemu_io(&uri, &["write -P 7 0 1M"]).success();
        assert_fails(&uri, "write 32M 32M", "No space left on device");
        qemu_io(&uri, &["read -P 7 0 1M"]).success();
    });
}
