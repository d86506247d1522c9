//! What many volumes cost the three daemons, and `hazelctl attach` as a tenant types it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use hazel_catalog::{Attachment, Change, Settings};
use hazel_control::{Broker, Identity, IdentityConfig};
use hazel_core::VolumeId;
use hazel_tests::{Deployment, Mode, command, run};
use serde::Serialize;

use crate::Outcome;

/// Fewer than a tenant or a disk may have.
const GROUP: usize = 4000;
/// By then, every volume has come to rest.
const SETTLING_TIME: Duration = Duration::from_secs(15);
const IDLE_TIME: Duration = Duration::from_secs(20);

#[derive(Serialize)]
pub(crate) struct Idle {
    /// From the start of the first daemon until all volumes are served.
    pub(crate) start_seconds: f64,
    /// For each daemon, its percent of one core and its descriptors.
    pub(crate) daemons: Vec<(String, f64, usize)>,
}

fn hazelctl(deployment: &Deployment, line: &str) -> String {
    let mut hazelctl = command("hazelctl");
    run(hazelctl.current_dir(deployment.root()).env("HAZEL_DIR", &deployment.dir).args(line.split(' ')))
        .success()
        .stdout
}

fn create(deployment: &Deployment, credential: &str, count: usize, is_attached: bool) -> Outcome<()> {
    let identity = Identity::load_any(&IdentityConfig::credential(&deployment.root().join(credential)))?;
    let broker = Broker::remote(&[deployment.kbs.address().into()], &identity)?;
    let gateway =
        block_on(broker.view())?.volumes.first().and_then(|it| it.attachments.first()).map(|it| it.machine);
    let mut changes = Vec::new();
    for id in std::iter::repeat_with(VolumeId::random).take(count) {
        changes.push(Change::CreateVolume {
            copies: 1,
            id,
            name: format!("v{id}").parse()?,
            size: 1 << 40,
            settings: Settings::default(),
            disks: Vec::new(),
        });
        let attach = |gateway| Change::Attach {
            volume: id,
            attachment: Attachment::new(gateway, false, Vec::new()),
            takeover: false,
        };
        changes.extend(gateway.filter(|_| is_attached).map(attach));
    }
    Ok(changes.chunks(2000).try_for_each(|batch| block_on(broker.apply(batch)))?)
}

/// With this many volumes, which are all attached and have no host.
pub(crate) fn idle(volumes: u16) -> Outcome<Idle> {
    let deployment = Deployment::init(&[]);
    let hazel = deployment.start(Mode::Daemons);
    create(&deployment, "hazel/trusted/tenant.pem", usize::from(volumes) - 1, true)?;
    sleep(SETTLING_TIME);
    hazel.stop();

    let started = Instant::now();
    let mut hazel = deployment.start(Mode::Daemons);
    let start_seconds = started.elapsed().as_secs_f64();
    // This fails unless every volume is served.
    hazelctl(&deployment, "status");
    sleep(SETTLING_TIME);
    let services = Mode::Daemons.services();
    let before: Vec<_> = services.iter().map(|&service| hazel.process(service).cpu_time()).collect();
    sleep(IDLE_TIME);
    let mut daemons = Vec::new();
    for (&service, before) in services.iter().zip(before) {
        let process = hazel.process(service);
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", process.id()))?.count();
        daemons.push((
            format!("{service:?}"),
            100.0 * (process.cpu_time() - before).div_duration_f64(IDLE_TIME),
            descriptors,
        ));
    }
    Ok(Idle { start_seconds, daemons })
}

/// The median in milliseconds, from the command's start to its end, beside this many other volumes that are detached.
pub(crate) fn attach(volumes: u16, rounds: u16) -> Outcome<f64> {
    let deployment = Deployment::init(&[]);
    let _hazel = deployment.start(Mode::Daemons);
    // The timed volume shares its tenant and its disk with the first group.
    let counts =
        (1..usize::from(volumes)).step_by(GROUP).map(|first| GROUP.min(usize::from(volumes) - first));
    for (group, count) in counts.enumerate() {
        let mut credential = "hazel/trusted/tenant.pem".to_owned();
        if group > 0 {
            hazelctl(&deployment, &format!("tenant create t{group}"));
            hazelctl(&deployment, &format!("disk add disk{group}.img"));
            credential = format!("t{group}.pem");
        }
        create(&deployment, &credential, count, false)?;
    }
    sleep(SETTLING_TIME);
    let mut times = Vec::new();
    for _ in 0..rounds {
        hazelctl(&deployment, "detach default");
        sleep(Duration::from_millis(fastrand::u64(500..1000)));
        let mut attach = command("hazelctl");
        attach.env("HAZEL_DIR", &deployment.dir).args(["attach", "default"]);
        let started = Instant::now();
        let output = attach.output()?;
        times.push(started.elapsed());
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
    }
    times.sort();
    Ok(times[times.len() / 2].as_secs_f64() * 1e3)
}
