//! Medians and their spread, as Markdown tables.

use crate::results::Row;

pub(crate) fn print_heading() {
    println!(
        "| Workload | Contestant | IOPS | Spread | Ratio | MB/s | p50 µs | p99 µs | CPU µs | I/Os | MiB |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|");
}

pub(crate) fn print_application_heading() {
    println!("| Job | Contestant | Operations or runs a second | Spread | Ratio |\n|---|---|--:|--:|--:|");
}

/// Prints the rows of one job. Each is compared with the last baseline before it.
pub(crate) fn print_rows(rows: &[Row]) {
    let cell =
        |figure: Option<f64>, digits: usize| figure.map(|it| format!("{it:.digits$}")).unwrap_or_default();
    for (index, row) in rows.iter().enumerate() {
        let baseline = rows[..index].iter().rfind(|row| row.contestant.is_baseline());
        let iops = row.median(|sample| Some(sample.iops));
        let mut cells = vec![
            if index == 0 { row.job.clone() } else { String::new() },
            row.contestant.name(),
            cell(iops, if iops < Some(100.0) { 2 } else { 0 }),
            format!("±{}%", cell(row.spread(), 0)),
            cell(baseline.filter(|_| !row.contestant.is_baseline()).and_then(|it| row.ratio(it)), 2),
        ];
        if let Some(workload) = row.workload {
            cells.extend([
                cell(iops.map(|iops| iops * f64::from(workload.bytes) / 1e6), 0),
                cell(row.median(|sample| sample.p50), 0),
                cell(row.median(|sample| sample.p99), 0),
                cell(row.median(|sample| sample.cpu), 1),
                cell(row.median(|sample| sample.ios), 2),
                cell(row.samples.last().and_then(|sample| sample.memory), 0),
            ]);
        }
        println!("| {} |", cells.join(" | "));
    }
}
