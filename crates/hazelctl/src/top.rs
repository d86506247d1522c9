//! `hazelctl top`: each volume's rates and latency, as its gateway counts them.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use clap::Args;
use hazel_control::admin::{Traffic, VolumeStatus};
use hazel_deploy::Target;
use hazel_deploy::parse::ParseError;
use hazel_service::Failure;
use serde::Serialize;

use crate::{output, report};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
/// On a terminal, the busiest.
const SHOWN_VOLUMES: usize = 20;

#[derive(Args)]
pub(crate) struct Top {
    /// Seconds between two reports
    #[arg(long, default_value = "1", value_name = "SECONDS", value_parser = interval)]
    interval: Duration,
    /// Stop after this many
    #[arg(long, short = 'n')]
    count: Option<u64>,
}

fn interval(text: &str) -> Result<Duration, ParseError> {
    let time = Duration::try_from_secs_f64(text.parse()?)?;
    if time < Duration::from_millis(100) { Err("the least is 0.1".into()) } else { Ok(time) }
}

#[derive(Debug, Default, PartialEq, Serialize)]
struct Rate {
    requests_per_second: u64,
    bytes_per_second: u64,
    /// Absent where there was no request.
    mean_microseconds: Option<u64>,
}

#[derive(Serialize)]
struct Row {
    name: String,
    tenant: String,
    hosts: usize,
    problem: Option<String>,
    reads: Rate,
    writes: Rate,
    flushes: Rate,
}

impl Rate {
    /// Counters that fell were started anew.
    fn between(before: Option<Traffic>, now: Option<Traffic>, time: Duration) -> Self {
        let now = now.unwrap_or_default();
        let before = before.filter(|before| before.requests <= now.requests).unwrap_or_default();
        let per_second = |count: u64| {
            u64::try_from(u128::from(count) * 1_000_000 / time.as_micros().max(1)).unwrap_or(u64::MAX)
        };
        let requests = now.requests - before.requests;
        Self {
            requests_per_second: per_second(requests),
            bytes_per_second: per_second(now.bytes.saturating_sub(before.bytes)),
            mean_microseconds: (now.nanoseconds.saturating_sub(before.nanoseconds) / 1000)
                .checked_div(requests),
        }
    }
}

fn rows(before: &[VolumeStatus], now: &[VolumeStatus], time: Duration) -> Vec<Row> {
    let row = |now: &VolumeStatus| {
        let before = before.iter().find(|before| before.id == now.id);
        let rate =
            |of: fn(&VolumeStatus) -> Option<Traffic>| Rate::between(before.and_then(of), of(now), time);
        let (name, tenant, problem) = (now.name.clone(), now.tenant.clone(), now.problem.clone());
        let (reads, writes, flushes) =
            (rate(|it| it.reads.clone()), rate(|it| it.writes.clone()), rate(|it| it.flushes.clone()));
        Row { name, tenant, hosts: now.hosts.len(), problem, reads, writes, flushes }
    };
    let mut rows: Vec<_> = now.iter().map(row).collect();
    rows.sort_by_key(|row| {
        std::cmp::Reverse(row.reads.requests_per_second.saturating_add(row.writes.requests_per_second))
    });
    rows
}

fn table(rows: &[Row]) -> String {
    let headings = [
        "VOLUME",
        "TENANT",
        "HOSTS",
        "READS/S",
        "READ/S",
        "READ µs",
        "WRITES/S",
        "WRITTEN/S",
        "WRITE µs",
        "FLUSHES/S",
        "STATE",
    ];
    let cells = |Row { name, tenant, hosts, problem, reads, writes, flushes }: &Row| {
        [
            name.clone(),
            tenant.clone(),
            hosts.to_string(),
            reads.requests_per_second.to_string(),
            report::bytes(reads.bytes_per_second).to_string(),
            report::or_dash(reads.mean_microseconds),
            writes.requests_per_second.to_string(),
            report::bytes(writes.bytes_per_second).to_string(),
            report::or_dash(writes.mean_microseconds),
            flushes.requests_per_second.to_string(),
            if problem.is_some() { "DOWN" } else { "online" }.into(),
        ]
    };
    report::table(headings, rows.iter().map(cells))
}

impl Top {
    pub(crate) async fn run(&self, target: &Target) -> Result<(), Failure> {
        let gateway = target.operators_gateway()?;
        output::take_stdout();
        let sample = async || match gateway.status(true).await {
            Ok(status) => Ok((Instant::now(), status.volumes)),
            Err(cause) => Err(Failure::new(cause).context("cannot ask the gateway")),
        };
        let mut before = sample().await?;
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            tokio::time::sleep(self.interval).await;
            let now = sample().await?;
            let rows = rows(&before.1, &now.1, now.0 - before.0);
            let text = match (output::is_json(), std::io::stdout().is_terminal()) {
                (true, _) => serde_json::json!({ "volumes": rows }).to_string(),
                (_, true) => [CLEAR_SCREEN, &table(&rows[..rows.len().min(SHOWN_VOLUMES)])].concat(),
                _ => table(&rows),
            };
            // Its reader has gone.
            if writeln!(std::io::stdout(), "{text}").is_err() {
                break;
            }
            before = now;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_come_from_differences_and_survive_a_restart() {
        let traffic = |requests| {
            Some(Traffic {
                requests,
                bytes: requests * 4096,
                nanoseconds: requests * 50_000,
                latencies: Vec::new(),
            })
        };
        let rate = |before, now| Rate::between(traffic(before), traffic(now), Duration::from_millis(500));
        let expected =
            Rate { requests_per_second: 20, bytes_per_second: 81_920, mean_microseconds: Some(50) };
        assert_eq!([&rate(5, 15), &rate(99, 10), &rate(7, 7)], [&expected, &expected, &Rate::default()]);
    }
}
