//! `hazelctl volume export`: into a pipe, and past damage.

use hazel_tests::{Deployment, Mode, SECTOR, Tmpfs, isolated, wait_for};

use super::{pipeline, wait_until_unused};
use crate::ctl::{ctl, json, ok, open, shell};

#[test]
fn a_dash_streams_the_image_and_leaves_the_messages_out_of_it() {
    let deployment = Deployment::init(&["--size", "16M"]);
    let _hazel = deployment.start(Mode::Up);
    let client = open(&deployment, "default");
    [3..700, 3000..3001].into_iter().for_each(|sectors| client.write(sectors, 1).unwrap());
    drop(client);
    wait_until_unused(&deployment, "default");
    ok(&deployment, "volume export default file");
    let exit =
        pipeline(&deployment, "hazelctl volume export default - | cmp - file; test ! -e ./-").success();
    assert!(exit.stderr.contains("exported volume \"default\" to standard output"), "{exit:?}");

    ok(&deployment, "detach default");
    pipeline(&deployment, "hazelctl volume export default - | head -c 1").failure(1, &["Broken pipe"]);
    pipeline(&deployment, "hazelctl volume export default - >/dev/full").failure(1, &["No space left"]);
    assert_eq!(json(&deployment, "volume show default")["state"], "detached");
    let at_a_terminal = pipeline(&deployment, "script -qec 'hazelctl volume export default -' /dev/null");
    assert!(at_a_terminal.failure(2, &[]).stdout.contains("not for a terminal"));
}

#[test]
fn damage_stops_an_export_unless_it_is_to_be_skipped_and_listed() {
    let deployment = Deployment::init(&["--size", "4M"]);
    // The first export would have the victims gathered.
    deployment.set("remote.toml", "refresh_rate", 0);
    let (_hazel, disk) = (deployment.start(Mode::Up), deployment.disk());
    let client = open(&deployment, "default");
    let write = |sectors| client.write(sectors, 1).and_then(|()| client.flush()).unwrap();
    [0..10, 12..500, 501..600].into_iter().for_each(write);
    let victims = disk.written_by(|| [10..12, 500..501].into_iter().for_each(write));
    drop(client);
    wait_until_unused(&deployment, "default");
    ok(&deployment, "volume export default whole");
    assert_eq!(victims.len(), 3);
    victims.into_iter().for_each(|(number, _)| disk.put(number, &[7; SECTOR]));

    ctl(&deployment, "volume export default stopped").failure(3, &["bytes 40960..", "--skip-damaged"]);
    pipeline(&deployment, "hazelctl volume export default - >short").failure(3, &["--skip-damaged"]);
    assert_eq!(shell(&deployment, "ls | grep -c -e stopped -e partial || true; stat -c %s short"), "0\n0\n");

    let listed = ["bytes 40960..49152 (8.00 KiB)", "bytes 2048000..2052096 (4.00 KiB)"];
    let exit = ctl(&deployment, "volume export default rest --skip-damaged").failure(3, &["12.00 KiB"]);
    assert!(listed.iter().all(|range| exit.stdout.contains(range)), "{exit:?}");
    pipeline(&deployment, "hazelctl volume export default - --skip-damaged >piped").failure(3, &listed);
    shell(&deployment, "qemu-io -f raw -c 'write -z 40960 8k' -c 'write -z 2048000 4k' whole");
    shell(&deployment, "cmp whole rest; cmp whole piped");
}

#[test]
fn an_export_that_is_killed_or_runs_out_of_room_leaves_no_file() {
    isolated(|| {
        let (deployment, small) = (Deployment::init(&["--size", "16M"]), Tmpfs::mount("2M"));
        let _hazel = deployment.start(Mode::Up);
        open(&deployment, "default").write(0..4096, 1).unwrap();
        wait_until_unused(&deployment, "default");
        let line = format!("volume export default {}/copy", small.path().display());
        ctl(&deployment, &line).failure(1, &["No space left"]);

        ok(&deployment, "volume limit default --bandwidth 1M");
        let export = hazel_tests::Process::spawn(&mut crate::ctl::typed(&deployment, &line));
        let usage = || nix::sys::statvfs::statvfs(small.path()).unwrap();
        wait_for("a part of the image", || usage().blocks_free() < usage().blocks());
        drop(export);
        assert_eq!(small.path().read_dir().unwrap().count(), 0);
    });
}
