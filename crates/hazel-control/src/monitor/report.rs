//! A service's metrics and problems at one moment.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::time::Duration;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::Identity;

/// What a service says of itself now. It is made anew for each scrape, so a deleted volume leaves no series behind.
#[derive(Debug)]
pub struct Report {
    service: String,
    families: BTreeMap<&'static str, Family>,
    problems: Vec<String>,
}

/// Names, and values that may be any text.
pub type Labels<'a> = &'a [(&'static str, &'a str)];

/// The samples of one metric.
#[derive(Debug)]
struct Family {
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Vec<(&'static str, String)>, Sample)>,
}

#[derive(Debug)]
enum Sample {
    Gauge(i64),
    Counter(u64),
    Seconds(f64),
    Histogram { sum: f64, buckets: Vec<(f64, u64)> },
}

impl Report {
    /// One that has only what all services share.
    pub fn new(identity: &Identity) -> Self {
        let service = format!("hazel-{}", identity.role());
        let mut report = Self { service: service.clone(), families: BTreeMap::new(), problems: Vec::new() };
        let (attestation, left) = (identity.attestation(), identity.time_left().as_secs());
        let labels =
            [("service", &*service), ("version", env!("CARGO_PKG_VERSION")), ("attestation", &attestation)];
        report.gauge("hazel_info", "Always 1.", &labels, 1);
        report.gauge(
            "hazel_certificate_seconds",
            "How long its certificate still holds.",
            &labels[..1],
            left,
        );
        report
    }

    /// Adds a number that goes up and down.
    pub fn gauge(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: Labels,
        value: impl TryInto<i64>,
    ) {
        self.add(name, help, labels, Sample::Gauge(value.try_into().unwrap_or(i64::MAX)));
    }

    /// Adds one that only rises. Its name ends in `_total`.
    pub fn counter(&mut self, name: &'static str, help: &'static str, labels: Labels, value: u64) {
        self.add(name, help, labels, Sample::Counter(value));
    }

    /// Adds a time that only rises. Its name ends in `_seconds_total`.
    pub fn seconds(&mut self, name: &'static str, help: &'static str, labels: Labels, time: Duration) {
        self.add(name, help, labels, Sample::Seconds(time.as_secs_f64()));
    }

    /// Adds a distribution of times. Each bucket has its upper bound in seconds, and counts only what no earlier one does.
    pub fn histogram(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: Labels,
        sum: Duration,
        buckets: Vec<(f64, u64)>,
    ) {
        self.add(name, help, labels, Sample::Histogram { sum: sum.as_secs_f64(), buckets });
    }

    /// Adds why the broker does not answer, if so.
    pub fn broker(&mut self, problem: Option<String>) {
        let (service, is_up) = (self.service.clone(), problem.is_none());
        self.gauge(
            "hazel_broker_up",
            "Whether the broker answers and accepts it.",
            &[("service", &service)],
            is_up,
        );
        problem.inspect(|cause| self.problem(cause));
    }

    /// Adds a reason why the service is not healthy.
    pub fn problem(&mut self, cause: impl Display) {
        self.problems.push(cause.to_string().replace(char::is_control, " ") + "\n");
    }

    fn add(&mut self, name: &'static str, help: &'static str, labels: Labels, sample: Sample) {
        let kind = match sample {
            Sample::Gauge(_) => MetricType::Gauge,
            Sample::Counter(_) | Sample::Seconds(_) => MetricType::Counter,
            Sample::Histogram { .. } => MetricType::Histogram,
        };
        let family = self.families.entry(name).or_insert(Family { help, kind, samples: Vec::new() });
        family.samples.push((labels.iter().map(|&(name, value)| (name, value.into())).collect(), sample));
    }

    /// In Prometheus's text format.
    pub(super) fn into_metrics(mut self) -> Result<String, fmt::Error> {
        let (service, is_healthy) = (self.service.clone(), self.problems.is_empty());
        self.gauge("hazel_healthy", "Whether /health answers 200.", &[("service", &service)], is_healthy);
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    }

    /// A line for each problem.
    pub(super) fn into_problems(self) -> String {
        self.problems.concat()
    }
}

impl Collector for Report {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, Family { help, kind, samples }) in &self.families {
            // The encoder adds a counter's suffix itself.
            let mut family = encoder.encode_descriptor(name.trim_end_matches("_total"), help, None, *kind)?;
            for (labels, sample) in samples {
                let mut series = family.encode_family(labels)?;
                match sample {
                    Sample::Gauge(value) => series.encode_gauge(value),
                    Sample::Counter(value) => series.encode_counter::<NoLabelSet, _, u64>(value, None),
                    Sample::Seconds(value) => series.encode_counter::<NoLabelSet, _, u64>(value, None),
                    Sample::Histogram { sum, buckets } => {
                        let count = buckets.iter().map(|(_, count)| count).sum();
                        series.encode_histogram::<NoLabelSet>(*sum, count, buckets, None)
                    }
                }?;
            }
        }
        Ok(())
    }
}
