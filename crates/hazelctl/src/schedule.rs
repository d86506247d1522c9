//! `hazelctl schedule`.

use std::num::NonZero;
use std::time::Duration;

use clap::{Args, Subcommand};
use futures_lite::future::or;
use hazel_archive::{Intent, Place};
use hazel_catalog::{Name, Retention, Schedule, ScheduleState};
use hazel_client::{Client, ScheduleEvent, ScheduleRunner, status};
use hazel_control::Role;
use hazel_deploy::parse::ParseError;
use hazel_deploy::{ANYONE, Target};
use hazel_service::{Failure, Shutdown};
use serde::Serialize;

use crate::output::say;
use crate::report;
use crate::volume::find;

const DEFAULT_RETENTION: Retention = Retention { last: 1, hourly: 24, daily: 7, weekly: 4 };

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Give a volume a schedule, in place of the one that it has
    Set {
        volume: Name,
        /// The time between two snapshots, such as 15m, 1h or 1d
        #[arg(long, value_name = "INTERVAL", value_parser = parse_interval)]
        every: NonZero<u64>,
        #[command(flatten)]
        keep: Keep,
        /// Push each snapshot to this directory or s3://BUCKET/PREFIX, and keep the same ones there
        #[arg(long, value_name = "PLACE")]
        archive: Option<Place>,
    },
    /// Show each schedule, and how it fares
    List,
    /// End a volume's schedule; its snapshots stay
    Clear { volume: Name },
    /// Do what a tenant's schedules ask for, until interrupted; `up` starts this for its own tenant
    Run(Runner),
}

#[derive(Args)]
#[command(next_help_heading = "Which snapshots stay [default: 24 hourly, 7 daily and 4 weekly ones]")]
pub(crate) struct Keep {
    /// The newest ones; one always stays
    #[arg(long = "keep-last", value_name = "COUNT")]
    last: Option<u64>,
    /// The newest one of each of so many hours
    #[arg(long = "keep-hourly", value_name = "COUNT")]
    hourly: Option<u64>,
    /// The newest one of each of so many days, by UTC
    #[arg(long = "keep-daily", value_name = "COUNT")]
    daily: Option<u64>,
    /// The newest one of each of so many weeks
    #[arg(long = "keep-weekly", value_name = "COUNT")]
    weekly: Option<u64>,
}

impl Keep {
    fn retention(&self) -> Retention {
        match [self.last, self.hourly, self.daily, self.weekly] {
            [None, None, None, None] => DEFAULT_RETENTION,
            given => {
                let [last, hourly, daily, weekly] = given.map(Option::unwrap_or_default);
                Retention { last: last.max(1), hourly, daily, weekly }
            }
        }
    }
}

#[derive(Args)]
pub(crate) struct Runner {
    /// Do what is due now, and exit with 1 if any of it fails
    #[arg(long)]
    pub(crate) once: bool,
    /// End when standard input does, as it does when the parent dies
    #[arg(long, hide = true)]
    until_input_ends: bool,
}

fn parse_interval(text: &str) -> Result<NonZero<u64>, ParseError> {
    // The library reads a capital M as months.
    let interval =
        humantime::parse_duration(text).ok().filter(|it| it.subsec_nanos() == 0 && !text.contains('M'));
    Ok(interval
        .and_then(|it| NonZero::new(it.as_secs()))
        .ok_or("an interval has whole seconds and a unit, such as 30s, 15m, 1h or 1d")?)
}

fn interval(seconds: u64) -> String {
    humantime::format_duration(Duration::from_secs(seconds)).to_string()
}

fn kept(Retention { last, hourly, daily, weekly }: Retention) -> String {
    let rules = [(last, "last"), (hourly, "hourly"), (daily, "daily"), (weekly, "weekly")];
    Vec::from_iter(rules.into_iter().filter(|rule| rule.0 > 0).map(|(count, word)| format!("{count} {word}")))
        .join(", ")
}

/// A line for `status`.
pub(crate) fn describe(schedule: &status::Schedule) -> String {
    let archive = schedule.archive.as_ref().map(|place| format!(", pushed to {place:?}")).unwrap_or_default();
    let problem =
        schedule.problem.as_ref().map(|it| format!("; FAILING: {}", report::plain(it))).unwrap_or_default();
    format!("schedule: every {}, keeping {}{archive}{problem}", interval(schedule.every), kept(schedule.keep))
}

