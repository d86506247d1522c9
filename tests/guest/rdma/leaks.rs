//! Connections that come and go leave nothing behind, in `hazel-remote` or in the host.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use hazel_core::{Seal, SealedDevice};
use hazel_link::Client;
use hazel_nvmf::host::{Controller, Options};
use hazel_rt::sleep;
use hazel_tests::TIME_LIMIT;

use super::link::{session, subsystem, variable};
use super::{IPS, endpoint, objects, options, run};

/// Queue pairs, registrations, completion queues, domains, endpoints and descriptors.
fn held(pid: u32) -> [usize; 6] {
    let [qp, mr, cq, pd, id] = ["qp", "mr", "cq", "pd", "cm_id"].map(|kind| objects(kind, pid));
    [qp, mr, cq, pd, id, std::fs::read_dir(format!("/proc/{pid}/fd")).expect("the process lives").count()]
}

/// Waits until the two processes hold no connection, and returns what they do hold.
async fn at_rest(expected: Option<[[usize; 6]; 2]>) -> [[usize; 6]; 2] {
    let (deadline, mut last) = (Instant::now() + TIME_LIMIT, None);
    loop {
        sleep(Duration::from_millis(200)).await;
        let now = [variable("REMOTE_PID"), std::process::id()].map(held);
        if now.iter().all(|held| held[..2] == [0, 0]) && expected.or(last) == Some(now) {
            return now;
        }
        assert!(Instant::now() < deadline, "{now:?} is held, and {expected:?} was before");
        last = Some(now);
    }
}

/// Connects twice, and drops both connections with a read in flight.
async fn abandon_a_read() {
    let (controller, secret) = session().await.expect("a session");
    let client = Client::new(controller.ticket().open(1).await.expect("a queue"), &secret, 1);
    client.read(0, &mut [Seal::LOST; 2]).await.expect("a read");
    let _ = hazel_rt::timeout(Duration::ZERO, client.read(0, &mut [Seal::LOST; 32])).await;
}

#[test]
#[ignore = "it runs in the guest"]
fn a_thousand_connections_leak_nothing() {
    let connect = async |ip, memory_windows| {
        Controller::connect(endpoint(ip, 4421), Options { memory_windows, ..options(subsystem()) })
            .await
            .unwrap()
    };
    run(async {
        // The library keeps the device open from its first use on.
        let controller = connect(IPS[0], true).await;
        let in_use = held(variable("REMOTE_PID"));
        assert!(in_use.iter().all(|&count| count > 0), "nothing is being counted: {in_use:?}");
        drop(controller);
        abandon_a_read().await;
        let before = at_rest(None).await;

        for _ in 0..20 {
            abandon_a_read().await;
            for _ in 0..12 {
                let ways = [(IPS[0], true), (IPS[0], false), (IPS[1], true), (IPS[1], false)];
                let mut controllers = join_all(ways.map(|(ip, windows)| connect(ip, windows))).await;
                controllers.swap_remove(0).shutdown().await.unwrap();
            }
        }
        at_rest(Some(before)).await;
    });
}
