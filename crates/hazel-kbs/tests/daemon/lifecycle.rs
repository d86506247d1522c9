//! Its answers, its exit statuses, and what it survives.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, thread};

use futures_lite::future::block_on;
use hazel_control::{Broker, BrokerError, Role};
use hazel_core::{KeyDomain, VolumeId};
use hazel_kbs::{Provisioned, Running};
use hazel_service::Shutdown;
use hazel_tests::wait_for;
use nix::sys::signal::Signal;

use crate::deployment::Deployment;
use crate::process::Process;

#[test]
fn it_serves_what_was_provisioned_to_remote_and_in_process_callers() {
    let deployment = Deployment::new();
    let check = |broker: Broker| {
        let volumes = block_on(broker.view()).unwrap().volumes;
        let listed: Vec<_> = volumes
            .iter()
            .map(|it| (it.id, it.name.as_str(), Vec::from_iter(it.placement.devices()), it.size))
            .collect();
        assert_eq!(listed, [(deployment.volume, "data", vec![deployment.device], 8 << 30)]);
        assert!(matches!(block_on(broker.volume_keys(VolumeId::random())), Err(BrokerError::Refused(_))));
        assert!(matches!(block_on(broker.lease(KeyDomain::random())), Err(BrokerError::Refused(_))));
        let mut lease = block_on(broker.lease(KeyDomain::of(deployment.device))).unwrap();
        assert_eq!(lease.counters.len(), 1 << 28);
        let used = lease.counters.take(5).unwrap();
        block_on(broker.return_lease(lease)).unwrap();
        assert_eq!(
            block_on(broker.lease(KeyDomain::of(deployment.device))).unwrap().counters.start(),
            used.end()
        );
        block_on(broker.volume_keys(deployment.volume)).unwrap()
    };
    let (process, broker) = deployment.start();
    let keys = check(broker);
    drop(process);
    let settings = deployment.settings();
    assert!(Provisioned::create(&settings, deployment.authority.clone(), Vec::new()).is_err());
    let running = block_on(Running::start(&settings, deployment.identity(Role::Kbs), &Shutdown::new()));
    let gateway = deployment.identity(Role::Local).as_peer().unwrap();
    assert_eq!(check(Broker::in_process(running.unwrap().unwrap().kbs(), gateway).unwrap()), keys);
}

#[test]
fn a_signal_ends_it_with_status_0_while_clients_are_connected() {
    let deployment = Deployment::new();
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let mut process = Process(deployment.command().stderr(Stdio::piped()).spawn().unwrap());
        let address = process.ready();
        let _silent = TcpStream::connect(address.to_string()).unwrap();
        let broker = deployment.client(&address);
        block_on(broker.view()).unwrap();
        assert_eq!(process.stop(signal), Some(0));
        let log = std::io::read_to_string(process.0.stderr.take().unwrap()).unwrap();
        assert!(!log.contains("too long"), "{log}");
    }
}

#[test]
fn a_signal_while_it_waits_for_the_store_also_gives_status_0() {
    let deployment = Deployment::new();
    let _first = deployment.start();
    let mut second = Process(deployment.command().spawn().unwrap());
    second.wait_for_signal_thread();
    assert_eq!(second.stop(Signal::SIGTERM), Some(0));
}

#[test]
fn closed_output_pipes_do_not_stop_it() {
    let deployment = Deployment::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = deployment.command();
    command.env("HAZEL_LOG", "debug").stdout(writer.try_clone().unwrap()).stderr(writer);
    let mut process = Process(command.spawn().unwrap());
    wait_for("its lease store", || deployment.path("kbs/leases").exists());
    assert_eq!(process.stop(Signal::SIGTERM), Some(0));
}

