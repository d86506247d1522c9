//! What a service tells systemd. `run_main` must own the main thread, so this test has no harness and runs
//! itself as the service, which takes a step for each line on its standard input.
#![allow(clippy::unwrap_used)]

use std::io::{self, BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;
use std::{env, iter};

use hazel_service::{announce, run_main};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const AS_SERVICE: &str = "HAZEL_TEST_AS_SERVICE";
const WATCHDOG: Duration = Duration::from_millis(200);
const TIME_LIMIT: Duration = Duration::from_secs(60);

fn main() -> ExitCode {
    if env::var_os(AS_SERVICE).is_some() {
        return service();
    }
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("notify");
    follow_a_life(&UnixDatagram::bind(&path).unwrap(), path.to_str().unwrap());
    let name = format!("hazel-test-notify-{}", std::process::id());
    let address = SocketAddr::from_abstract_name(&name).unwrap();
    follow_a_life(&UnixDatagram::bind_addr(&address).unwrap(), &format!("@{name}"));
    ExitCode::SUCCESS
}

fn service() -> ExitCode {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, 64, most_files).unwrap();
    let await_line = || drop(io::stdin().lines().next());
    run_main("sample", async |shutdown| {
        assert_eq!(getrlimit(Resource::RLIMIT_NOFILE)?, (most_files, most_files));
        announce("not ready");
        tokio::task::spawn_blocking(await_line).await?;
        announce("ready: one");
        announce("ready: two");
        tokio::task::spawn_blocking(await_line).await?;
        announce("stuck");
        await_line();
        shutdown.requested().await;
        Ok(())
    })
}

fn follow_a_life(systemd: &UnixDatagram, socket: &str) {
    let receive = |time_limit| {
        let mut message = [0; 64];
        systemd.set_read_timeout(Some(time_limit)).unwrap();
        systemd.recv(&mut message).ok().map(|len| String::from_utf8_lossy(&message[..len]).into_owned())
    };
    let mut child = Command::new(env::current_exe().unwrap())
        .envs([(AS_SERVICE, "1"), ("NOTIFY_SOCKET", socket)])
        .env("WATCHDOG_USEC", WATCHDOG.as_micros().to_string())
        .env_remove("WATCHDOG_PID")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut input, mut output) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    let mut step = || writeln!(input).unwrap();
    let mut await_output =
        |wanted: &str| assert!(output.any(|line| line.unwrap() == wanted), "no {wanted:?}");

    await_output("not ready");
    assert_eq!(receive(WATCHDOG), None, "a service that is still starting says nothing");
    step();
    for expected in ["READY=1", "WATCHDOG=1", "WATCHDOG=1"] {
        assert_eq!(receive(TIME_LIMIT).unwrap(), expected);
    }

    step();
    await_output("stuck");
    assert!(
        iter::from_fn(|| receive(WATCHDOG)).take(200).count() < 200,
        "a stuck service feeds the watchdog"
    );
    kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM).unwrap();
    assert_eq!(receive(TIME_LIMIT).unwrap(), "STOPPING=1");
    step();
    assert!(child.wait().unwrap().success());
}
