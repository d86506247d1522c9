//! TLS on the tenant's link, with Hazel's own host. A guest does the same with Linux's.

use std::process::Command;

use hazel_nvmf::host::{Controller, Options};
use hazel_nvmf::{Credentials, Secret, Status, TlsKey};
use hazel_tests::{Client, Deployment, Mode, Model, isolated, refusal, run};

use crate::ctl::{connect, ctl, host_options, json, ok};

const ADDRESS: &str = "192.0.2.1:4420";
const FRIEND: &str = "nqn.2026-01.test:friend";

fn on_the_network() -> Deployment {
    run(Command::new("ip").args(["address", "replace", "192.0.2.1/32", "dev", "lo"])).success();
    Deployment::init(&["--size", "16M", "--listen", ADDRESS])
}

#[test]
fn off_loopback_only_a_hosts_own_key_for_the_volume_lets_it_in() {
    isolated(|| {
        for mode in Mode::ALL {
            let deployment = on_the_network();
            let hazel = deployment.start(mode);
            let attach = |line: &str| host_options(&json(&deployment, &format!("attach {line}")));
            let (address, friend) = attach(&format!("default --host {FRIEND}"));
            let (client, model) = (Client::connect(address, friend.clone()).unwrap(), Model::new(1, 4096));
            model.exercise(&client, 300);

            let discovery = Options { host_nqn: friend.host_nqn.clone(), ..Options::discovery() };
            let discover = async { Controller::connect(address, discovery).await?.discover().await };
            assert!(hazel_rt::block_on(discover).unwrap().unwrap()[0].needs_tls);

            let with = |tls| Client::connect(address, Options { tls, ..friend.clone() });
            // Linux then keeps trying, so a host from before an upgrade waits for its operator.
            let plain = refusal(with(None));
            assert!(plain.code() == Status::HOST_NOT_ALLOWED.code() && plain.is_retryable());
            let guess = Credentials::new(Secret::random(), Secret::random()).unwrap();
            with(Some(TlsKey::of(&guess).psk(&friend.host_nqn, &friend.subsystem))).unwrap_err();
            ok(&deployment, "volume create second --size 4M");
            for other in ["default --host nqn.2026-01.test:other".into(), format!("second --host {FRIEND}")] {
                assert_eq!(refusal(with(attach(&other).1.tls)), Status::HOST_NOT_ALLOWED, "{other}");
            }
            hazel.gateway().wait_log(&["without TLS"]);
            model.check(&client);

            ok(&deployment, &format!("host allow {FRIEND} --volume default --new-secrets"));
            client.read(0..1).unwrap_err();
            with(friend.tls.clone()).unwrap_err();
            assert!(!hazel.stop().contains("NVMeTLSkey"));
        }
    });
}

#[test]
fn a_key_is_printed_only_on_request() {
    isolated(|| {
        let deployment = on_the_network();
        let _hazel = deployment.start(Mode::Up);
        for line in [format!("attach default --host {FRIEND}"), format!("host allow {FRIEND}")] {
            let printed = ok(&deployment, &line);
            assert!(printed.contains("--keyfile") && printed.contains(" --tls"), "{printed}");
            assert!(!printed.contains("NVMeTLSkey") && !printed.contains("DHHC"), "{printed}");
            assert!(
                ok(&deployment, &format!("{line} --print-secrets")).contains("--tls-key NVMeTLSkey-1:01:")
            );
        }
    });
}

#[test]
fn settings_that_only_plaintext_can_serve_name_the_option() {
    isolated(|| {
        let (old, new) = (on_the_network(), Deployment::planned());
        new.unchanged_by(|| new.try_init(&["--listen", ADDRESS, "--allow-host", FRIEND]))
            .failure(2, &["--allow-plaintext"]);

        old.set("local.toml", "allowed_hosts", vec![FRIEND]);
        let hazel = old.start(Mode::Up);
        assert!(hazel.gateway().stdout().contains("allow_plaintext = true"));
        assert!(ctl(&old, "doctor").stdout.contains("allow_plaintext = true"));
        hazel.stop();

        old.set("local.toml", "allow_plaintext", true);
        let _hazel = old.start(Mode::Up);
        let attached = json(&old, "attach default --host nqn.2026-01.test:other");
        let (address, options) = host_options(&attached);
        connect(&attached).unwrap().write(0..1, 1).unwrap();
        let key =
            TlsKey::of(options.credentials.as_ref().unwrap()).psk(&options.host_nqn, &options.subsystem);
        Client::connect(address, Options { tls: Some(key), credentials: None, ..options })
            .unwrap()
            .assert_holds(0..1, 1);
    });
}
