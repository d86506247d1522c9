//! Measures whole paths side by side: `cargo bench --workspace --bench end_to_end -- --help`.
//!
//! Every contestant's volume is filled first, and aged by as many random overwrites as it has sectors. The contestants
//! then take turns, round after round, so that a noisy machine weighs on all alike. Compare figures within one experiment of one run only.

mod applications;
#[path = "../common/cloud_disk.rs"]
mod cloud_disk;
mod contestant;
mod experiment;
mod fio;
mod nvme;
mod options;
mod peer;
mod plot;
mod report;
mod results;
mod site;
mod slow_disk;
mod spdk;
mod steal;
mod targets;
mod workload;

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use applications::{FileSystem, Suite};
use clap::{Parser, ValueEnum};
use cloud_disk::CloudDisk;
use contestant::{Contestant, Interface, Kind};
use experiment::Experiment;
use hazel_tests::{Process, binaries, install};
use options::Options;
use results::{Results, Row};
use site::Site;
use steal::Ticks;
use workload::{Sample, Stage, Workload};

const IDLE_TIME: Duration = Duration::from_secs(20);

fn main() -> ExitCode {
    let outcome = run_all(&Options::parse()).inspect_err(|error| eprintln!("error: {error}"));
    outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run_all(options: &Options) -> Result<(), Box<dyn Error>> {
    let out = options.out.clone().unwrap_or_else(|| binaries().with_file_name("end-to-end"));
    std::fs::create_dir_all(&out)?;
    let mut results = Results { cipher: targets::time_cipher(), ..Results::default() };
    let Options { size, dir, rounds, turn, .. } = options;
    println!(
        "Volumes of {size}, in {dir:?} unless they are in memory; medians of {rounds} rounds of {turn:?}."
    );
    let everything = options.experiments.is_empty();
    for &experiment in if everything { Experiment::value_variants() } else { &options.experiments } {
        println!("\n## {}\n", experiment.description());
        let kinds =
            if options.contestants.is_empty() { experiment.contestants() } else { &options.contestants };
        match obstacle(experiment, kinds, options) {
            Some(reason) if everything => println!("Not run: {reason}."),
            Some(reason) => return Err(reason.into()),
            None => run(experiment, kinds, options, &mut results)?,
        }
        std::fs::write(out.join("results.json"), serde_json::to_string(&results)?)?;
        plot::draw(&results, &out)?;
    }
    targets::print(&results);
    eprintln!("the samples and the plots are in {out:?}");
    Ok(())
}

/// Why an experiment cannot run here.
fn obstacle(experiment: Experiment, kinds: &[Kind], options: &Options) -> Option<&'static str> {
    let hazels = kinds.iter().filter(|kind| kind.protection().is_some()).count();
    let needs_spdk =
        matches!(experiment, Experiment::Spdk | Experiment::SpdkMemory) || kinds.contains(&Kind::SpdkXts);
    let (is_slow, has_disks) = (experiment.speed().is_some(), !options.disk.is_empty());
    let applications = Suite::ALL.into_iter().filter(|_| experiment == Experiment::Applications);
    let mut jobs = experiment
        .workloads()
        .into_iter()
        .map(|it| it.to_string())
        .chain(applications.map(|it| it.name().into()));
    let has_work = options.workloads.is_empty() || jobs.any(|job| job.contains(&options.workloads));
    let obstacles = [
        (!has_work, "--workloads matches none of its workloads"),
        (needs_spdk && spdk::build().is_none(), "SPDK_DIR does not name a build of SPDK"),
        (
            kinds.contains(&Kind::Target) && options.overwrite_target.is_none(),
            "--overwrite-target is missing",
        ),
        (experiment.fullness().is_some() && !nix::unistd::geteuid().is_root(), "it needs root"),
        (
            experiment == Experiment::Applications && options.size.bytes() < 1 << 30,
            "it needs --size 1G or more",
        ),
        (
            (is_slow || experiment.fullness().is_some()) && (has_disks || hazels < kinds.len()),
            "the stand-in disk takes only Hazel, and no --disk",
        ),
        (has_disks && options.disk.len() < hazels, "each of Hazel's contestants needs a --disk of its own"),
    ];
    obstacles.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

fn run(
    experiment: Experiment,
    kinds: &[Kind],
    options: &Options,
    results: &mut Results,
) -> Result<(), Box<dyn Error>> {
    experiment.speed().inspect(|_| install(&["fuse3"]));
    let dir = if experiment.is_in_memory() { Path::new("/dev/shm") } else { &options.dir };
    let (mut site, size) = (Site::new(dir, experiment.speed())?, options.size);
    let cloud_disk = |(kind, percent): (&Kind, u64)| {
        CloudDisk::new(
            &site.dir().join(kind.name()),
            (size.bytes() * 100 / percent).next_multiple_of(1 << 20),
        )
    };
    let cloud_disks = kinds.iter().filter_map(|kind| Some((kind, experiment.fullness()?))).map(cloud_disk);
    let cloud_disks = cloud_disks.collect::<Result<Vec<_>, _>>()?;
    let (mut devices, mut prepared) = (options.disk.iter(), Vec::new());
    for (index, kind) in kinds.iter().enumerate() {
        let device = kind.protection().and_then(|_| devices.next());
        let disk = device
            .or(cloud_disks.get(index).map(|it| &it.device))
            .cloned()
            .unwrap_or_else(|| site.dir().join(kind.name()));
        let deployment = kind.deploy(&mut site, &disk, size, options);
        device.inspect(|device| site.note_formatted(device));
        if let Some((deployment, budget)) = deployment.as_ref().zip(experiment.metadata_budget(options.size))
        {
            for key in ["cache_budget", "pending_budget"] {
                deployment.set("remote.toml", key, budget.to_string());
            }
        }
        prepared.push((*kind, disk, deployment));
    }
    let mut contestants: Vec<_> = prepared
        .iter()
        .map(|(kind, disk, it)| Contestant::start(*kind, (disk, it.as_ref()), &site, size, options))
        .collect();

    let (rounds, turn) = match experiment {
        Experiment::Sustained => (1, options.sustained),
        Experiment::Applications => (options.rounds.min(3), 10 * options.turn),
        _ => (options.rounds, options.turn),
    };
    let start = Ticks::now();
    let mut record = |job: String, workload: Option<Workload>, samples: Vec<Vec<Sample>>| {
        let row =
            |(&contestant, samples)| Row { experiment, job: job.clone(), workload, contestant, samples };
        let rows: Vec<_> = kinds.iter().zip(samples).map(row).collect();
        report::print_rows(&rows);
        results.rows.extend(rows);
    };
    let throttle = |contestants: &[Contestant]| {
        let mut disks = cloud_disks.iter().zip(contestants);
        disks.try_for_each(|(disk, contestant)| disk.throttle(100, contestant.processes().map(Process::id)))
    };
    match experiment {
        Experiment::Idle => results.idle = idle(&contestants),
        Experiment::Applications => {
            let mount = |contestant: &Contestant| match &contestant.interface {
                Interface::Nbd(socket, _) => Ok(FileSystem::new(socket)),
                Interface::Nvme(_) => Err("applications run only over NBD"),
            };
            let mounts = contestants.iter().map(mount).collect::<Result<Vec<_>, _>>()?;
            report::print_application_heading();
            throttle(&contestants)?;
            for suite in Suite::ALL.into_iter().filter(|it| it.name().contains(&options.workloads)) {
                let turns = take_turns(kinds.len(), rounds, |at| suite.run(&mounts[at], turn));
                for (index, (job, _)) in turns[0][0].iter().enumerate() {
                    let sample = |rates: &Vec<(_, _)>| Sample { iops: rates[index].1, ..Sample::default() };
                    let samples = turns.iter().map(|own| own.iter().map(sample).collect());
                    record(format!("{}, {job}", suite.name()), None, samples.collect());
                }
            }
        }
        _ => {
            report::print_heading();
            let wanted = |it: &Workload| it.to_string().contains(&options.workloads);
            let workloads: Vec<_> = experiment.workloads().into_iter().filter(wanted).collect();
            let has = |stage| workloads.iter().any(|it| it.stage == stage);
            for stage in [Stage::Filled, Stage::Aged, Stage::Gathered] {
                // A stand-in's rate is all that counts there, and ageing at that rate would take minutes.
                if stage == Stage::Aged
                    && experiment.speed().is_none()
                    && (has(stage) || has(Stage::Gathered))
                {
                    contestants.iter_mut().for_each(Contestant::age);
                    throttle(&contestants)?;
                }
                if stage == Stage::Gathered && has(stage) {
                    contestants.iter_mut().for_each(Contestant::gather);
                }
                for &workload in workloads.iter().filter(|it| it.stage == stage) {
                    let samples =
                        take_turns(kinds.len(), rounds, |at| contestants[at].measure(workload, turn));
                    record(workload.to_string(), Some(workload), samples);
                }
            }
        }
    }
    println!("\nA hypervisor took {:.1}% of the CPU time.", Ticks::now().stolen_share_since(start) * 100.0);
    Ok(())
}

/// What each contestant has done, round by round.
fn take_turns<T>(contestants: usize, rounds: u32, mut turn: impl FnMut(usize) -> T) -> Vec<Vec<T>> {
    let mut outcomes = Vec::from_iter((0..contestants).map(|_| Vec::new()));
    for _ in 0..rounds {
        outcomes.iter_mut().enumerate().for_each(|(index, own)| own.push(turn(index)));
    }
    outcomes
}

fn idle(contestants: &[Contestant]) -> Vec<(Kind, f64)> {
    let _hosts: Vec<_> = contestants.iter().filter_map(|it| Some(it.hazel.as_ref()?.connect())).collect();
    let before: Vec<_> = contestants.iter().map(Contestant::cpu_time).collect();
    std::thread::sleep(IDLE_TIME);
    let usage = |(contestant, before): (&Contestant, Option<Duration>)| {
        let percent = (contestant.cpu_time()? - before?).div_duration_f64(IDLE_TIME) * 100.0;
        println!("- {}: {percent:.2}% of a core over {IDLE_TIME:?}", contestant.kind.name());
        Some((contestant.kind, percent))
    };
    contestants.iter().zip(before).filter_map(usage).collect()
}

/// The first number that follows `label` in a program's report.
fn number_after(report: &str, label: &str) -> f64 {
    let rest = report.split_once(label).map(|(_, rest)| rest).unwrap_or_default();
    let mut words = rest.split(|letter: char| !letter.is_ascii_digit() && letter != '.');
    words.find_map(|word| word.parse().ok()).unwrap_or_else(|| panic!("no {label:?} in:\n{report}"))
}
