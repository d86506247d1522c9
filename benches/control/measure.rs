//! The two measurements.

use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use hazel_catalog::{Attachment, Change, View};
use hazel_control::Broker;
use serde::Serialize;

use crate::Outcome;
use crate::site::Site;

const STEPS: [&str; 5] = ["The tenant's change", "The gateway's view", "Keys", "First lease", "All four"];

#[derive(Serialize)]
pub(crate) struct Step {
    pub(crate) name: &'static str,
    pub(crate) median_ms: f64,
    pub(crate) p99_ms: f64,
}

/// The broker's part of an attach, each time of another volume.
pub(crate) fn attach(site: &Site, rounds: u16) -> Outcome<Vec<Step>> {
    let (tenant, gateway) = (site.connect(&site.tenant)?, site.connect(&site.gateway)?);
    let mut samples = STEPS.map(|_| Vec::new());
    let mut view = None::<View>;
    let mut follow = || -> Outcome<View> {
        let update = block_on(gateway.view_update(view.as_ref().map(|view| view.revision)))?;
        view = update.ok_or("the view has not changed")?.apply_to(view.as_ref());
        Ok(view.clone().ok_or("an update does not fit the view")?)
    };
    follow()?;
    for &volume in site.volumes.iter().cycle().take(rounds.into()) {
        let attachment = Attachment::new(site.gateway.public_key().fingerprint(), false, Vec::new());
        let (detach, start) = (Change::Detach { volume, attachment: attachment.id }, Instant::now());
        block_on(tenant.apply([Change::Attach { volume, attachment, takeover: false }]))?;
        let changed = Instant::now();
        let domain = follow()?.volume(volume).ok_or("the view lacks the volume")?.key_domain;
        let seen = Instant::now();
        block_on(gateway.volume_keys(volume))?;
        let keyed = Instant::now();
        let lease = block_on(gateway.lease(domain))?;
        let times = [changed - start, seen - changed, keyed - seen, keyed.elapsed(), start.elapsed()];
        samples.iter_mut().zip(times).for_each(|(samples, time)| samples.push(time));
        block_on(gateway.return_lease(lease))?;
        block_on(tenant.apply([detach]))?;
    }
    let summary = |(name, mut times): (_, Vec<Duration>)| {
        times.sort();
        let percentile =
            |percent: usize| times[(times.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3;
        Step { name, median_ms: percentile(50), p99_ms: percentile(99) }
    };
    Ok(STEPS.into_iter().zip(samples).map(summary).collect())
}

/// Each client has a connection of its own, and asks for one random device after another. None returns a lease.
pub(crate) fn leases_a_second(site: &Site, clients: u8, length: Duration) -> Outcome<f64> {
    let brokers = (0..clients).map(|_| site.connect(&site.gateway)).collect::<Outcome<Vec<_>>>()?;
    let start = Instant::now();
    let take = |broker: &Broker| -> Outcome<u32> {
        let mut count = 0;
        while start.elapsed() < length {
            block_on(
                broker.lease(hazel_core::KeyDomain::of(site.devices[fastrand::usize(..site.devices.len())])),
            )?;
            count += 1;
        }
        Ok(count)
    };
    let total = thread::scope(|scope| {
        let threads: Vec<_> = brokers.iter().map(|broker| scope.spawn(|| take(broker))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no client panics")).sum::<Outcome<u32>>()
    })?;
    Ok(f64::from(total) / start.elapsed().as_secs_f64())
}
