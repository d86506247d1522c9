//! Shows the broker how far an anchor has come, so that a server which is restored whole is found out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use hazel_catalog::Settings;
use hazel_control::{AnchorMark, Broker, Occasion};
use hazel_core::{DeviceId, Protection};
use tokio::sync::{Notify, watch};

use crate::anchor_file::AnchorFile;

const INTERVAL: Duration = Duration::from_secs(1);
/// An anchor that stands still is shown this seldom, for a broker that has lost its records.
const IDLE_INTERVALS: u32 = 30;

/// How far the broker may be behind a flush that is answered.
const GREATEST_LAG: Duration = Duration::from_secs(2);

/// How much of an anchor's past the broker knows.
#[derive(Default)]
pub(crate) struct Witnessed {
    /// It has seen all that the anchor held at this time.
    until: watch::Sender<Option<Instant>>,
    wanted: Notify,
}

/// Holds back the answers to one volume's flushes.
#[derive(Clone)]
pub(crate) struct WitnessWait {
    witnessed: Arc<Witnessed>,
    lag: Duration,
}

impl WitnessWait {
    /// `None` for a volume that is not promised to be fresh.
    pub(crate) fn new(witnessed: Arc<Witnessed>, settings: Settings) -> Option<Self> {
        let lag = if settings.strict { Duration::ZERO } else { GREATEST_LAG };
        (settings.protection == Protection::Freshness).then_some(Self { witnessed, lag })
    }

    /// Call it once the flush is in the anchor.
    pub(crate) async fn after_flush(&self) {
        let now = Instant::now();
        let is_near = |until: &Option<Instant>| until.is_some_and(|until| until + self.lag >= now);
        let mut until = self.witnessed.until.subscribe();
        if !is_near(&until.borrow()) {
            self.witnessed.wanted.notify_one();
            drop(until.wait_for(is_near).await);
        }
    }
}

/// The broker has seen a later anchor.
#[derive(Debug, thiserror::Error)]
#[error("it was restored to an older copy, anchor and all: it is at {own}, but the broker has seen {seen}")]
pub(crate) struct WentBack {
    own: AnchorMark,
    seen: AnchorMark,
}

pub(crate) struct Witness<'a> {
    pub(crate) broker: &'a Broker,
    pub(crate) device: DeviceId,
    pub(crate) anchor: &'a AnchorFile,
}

/// The outer error is final. The inner one says why the broker has not taken note.
type Shown<T> = Result<Result<T, String>, WentBack>;

impl Witness<'_> {
    async fn show(&self, occasion: Occasion, own: AnchorMark) -> Shown<u64> {
        match self.broker.witness(self.device, occasion, own).await {
            Ok(known) if known.newest > own => Err(WentBack { own, seen: known.newest }),
            answer => Ok(answer.map(|known| known.run).map_err(|error| error.to_string())),
        }
    }

    /// Asks for a new run. It writes nothing.
    pub(crate) async fn start(&self) -> Shown<()> {
        self.anchor.set_run(None);
        Ok(self.show(Occasion::Start, self.anchor.mark()).await?.map(|run| self.anchor.set_run(Some(run))))
    }

    /// Says how far the run has come, and returns that.
    pub(crate) async fn report(&self) -> Shown<AnchorMark> {
        loop {
            if let Some(run) = self.anchor.run() {
                if self.anchor.mark().run != run
                    && let Err(error) = self.anchor.rewrite().await
                {
                    return Ok(Err(format!("cannot write the anchor: {error}")));
                }
                let mark = self.anchor.mark();
                match self.show(Occasion::Progress, mark).await? {
                    Ok(counted) if counted != run => {}
                    answer => return Ok(answer.map(|_| mark)),
                }
            }
            if let Err(cause) = self.start().await? {
                return Ok(Err(cause));
            }
        }
    }

    /// Reports for as long as the broker agrees.
    pub(crate) async fn keep_reporting(
        &self,
        witnessed: &Witnessed,
        note: impl Fn(Option<String>),
    ) -> WentBack {
        loop {
            let began = Instant::now();
            let reported = match self.report().await {
                Ok(reported) => reported,
                Err(went_back) => return went_back,
            };
            note(reported.clone().err());
            if reported.is_ok() {
                witnessed.until.send_replace(Some(began));
            }
            let due = async {
                for _ in 0..IDLE_INTERVALS {
                    hazel_rt::sleep(INTERVAL).await;
                    if reported != Ok(self.anchor.mark()) {
                        break;
                    }
                }
            };
            or(due, witnessed.wanted.notified()).await;
        }
    }
}
