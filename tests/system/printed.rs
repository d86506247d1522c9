//! The commands that are printed for hosts, on each kind of address.

use std::process::Command;

use hazel_tests::{Deployment, Mode, isolated, run};

use crate::ctl::{AS_TENANT, connect, json, ok, shell};

#[test]
fn they_name_an_address_that_their_reader_can_dial_and_ride_out_a_restart() {
    isolated(|| {
        let deployment = Deployment::planned();
        shell(&deployment, "ip address add 192.0.2.1/32 dev lo; ip address add fe80::1/64 dev lo nodad");
        let listeners = ["0.0.0.0:1", "[::]:2", "[fe80::1%lo]:3", "[::ffff:127.0.0.1]:4", "localhost:5"];
        let mut options =
            vec!["--size", "4M", "--allow-any-host", "--control", "0.0.0.0:6", "--nbd", "0.0.0.0:7"];
        options.extend(listeners.into_iter().flat_map(|address| ["--listen", address]));
        deployment.try_init(&options).success();
        let hazel = deployment.start(Mode::Up);
        let hosts = |text: &str| -> Vec<String> {
            let commands = text.lines().filter_map(|line| line.strip_prefix("nvme connect -t tcp -a "));
            let whole = commands
                .inspect(|it| assert!(it.contains(" --ctrl-loss-tmo=-1 --reconnect-delay=2 "), "{it}"));
            whole.map(|rest| rest.split(' ').next().unwrap().replace('\'', "")).take(4).collect()
        };
        for text in [hazel.gateway().stdout(), ok(&deployment, "attach default")] {
            assert_eq!(hosts(&text), ["127.0.0.1", "::1", "fe80::1%lo", "127.0.0.1"]);
        }
        let afar = format!("{AS_TENANT} --gateway 192.0.2.1:6 attach default");
        let text = ok(&deployment, &afar);
        assert_eq!(hosts(&text)[..2], ["192.0.2.1"; 2]);
        connect(&json(&deployment, &afar)).unwrap().write(0..1, 1).unwrap();
        assert!(text.contains("nbdinfo 'nbd://192.0.2.1:7/default'"), "{text}");
        run(Command::new("nbdinfo").arg("nbd://192.0.2.1:7/default")).success();
    });
}
