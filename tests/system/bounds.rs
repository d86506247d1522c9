//! Time, memory and disk space follow the budgets, and not the size of a volume or what peers send.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hazel_tests::{Client, Deployment, Hazel, Mix, Mode, Model, Process, Service, Tmpfs, isolated, wait_for};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

const MIB: u64 = 1 << 20;

fn peak_memory(hazel: &Hazel) -> u64 {
    hazel.processes().map(Process::peak_memory).sum()
}

/// Returns the time from `up` to the first write.
fn serve_8_tib() -> Duration {
    let (deployment, last) = (Deployment::planned(), (8 << 40) / 4096 - 1);
    let (mut up, mut hazel) = (deployment.making("up", &["--size", "8T"]), Hazel::stopped(&deployment));
    let start = Instant::now();
    hazel.adopt(Service::Up, Process::spawn(&mut up)).wait_ready();
    let client = hazel.connect();
    client.write(last..last + 1, 1).expect("a write");
    let elapsed = start.elapsed();

    let scattered = (0..200).map(|index| index * (last / 200)).map(|sector| sector..sector + 1);
    scattered.clone().for_each(|sector| client.write(sector, 2).expect("a write"));
    assert!(peak_memory(&hazel) < 256 * MIB, "it took {} bytes", peak_memory(&hazel));
    hazel.kill(Service::Up);
    hazel.start(Service::Up);
    let client = hazel.connect();
    scattered.for_each(|sector| client.assert_holds(sector, 2));
    assert_eq!(client.read(last - 1..last + 1).expect("a read"), [0, 1]);
    client.trim(last + 1 - (1 << 31)..last + 1).expect("a trim of the whole volume");
    client.assert_holds(last..last + 1, 0);

    let (memory, disk) = (peak_memory(&hazel), deployment.disk().allocated());
    println!("first write after {elapsed:?}, {} MiB of memory, {} MiB of disk", memory / MIB, disk / MIB);
    assert!(memory < 256 * MIB && disk < 1024 * MIB);
    elapsed
}

#[test]
fn an_8_tib_volume_starts_at_once_and_stays_small() {
    // A busy machine can only make it slower, so one quick start proves the point.
    assert!((0..3).any(|_| serve_8_tib() < Duration::from_secs(5)));
}

fn write_in_parallel(client: &Client, sectors: u64) {
    let outcomes = client.run(async move |connection| {
        let lane = sectors / 16;
        join_all((0..16).map(|index| connection.write(index * lane..(index + 1) * lane, 1, false))).await
    });
    outcomes.into_iter().for_each(|outcome| outcome.expect("a write"));
}

/// The bytes that a start reads after a crash that follows each number of writes, on a half-full volume.
fn recovery_reads(size_mib: u64, writes: [u64; 2]) -> [u64; 2] {
    let tmpfs = Tmpfs::mount("1G");
    let disk = tmpfs.path().join("disk");
    let deployment =
        Deployment::init(&["--size", &format!("{size_mib}M"), "--disk", disk.to_str().expect("text")]);
    let mut hazel = deployment.start(Mode::Up);
    write_in_parallel(&hazel.connect(), size_mib * 128);
    hazel.terminate(Service::Up);
    hazel.start(Service::Up);
    writes.map(|writes| {
        let client = hazel.connect();
        (0..writes).for_each(|sector| client.write(sector..sector + 1, 2).expect("a write"));
        client.flush().expect("a flush");
        hazel.kill(Service::Up);
        let start = Instant::now();
        hazel.start(Service::Up);
        let (elapsed, bytes) = (start.elapsed(), hazel.gateway().bytes_read());
        println!("{size_mib} MiB, {writes} writes in the journal: {bytes} bytes read, ready in {elapsed:?}");
        hazel.connect().assert_holds(0..writes, 2);
        bytes
    })
}

#[test]
fn recovery_follows_the_journal_and_not_the_volume() {
    isolated(|| {
        let [small, large] = [96, 960].map(|size| recovery_reads(size, [100, 6000]));
        for (small, large) in small.into_iter().zip(large) {
            assert!(large < small + small / 4, "ten times the volume took {large} bytes, against {small}");
        }
        assert!(large[1] > large[0] + 5900 * 50, "the count does not see the journal being read");
    });
}

