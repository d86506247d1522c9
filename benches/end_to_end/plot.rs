//! The plots that the documentation shows.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;

use crate::contestant::Kind;
use crate::experiment::Experiment;
use crate::results::Results;
use crate::workload::{LARGE_READ, LARGE_WRITE, ORDERED_READ, ORDERED_WRITE, READ, Sample, WRITE, Workload};

const FONT: (&str, u32) = ("sans-serif", 17);
/// Told apart with any kind of colour vision.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

/// Draws whichever plots the run has the figures for.
pub(crate) fn draw(results: &Results, dir: &Path) -> Result<(), Box<dyn Error>> {
    beside_peers(results, &dir.join("peers.svg"))?;
    let sustained = results.row(Experiment::Sustained, WRITE, Kind::UpFreshness);
    sustained.map_or(Ok(()), |row| latency(&row.samples[0], &dir.join("sustained.svg")))
}

fn beside_peers(results: &Results, path: &Path) -> Result<(), Box<dyn Error>> {
    let workloads = [READ, WRITE, ORDERED_READ, ORDERED_WRITE, LARGE_READ, LARGE_WRITE];
    let names = ["4K read", "4K write", "128K read", "128K write", "128K read, aged", "128K write, aged"];
    let matches = [
        ("SPDK with AES-XTS, on a disk", Experiment::Spdk, Kind::UpFreshness, Kind::SpdkXts),
        ("SPDK with AES-XTS, in memory", Experiment::SpdkMemory, Kind::UpFreshness, Kind::SpdkXts),
        ("qemu-nbd with LUKS, on a disk", Experiment::Nbd, Kind::NbdFreshness, Kind::QemuLuks),
        ("nbdkit with LUKS, in memory", Experiment::NbdMemory, Kind::NbdFreshness, Kind::NbdkitLuks),
    ];
    let bars = matches.map(|(name, experiment, own, peer)| {
        let row =
            |it, kind| results.row(experiment, Workload { from_spdk: peer == Kind::SpdkXts, ..it }, kind);
        let ratios = workloads.iter().map(|&it| row(it, own)?.ratio(row(it, peer)?));
        Some((name, ratios.collect::<Option<Vec<_>>>()?))
    });
    let Some(bars) = bars.into_iter().collect::<Option<Vec<_>>>() else { return Ok(()) };
    let top = bars.iter().flat_map(|(_, ratios)| ratios).copied().fold(0.0, f64::max) * 1.45;

    let area = SVGBackend::new(path, (900, 340)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area);
    chart.margin(12).x_label_area_size(30).y_label_area_size(55);
    let mut chart = chart.build_cartesian_2d(-0.5..5.5, 0.0..top)?;
    let name = |x: &f64| (0..).zip(names).find(|(at, _)| f64::from(*at) == *x).map(|(_, it)| it.to_string());
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh()
        .light_line_style(TRANSPARENT)
        .x_labels(6)
        .label_style(FONT)
        .y_desc("Hazel's rate, beside the peer's");
    mesh.x_label_formatter(&|x| name(x).unwrap_or_default()).draw()?;
    chart.draw_series(LineSeries::new([(-0.5, 1.0), (5.5, 1.0)], BLACK))?;
    for ((name, ratios), (place, colour)) in bars.iter().zip((0..).zip(COLOURS)) {
        let bar = |(group, &ratio): (i32, &f64)| {
            let left = f64::from(group) - 0.4 + 0.2 * f64::from(place);
            Rectangle::new([(left, 0.0), (left + 0.19, ratio)], colour.filled())
        };
        let legend = move |(x, y)| Rectangle::new([(x, y - 6), (x + 14, y + 6)], colour.filled());
        chart.draw_series((0..).zip(ratios).map(bar))?.label(*name).legend(legend);
    }
    chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).label_font(FONT).draw()?;
    Ok(area.present()?)
}

fn latency(Sample { seconds, stolen, .. }: &Sample, path: &Path) -> Result<(), Box<dyn Error>> {
    let bottom = seconds.iter().map(|it| it.p50).fold(f64::INFINITY, f64::min).max(1.0) / 2.0;
    let top = seconds.iter().map(|it| it.max).fold(0.0, f64::max) * 12.0;

    let area = SVGBackend::new(path, (900, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area);
    chart.margin(12).x_label_area_size(45).y_label_area_size(70);
    let marks = (0..8).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
    let marks = marks.filter(|mark| (bottom..top).contains(mark)).collect();
    let mut chart =
        chart.build_cartesian_2d(0..seconds.len(), (bottom..top).log_scale().with_key_points(marks))?;
    let mut mesh = chart.configure_mesh();
    mesh.light_line_style(TRANSPARENT)
        .label_style(FONT)
        .x_desc("Seconds")
        .y_desc("Latency in each second, µs");
    mesh.y_label_formatter(&|micros| format!("{micros:.0}")).draw()?;
    let grey = RGBColor(215, 215, 215).filled();
    let bands = (0..seconds.len()).zip(stolen).filter(|(_, share)| **share > crate::steal::NOTICEABLE);
    chart
        .draw_series(bands.map(|(at, _)| Rectangle::new([(at, bottom), (at + 1, top)], grey)))?
        .label("a hypervisor took over 2%")
        .legend(move |(x, y)| Rectangle::new([(x, y - 6), (x + 14, y + 6)], grey));
    for (line, (name, colour)) in ["p50", "p99", "max"].into_iter().zip(COLOURS).enumerate() {
        let legend = move |(x, y)| PathElement::new([(x, y), (x + 14, y)], colour.stroke_width(2));
        let points = seconds.iter().map(|it| [it.p50, it.p99, it.max][line]).enumerate();
        chart.draw_series(LineSeries::new(points, colour))?.label(name).legend(legend);
    }
    let mut labels = chart.configure_series_labels();
    labels.position(SeriesLabelPosition::UpperRight).background_style(WHITE).label_font(FONT).draw()?;
    Ok(area.present()?)
}