#[test]
fn it_forbids_core_dumps_and_ignores_the_file_size_signal() {
    let deployment = Deployment::new();
    let (process, _) = deployment.start();
    let limits = process.proc_file("limits");
    let core = limits.lines().find_map(|line| line.strip_prefix("Max core file size")).unwrap();
    assert!(core.split_whitespace().eq(["0", "0", "bytes"]), "{core}");
    let status = process.proc_file("status");
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
    assert_ne!(u64::from_str_radix(ignored, 16).unwrap() & 1 << (Signal::SIGXFSZ as i32 - 1), 0);
}

#[test]
fn bad_arguments_and_settings_are_usage_errors() {
    let bare = Command::new(env!("CARGO_BIN_EXE_hazel-kbs")).output().unwrap();
    assert_eq!(bare.status.code(), Some(2));
    for (from, to, message) in [
        ("listen", "lisen", "line 2: unknown field `lisen`"),
        ("version = 1", "version = 2", "version 2, which is newer"),
        ("store =", "lease_size = 0\nstore =", "line 3: a lease has 1 to 268435456 counters"),
        ("127.0.0.1", "rdma://127.0.0.1", "speak only TCP"),
    ] {
        let deployment = Deployment::new();
        deployment.edit("kbs.toml", from, to);
        deployment.assert_fails(2, message);
    }
}

#[test]
fn a_damaged_or_missing_store_is_refused_and_never_made_anew() {
    let deployment = Deployment::new();
    let (store, catalog) = (deployment.path("kbs"), deployment.path("kbs/catalog"));
    File::options().write(true).open(&catalog).unwrap().set_len(100).unwrap();
    deployment.assert_fails(1, "it is damaged");
    assert_eq!(fs::metadata(&catalog).unwrap().len(), 100);
    fs::remove_file(&catalog).unwrap();
    deployment.assert_fails(1, "is missing or empty");
    fs::remove_dir_all(&store).unwrap();
    deployment.assert_fails(1, "is missing or empty");
    assert!(!store.exists());
}

#[test]
fn the_store_opens_only_with_its_key_from_a_file_or_a_credential() {
    let deployment = Deployment::new();
    let keys_from = |broker: &Broker| block_on(broker.volume_keys(deployment.volume)).unwrap();
    let keys = keys_from(&deployment.start().1);
    let (file, catalog) = (deployment.path("store.key"), fs::read(deployment.path("kbs/catalog")).unwrap());
    assert!(!catalog.windows(6).any(|bytes| bytes == b"tenant"));

    let store_key = fs::read_to_string(&file).unwrap();
    for (wrong, message) in [("0".repeat(64), "another store key"), ("0".repeat(62), "64 hexadecimal digits")]
    {
        fs::write(&file, wrong).unwrap();
        deployment.assert_fails(1, message);
    }
    fs::remove_file(&file).unwrap();
    deployment.assert_fails(1, "store.key\" is missing");
    assert!(!file.exists());

    deployment.edit("kbs.toml", "file = \"store.key\"", "credential = \"hazel\"");
    deployment.assert_fails(1, "CREDENTIALS_DIRECTORY is not set");
    let credentials = tempfile::tempdir().unwrap();
    fs::write(credentials.path().join("hazel"), store_key.to_uppercase().replace('\n', "\r\n")).unwrap();
    let mut process =
        Process(deployment.command().env("CREDENTIALS_DIRECTORY", credentials.path()).spawn().unwrap());
    assert_eq!(keys_from(&deployment.client(&process.ready())), keys);
    assert_eq!(fs::read(deployment.path("kbs/catalog")).unwrap(), catalog);
}

#[test]
fn a_taken_port_is_named_and_nothing_changes() {
    let deployment = Deployment::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    deployment.edit("kbs.toml", "127.0.0.1:0", &address);
    deployment.assert_fails(1, &format!("{address}: the port is in use by another process"));
    assert!(!deployment.path("kbs/leases").exists());
}

#[test]
fn a_second_broker_on_the_store_is_refused_and_disturbs_nothing() {
    let deployment = Deployment::new();
    let (_first, broker) = deployment.start();
    deployment.assert_fails(1, "kbs\" is in use by another process");
    block_on(broker.lease(KeyDomain::of(deployment.device))).unwrap();
}

