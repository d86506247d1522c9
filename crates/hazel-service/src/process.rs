//! Runs a service's process, from its first signal to its exit status.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::resource::Resource;
use nix::sys::signal::{SigSet, Signal};

use crate::harden::{Heap, raise_to_hard_limit};
use crate::{Failure, Shutdown, log, systemd};

/// A service must be gone 10 s after a signal. Cutting it short is safe, since a crash is.
const STOP_DEADLINE: Duration = Duration::from_secs(9);

static SIGNALLED: AtomicBool = AtomicBool::new(false);
static START_ABANDONED: AtomicBool = AtomicBool::new(false);

/// Runs a service on a single-threaded tokio runtime, and gives what `main` should return.
///
/// Call it before any thread starts. It logs to standard error at the level in `HAZEL_LOG`, and makes
/// a panic on any thread abort the process. SIGINT and SIGTERM trigger the [`Shutdown`], even while
/// the runtime's thread is blocked, and a service that still runs 9 s later is ended with status 0.
/// SIGHUP [reloads](crate::reload_on_hangup) the settings, and SIGUSR1 and SIGUSR2 are only logged.
/// The service may open as many files as the hard limit allows. Under systemd, its runtime feeds the watchdog.
pub fn run_main(program: &str, service: impl AsyncFnOnce(Shutdown) -> Result<(), Failure>) -> ExitCode {
    run_service(service).map_or_else(|failure| failure.report(program), |()| ExitCode::SUCCESS)
}

/// The same, for a program that reports its failure itself.
pub fn run_service(service: impl AsyncFnOnce(Shutdown) -> Result<(), Failure>) -> Result<(), Failure> {
    match run(service) {
        Err(failure) if failure.is_plain() && START_ABANDONED.load(Ordering::Relaxed) => Ok(()),
        outcome => outcome,
    }
}

/// Runs a command that ends by itself. Signals keep their usual effect, so an interrupted one is no success.
pub fn run_command(command: impl AsyncFnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
    Heap::Command.configure();
    // A command may block on another executor, where it could never yield to have tokio's budget renewed.
    block_on(tokio::task::coop::unconstrained(command()))
}

/// Prints a line such as `ready ...` to standard output. A reader that went away is no reason to stop.
///
/// A line that starts with `ready` also tells systemd that the service has started.
pub fn announce(line: impl Display) {
    let line = line.to_string();
    let mut stdout = io::stdout().lock();
    if let Err(error) = writeln!(stdout, "{line}").and_then(|()| stdout.flush()) {
        tracing::debug!(%error, "cannot write to standard output");
    }
    if line.starts_with("ready") {
        crate::held_ports::release(|_| true);
        systemd::ready();
    }
}

/// Whether a wait for a port or lock should end because a signal came. If so, the error that this
/// causes does not count as a failure of the process.
pub(crate) fn abandon_start() -> bool {
    let signalled = SIGNALLED.load(Ordering::Relaxed);
    START_ABANDONED.fetch_or(signalled, Ordering::Relaxed);
    signalled
}

fn run(service: impl AsyncFnOnce(Shutdown) -> Result<(), Failure>) -> Result<(), Failure> {
    let shutdown = Shutdown::new();
    watch_signals(shutdown.clone())
        .map_err(|error| Failure::new(error).context("cannot watch for signals"))?;
    block_on(async {
        if let Err(error) = raise_to_hard_limit(Resource::RLIMIT_NOFILE) {
            tracing::warn!(%error, "cannot raise the limit on open files");
        }
        Heap::Service.configure();
        tokio::spawn(systemd::feed_watchdog());
        service(shutdown).await
    })
}

fn block_on(work: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    abort_on_panic();
    log::init()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| Failure::new(error).context("cannot start the runtime"))?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

/// Later threads inherit the blocked signals, so they never see EINTR, and this thread gets them all.
fn watch_signals(shutdown: Shutdown) -> io::Result<()> {
    let stopping = Signal::SIGINT | Signal::SIGTERM;
    // A reload, a log rotation or a closed terminal sends these, and by default they kill.
    let signals = stopping | Signal::SIGHUP | Signal::SIGUSR1 | Signal::SIGUSR2;
    SigSet::thread_block(&signals)?;
    std::thread::Builder::new().name("hazel-signals".into()).spawn(move || {
        let signal = loop {
            match signals.wait().expect("sigwait fails only on an invalid signal") {
                signal if stopping.contains(signal) => break signal,
                signal => {
                    tracing::info!(%signal, "still serving");
                    if signal == Signal::SIGHUP {
                        crate::reload::note_hangup();
                    }
                }
            }
        };
        SIGNALLED.store(true, Ordering::Relaxed);
        systemd::stopping();
        shutdown.request();
        tracing::info!(%signal, "stopping");
        std::thread::sleep(STOP_DEADLINE);
        tracing::warn!("stopping takes too long; leaving the rest to the next start");
        std::process::exit(0);
    })?;
    Ok(())
}

/// A service that lost a thread would hang its clients, while one that died can be restarted.
fn abort_on_panic() {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::abort();
    }));
}