pub(crate) async fn run(target: &Target, command: Command) -> Result<(), Failure> {
    match command {
        Command::Set { volume, every, keep, archive } => {
            set(target, &volume, every, keep.retention(), archive).await
        }
        Command::List => list(target).await,
        Command::Clear { volume } => {
            let (mut session, found) = find(target, &[Role::Tenant], &volume).await?;
            session.set_schedule(found.id, None).await?;
            say(format_args!("volume {volume:?} has no schedule; its snapshots stay"));
            Ok(())
        }
        Command::Run(_) => {
            hazel_service::harden()?;
            runner(target).once().await
        }
    }
}

async fn set(
    target: &Target,
    name: &Name,
    every: NonZero<u64>,
    keep: Retention,
    archive: Option<Place>,
) -> Result<(), Failure> {
    let (mut session, volume) = find(target, &[Role::Tenant], name).await?;
    let place = archive.as_ref().map(Place::to_string);
    let schedule = Schedule { every: every.get(), keep, archive: place, state: ScheduleState::default() };
    session.set_schedule(volume.id, Some(schedule.clone())).await?;
    say(format_args!(
        "volume {name:?} has a {}",
        describe(&status::Schedule { problem: None, ..(&schedule).into() })
    ));
    // Whoever runs the schedule may have credentials and mounts that this command lacks.
    if let Some(place) = archive
        && let Err(failure) = session.open_archive(&place, Intent { create: true, accept_older: false }).await
    {
        say(format_args!("warning: the archive cannot be used from here: {failure}"));
    }
    say("note: `hazelctl up` runs it; beside the daemons, keep `hazelctl schedule run` going");
    Ok(())
}

#[derive(Serialize)]
struct Listed<'a> {
    volume: &'a str,
    tenant: &'a str,
    #[serde(flatten)]
    schedule: status::Schedule,
}

async fn list(target: &Target) -> Result<(), Failure> {
    let session = target.session(ANYONE).await?;
    let listed = session.view.volumes.iter().filter_map(|it| {
        Some(Listed {
            volume: it.name.as_str(),
            tenant: it.tenant.as_str(),
            schedule: it.schedule.as_ref()?.into(),
        })
    });
    let headings = ["VOLUME", "TENANT", "EVERY", "KEEPS", "ARCHIVE", "LAST", "PUSHED", "PROBLEM"];
    report::list("schedules", &Vec::from_iter(listed), headings, |Listed { volume, tenant, schedule }| {
        let [archive, last, pushed, problem] =
            [&schedule.archive, &schedule.last_snapshot, &schedule.last_pushed, &schedule.problem]
                .map(|it| report::or_dash(it.as_ref()));
        [
            volume.to_string(),
            tenant.to_string(),
            interval(schedule.every),
            kept(schedule.keep),
            archive,
            last,
            pushed,
            problem,
        ]
    })
}

impl Runner {
    pub(crate) async fn serve(&self, target: &Target, shutdown: &Shutdown) -> Result<(), Failure> {
        hazel_service::harden()?;
        target.identity(&[Role::Tenant])?;
        if self.until_input_ends {
            let shutdown = shutdown.clone();
            std::thread::spawn(move || {
                (std::io::copy(&mut std::io::stdin(), &mut std::io::sink()), shutdown.request())
            });
        }
        or(shutdown.requested(), async { match runner(target).forever().await {} }).await;
        Ok(())
    }
}

fn runner(target: &Target) -> ScheduleRunner<impl AsyncFn() -> Result<Client, Failure>, fn(ScheduleEvent)> {
    ScheduleRunner {
        connect: async move || Ok(target.session(&[Role::Tenant]).await?.into_running("schedules")?),
        hear: |event| match event {
            ScheduleEvent::Took(name) => say(format_args!("took {name:?}")),
            ScheduleEvent::Pushed(name) => say(format_args!("pushed {name:?}")),
            ScheduleEvent::Failed(failure) => {
                say(format_args!("warning: {}", report::plain(&failure.to_string())))
            }
        },
    }
}
