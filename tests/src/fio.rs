//! What fio prints with `--output-format=json`.

use serde_json::Value;

/// The report of a run with one job.
pub struct FioReport(Value);

impl FioReport {
    /// Skips the lines that an engine prints first.
    pub fn parse(output: &str) -> Self {
        Self(serde_json::from_str(&output[output.find('{').unwrap_or(0)..]).expect("fio prints JSON"))
    }

    /// A figure such as `write/iops`, if the job has it.
    pub fn figure(&self, path: &str) -> Option<f64> {
        self.0.pointer(&format!("/jobs/0/{path}"))?.as_f64()
    }
}
