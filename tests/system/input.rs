//! Input as people type it.

use std::fs;

use hazel_tests::{Deployment, Mode, Service, isolated, run};
use serde_json::json;

use crate::ctl::{attach, column, json, ok, typed};

#[test]
fn a_deployment_on_ipv6_with_spaces_and_windows_files_can_be_moved() {
    isolated(|| {
        let mut deployment = Deployment::planned();
        deployment.dir = deployment.root().join("my storage");
        let addresses =
            "--listen [::1]:4420 --kbs-listen localhost:7000 --remote-listen [::1]:4421 --size 8MiB";
        deployment.try_init(&addresses.split(' ').collect::<Vec<_>>()).success();
        run(typed(&deployment, "disk add --size 16m").arg(deployment.dir.join("second disk.img"))).success();
        for (name, size) in [("a", "8g"), ("b", "8GiB"), ("c", "1.5T")] {
            ok(&deployment, &format!("volume create {name} --size {size} --disks disk1"));
        }
        let hazel = deployment.start(Mode::Up);
        attach(&deployment, "c").write(0..8, 1).unwrap();
        hazel.stop();

        for (name, is_wide) in [("kbs.toml", false), ("remote.toml", true), ("local.toml", false)] {
            let path = deployment.dir.join(name);
            let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
            fs::write(
                path,
                if is_wide {
                    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
                } else {
                    text.into_bytes()
                },
            )
            .unwrap();
        }
        let moved = deployment.root().join("else where/deeper");
        fs::create_dir(moved.parent().unwrap()).and_then(|()| fs::rename(&deployment.dir, &moved)).unwrap();
        deployment.dir = moved;
        let hazel = deployment.start(Mode::Daemons);
        attach(&deployment, "c").assert_holds(0..8, 1);
        let sizes = column(&json(&deployment, "volume list")["volumes"], "size");
        assert_eq!(sizes, json!([8 << 20, 8u64 << 30, 8u64 << 30, 3u64 << 39]));
        hazel.stop();

        let path = deployment.dir.join("local.toml");
        fs::write(&path, fs::read_to_string(&path).unwrap().replacen("\r\n", "\r\n\r\nworkerz = 2\r\n", 1))
            .unwrap();
        deployment.spawn(Service::Up).wait().failure(2, &["local.toml", "line 3", "workerz"]);
    });
}