/// One of several ways to break NVMe/TCP, most of which invite the target to hold a buffer and wait.
fn malformed(rng: &mut fastrand::Rng) -> Vec<u8> {
    let header = |kind, header_len, data_offset, total_len: u32| {
        [[kind, 0, header_len, data_offset], total_len.to_le_bytes()].concat()
    };
    let handshake = [header(0, 128, 0, 128), vec![0; 120]].concat();
    let mut noise = vec![0; rng.usize(1..16 << 10)];
    rng.fill(&mut noise);
    match rng.u8(..8) {
        0 => noise,
        1 => handshake[..rng.usize(..128)].into(),
        2 => [handshake, noise].concat(),
        3 => [handshake, header(4, 72, 72, u32::MAX), noise].concat(),
        4 => [handshake, header(6, 24, 24, 1 << 30), noise].concat(),
        5 => [handshake, header(4, 72, 72, 72 + 8192), vec![0; 8000]].concat(),
        6 => [handshake, header(4, 72, 72, 72 + (128 << 10)), noise].concat(),
        // The start of a TLS record that never ends.
        _ => [vec![0x16, 3, 1, 0x3f, 0xff, 1, 0, 0xff, 0xff], noise].concat(),
    }
}

fn flood(address: SocketAddr, rng: &mut fastrand::Rng) -> Vec<TcpStream> {
    let connect = |_| {
        let mut stream = TcpStream::connect(address).expect("the port is open");
        stream.set_nonblocking(true).expect("a socket");
        // The service may hang up at any point.
        let _ = stream.write(&malformed(rng));
        stream
    };
    (0..1000).map(connect).collect()
}

#[test]
fn malformed_traffic_from_1000_connections_stays_under_512_mib() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let (deployment, model) = (Deployment::init(&[]), Model::new(1, 4096));
    let mut rng = fastrand::Rng::with_seed(1);
    let all_ports = [&deployment.listen, &deployment.remote, &deployment.kbs];
    for (mode, ports) in [(Mode::Up, &all_ports[..1]), (Mode::Daemons, &all_ports[..])] {
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        let load = model.load(&client, Mix::Everything);
        let _held: Vec<_> = ports.iter().map(|port| flood(port.address(), &mut rng)).collect();
        load.advance(500);
        load.finish_without_errors();
        model.check(&hazel.connect());
        println!("{mode:?}: {} MiB", peak_memory(&hazel) / MIB);
        assert!(peak_memory(&hazel) < 512 * MIB);
        let lines = hazel.stop().lines().count();
        assert!(lines < 500, "the flood wrote {lines} lines to the log");
    }
}

#[test]
fn hosts_that_stop_reading_do_not_starve_another() {
    let (deployment, model) = (Deployment::init(&[]), Model::new(2, 4096));
    let hazel = deployment.start(Mode::Up);
    let good = hazel.connect();
    let (stalled, count) = mpsc::channel();
    // Each asks for 32 MiB, and then blocks its thread until its sender is dropped.
    let stall = |host: Client| {
        let ((release, released), stalled) = (mpsc::channel::<()>(), stalled.clone());
        drop(host.spawn(async move |connection| {
            let mut reads = Box::pin(join_all((0..256).map(|_| connection.queue().read(8192, 32))));
            let _ = hazel_rt::timeout(Duration::from_millis(1), &mut reads).await;
            let _ = (stalled.send(()), released.recv());
        }));
        (release, host)
    };
    let hosts: Vec<_> = Vec::from_iter((0..24).map(|_| hazel.connect())).into_iter().map(stall).collect();
    assert_eq!(count.iter().take(hosts.len()).count(), 24);
    model.exercise(&good, 500);
    println!("{} MiB", peak_memory(&hazel) / MIB);
    assert!(peak_memory(&hazel) < 512 * MIB);
}

#[track_caller]
fn assert_idle(hazel: &Hazel) {
    let used = || hazel.processes().map(Process::cpu_time).sum::<Duration>();
    // The first seconds may still hold a flush or a checkpoint.
    wait_for("a second with under 2% of a core", || {
        let before = used();
        std::thread::sleep(Duration::from_secs(1));
        used() - before < Duration::from_millis(20)
    });
}

#[test]
fn an_idle_deployment_uses_next_to_no_cpu() {
    let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(3, 2048));
    for mode in Mode::ALL {
        let mut hazel = deployment.start(mode);
        let client = hazel.connect();
        model.exercise(&client, 300);
        assert_idle(&hazel);
        if mode == Mode::Daemons {
            hazel.kill(Service::Kbs);
            hazel.kill(Service::Remote);
            assert_idle(&hazel);
        }
    }
}