#[test]
fn kills_and_old_or_torn_lease_files_change_no_key_and_repeat_no_counter() {
    let deployment = Deployment::new();
    let (database, backup) = (deployment.path("kbs/leases/db"), deployment.path("backup"));
    let (mut keys, mut seen) = (None, BTreeSet::new());
    for round in 0..8 {
        let (process, broker) = deployment.start();
        let served = block_on(broker.volume_keys(deployment.volume)).unwrap();
        assert_eq!(keys.get_or_insert(served.clone()), &served);
        let mut process = Some(process);
        thread::scope(|scope| {
            let mut count = 0;
            while let Ok(lease) = block_on(broker.lease(KeyDomain::of(deployment.device))) {
                assert!(seen.insert((lease.key_id, lease.counters.start())));
                count += 1;
                if let Some(process) = process.take_if(|_| count > round) {
                    scope.spawn(|| drop(process));
                }
            }
            assert!(count > round);
        });
        match round % 3 {
            0 => fs::copy(&database, &backup).map(drop).unwrap(),
            1 => fs::copy(&backup, &database).map(drop).unwrap(),
            _ => fs::write(&database, [0xa5; 3000]).unwrap(),
        }
    }
}

/// Runs itself again in a mount namespace of its own, where it can have a small tmpfs.
#[test]
fn a_full_file_system_stops_only_leases_and_only_while_it_is_full() {
    const NAME: &str = "lifecycle::a_full_file_system_stops_only_leases_and_only_while_it_is_full";
    if let Some(mount) = env::var_os("HAZEL_TEST_SMALL_TMPFS") {
        return fill_and_free(Path::new(&mount));
    }
    let mount = tempfile::tempdir().unwrap();
    let output = Command::new("unshare")
        .args([
            "-rm",
            "sh",
            "-c",
            r#"mount -t tmpfs -o size=2m tmpfs "$HAZEL_TEST_SMALL_TMPFS" && exec "$@""#,
            "sh",
        ])
        .arg(env::current_exe().unwrap())
        .args(["--exact", NAME])
        .env("HAZEL_TEST_SMALL_TMPFS", mount.path())
        .output()
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
}

fn fill_and_free(mount: &Path) {
    let deployment = Deployment::inside(mount, None);
    let Deployment { volume: id, device, .. } = deployment;
    let filler = mount.join("filler");
    let fill =
        || assert_eq!(fs::write(&filler, vec![1; 4 << 20]).unwrap_err().kind(), ErrorKind::StorageFull);
    let catalog = fs::read(deployment.path("kbs/catalog")).unwrap();

    fill();
    let (process, broker) = deployment.start();
    let keys = block_on(broker.volume_keys(id)).unwrap();
    assert_eq!(block_on(broker.view()).unwrap().volumes.len(), 1);
    assert!(matches!(block_on(broker.lease(KeyDomain::of(device))), Err(BrokerError::NotRecorded(_))));

    let mut seen = BTreeSet::new();
    let mut lease = || {
        block_on(broker.lease(KeyDomain::of(device)))
            .inspect(|lease| assert!(seen.insert((lease.key_id, lease.counters.start()))))
    };
    for _ in 0..3 {
        fs::remove_file(&filler).unwrap();
        lease().unwrap();
        fill();
        let error = (0..10_000).find_map(|_| lease().err()).unwrap();
        assert!(matches!(&error, BrokerError::NotRecorded(cause) if cause.contains("No space")), "{error}");
        assert_eq!(block_on(broker.volume_keys(id)).unwrap(), keys);
    }

    drop(process);
    let (mut process, broker) = deployment.start();
    assert_eq!(block_on(broker.volume_keys(id)).unwrap(), keys);
    assert_eq!(process.stop(Signal::SIGTERM), Some(0));
    assert_eq!(fs::read(deployment.path("kbs/catalog")).unwrap(), catalog);
}
