//! Everything that a run has measured.

use serde::Serialize;

use crate::contestant::Kind;
use crate::experiment::Experiment;
use crate::workload::{Sample, Workload};

/// One contestant's turns at one job, round by round.
#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) experiment: Experiment,
    pub(crate) job: String,
    /// Applications have none.
    pub(crate) workload: Option<Workload>,
    pub(crate) contestant: Kind,
    pub(crate) samples: Vec<Sample>,
}

#[derive(Default, Serialize)]
pub(crate) struct Results {
    pub(crate) rows: Vec<Row>,
    /// The percentage of a core that each idle contestant used.
    pub(crate) idle: Vec<(Kind, f64)>,
    /// What the cipher alone takes for a sector, in microseconds.
    pub(crate) cipher: f64,
}

impl Results {
    pub(crate) fn row(&self, experiment: Experiment, workload: Workload, contestant: Kind) -> Option<&Row> {
        let wanted = (experiment, Some(workload), contestant);
        self.rows.iter().find(|row| (row.experiment, row.workload, row.contestant) == wanted)
    }
}

pub(crate) fn median(figures: impl Iterator<Item = f64>) -> Option<f64> {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    let (below, above) = (figures.get(figures.len().checked_sub(1)? / 2)?, figures[figures.len() / 2]);
    Some(below.midpoint(above))
}

impl Row {
    pub(crate) fn median(&self, figure: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        median(self.samples.iter().filter_map(figure))
    }

    /// Half the range of its rate, as a percentage of the median.
    pub(crate) fn spread(&self) -> Option<f64> {
        let rates = || self.samples.iter().map(|sample| sample.iops);
        Some((rates().reduce(f64::max)? - rates().reduce(f64::min)?) / median(rates())? * 50.0)
    }

    /// Compares the two within each round, which the machine's slower swings do not disturb, and takes the median.
    pub(crate) fn beside(
        &self,
        other: &Self,
        compare: impl Fn(&Sample, &Sample) -> Option<f64>,
    ) -> Option<f64> {
        median(self.samples.iter().zip(&other.samples).filter_map(|(own, other)| compare(own, other)))
    }

    pub(crate) fn ratio(&self, other: &Self) -> Option<f64> {
        self.beside(other, |own, other| Some(own.iops / other.iops))
    }
}
