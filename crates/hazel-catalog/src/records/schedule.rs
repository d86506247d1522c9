//! When a volume's snapshots are taken, and which are kept. Times are in seconds since 1970.

use hazel_core::VolumeId;
use serde::{Deserialize, Serialize};

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
/// Beyond two intervals, how long a schedule may take before it counts as behind.
const GRACE: u64 = 15;

/// What a tenant has asked for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Schedule {
    /// The seconds between two snapshots.
    pub every: u64,
    /// Which of them stay, here and in the archive.
    pub keep: Retention,
    /// The place that they are pushed to.
    pub archive: Option<String>,
    /// How it has fared.
    pub state: ScheduleState,
}

/// How many snapshots stay. Each rule keeps the newest one of so many periods that have any, by UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Retention {
    /// The newest ones, whenever they were taken. One always stays.
    pub last: u64,
    /// Hours.
    pub hourly: u64,
    /// Days.
    pub daily: u64,
    /// Weeks, from Monday on.
    pub weekly: u64,
}

/// What a schedule has done.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScheduleState {
    /// When it was set.
    pub since: u64,
    /// When it last took a snapshot.
    pub last_snapshot: Option<u64>,
    /// The newest one that the archive has. It stays, so that the next push sends only what has changed.
    pub pushed: Option<VolumeId>,
    /// When that one was taken.
    pub last_pushed: Option<u64>,
    /// Why its last attempt at a snapshot has failed.
    pub snapshot_failure: Option<String>,
    /// Why its last attempt at a push has failed.
    pub push_failure: Option<String>,
}

impl Schedule {
    /// Whether an interval has begun since its last snapshot. A clock that was put back does not stop it.
    pub fn is_due(&self, now: u64) -> bool {
        let interval = |time: u64| time / self.every.max(1);
        self.state
            .last_snapshot
            .is_none_or(|last| interval(last) < interval(now) || interval(last) > interval(now) + 1)
    }

    /// Why it needs attention, if it does.
    pub fn problem(&self, now: u64) -> Option<String> {
        let ScheduleState { since, last_snapshot, last_pushed, snapshot_failure, push_failure, .. } =
            &self.state;
        let lag = |last: &Option<u64>| {
            let lag = now.saturating_sub(last.unwrap_or(0).max(*since));
            (lag > self.every.saturating_mul(2).saturating_add(GRACE)).then_some(lag)
        };
        let failures = [("take a snapshot", snapshot_failure), ("push", push_failure)];
        let failure = failures
            .into_iter()
            .find_map(|(what, cause)| Some(format!("it cannot {what}: {}", cause.as_ref()?)));
        let no_snapshot = lag(last_snapshot).map(|lag| {
            format!("it has taken no snapshot for {lag} s; `hazelctl schedule run` must be running")
        });
        let no_push =
            self.archive.as_ref().and(lag(last_pushed)).map(|lag| format!("its archive is {lag} s behind"));
        failure.or(no_snapshot).or(no_push)
    }
}

impl Retention {
    /// Those of these snapshots that no rule keeps, given when each was taken.
    pub fn expired<T>(self, mut snapshots: Vec<T>, time: impl Fn(&T) -> u64) -> Vec<T> {
        snapshots.reverse();
        snapshots.sort_by_key(|snapshot| std::cmp::Reverse(time(snapshot)));
        let mut rules = [self.last.max(1), self.hourly, self.daily, self.weekly].map(|left| (left, None));
        let mut count = 0;
        snapshots.retain(|snapshot| {
            let (time, mut is_kept) = (time(snapshot), false);
            count += 1;
            // 1970 began on a Thursday.
            for ((left, last), period) in
                rules.iter_mut().zip([count, time / HOUR, time / DAY, (time / DAY + 3) / 7])
            {
                if *left > 0 && last.replace(period) != Some(period) {
                    (*left, is_kept) = (*left - 1, true);
                }
            }
            !is_kept
        });
        snapshots
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Monday, 4 January 2027, 00:00 UTC.
    const MONDAY: u64 = 1_799_020_800;

    #[test]
    fn each_rule_keeps_the_newest_of_its_periods_and_pruning_as_it_goes_gives_the_same() {
        let keep = Retention { last: 2, hourly: 3, daily: 3, weekly: 3 };
        let all: Vec<_> = (MONDAY - 30 * DAY..=MONDAY + DAY + HOUR).step_by(1800).collect();
        let kept = |times: Vec<u64>| {
            let expired = keep.expired(times.clone(), |time| *time);
            times.into_iter().filter(|time| !expired.contains(time)).collect::<Vec<_>>()
        };
        let half = HOUR / 2;
        let expected = [
            MONDAY - 7 * DAY - half,
            MONDAY - half,
            MONDAY + DAY - half,
            MONDAY + DAY + half,
            MONDAY + DAY + HOUR,
        ];
        assert_eq!(kept(all.clone()), expected);
        assert_eq!(
            all.into_iter().fold(Vec::new(), |times, time| kept([times, vec![time]].concat())),
            expected
        );
        assert_eq!(Retention::default().expired(vec![1, 3, 2], |time| *time), [2, 1]);
    }

    #[test]
    fn it_is_due_once_in_each_interval_and_behind_after_two() {
        let state =
            ScheduleState { since: MONDAY, last_snapshot: Some(MONDAY + 5), ..ScheduleState::default() };
        let schedule = Schedule { every: HOUR, keep: Retention::default(), archive: None, state };
        let times = [MONDAY - DAY, MONDAY - 1, MONDAY + HOUR - 1, MONDAY + HOUR];
        assert_eq!(times.map(|now| schedule.is_due(now)), [true, false, false, true]);
        assert_eq!([2, 3].map(|hours| schedule.problem(MONDAY + hours * HOUR).is_some()), [false, true]);
        let state = ScheduleState { last_snapshot: Some(MONDAY + DAY), ..schedule.state.clone() };
        let pushing = Schedule { archive: Some("/backups".into()), state, ..schedule };
        assert_eq!(pushing.problem(MONDAY + DAY).unwrap(), "its archive is 86400 s behind");
    }
}
