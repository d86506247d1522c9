//! No nonce repeats, whatever happens to the brokers and their store.

use std::{env, fs};

use futures_lite::future::block_on;
use hazel_control::etcd::{Client, Operation};
use hazel_control::{Broker, Role};
use hazel_core::VolumeKeys;
use hazel_kbs::{Attachments, Backup, Restored};
use hazel_service::Address;
use hazel_tests::Port;

use crate::deployment::{Deployment, copy_over};
use crate::etcd::Cluster;
use crate::process::Process;
use crate::writers::Writers;

/// A broker with small leases, which comes back at the same address.
struct Seat<'a> {
    deployment: &'a Deployment,
    port: Port,
    config: String,
    process: Option<Process>,
}

impl<'a> Seat<'a> {
    fn new(deployment: &'a Deployment, called: &str) -> Self {
        let port = Port::free();
        let config = deployment.add_broker(called, port.address().into());
        deployment.edit(&config, "store =", "lease_size = 16\nstore =");
        let mut this = Self { deployment, port, config, process: None };
        this.start();
        this
    }

    fn address(&self) -> Address {
        self.port.address().into()
    }

    fn kill(&mut self) {
        self.process = None;
    }

    fn start(&mut self) {
        self.process.insert(Process(self.deployment.command_for(&self.config).spawn().unwrap())).ready();
    }

    /// A nonce is harmless under another key, so the tests would prove nothing if this changed.
    fn keys(&self) -> (u64, VolumeKeys) {
        let broker = Broker::remote(&[self.address()], &self.deployment.identity(Role::Local)).unwrap();
        block_on(broker.volume_keys(self.deployment.volume)).unwrap()
    }
}

fn back_up(deployment: &Deployment) -> Backup {
    let file = deployment.path("backup");
    Backup::create(&deployment.settings(), Attachments::new(), &file, "passphrase", false).unwrap();
    Backup::read(&file, "passphrase").unwrap()
}

fn restore(deployment: &Deployment, backup: &Backup) {
    let restored = backup.restore(&deployment.settings(), false).unwrap();
    assert_eq!(restored, Restored::Written { old_catalog: None, new_key: None });
}

#[test]
fn none_repeats_on_sled_through_kills_an_older_copy_and_a_restore() {
    let deployment = Deployment::new();
    let (store, older, mut seat) =
        (deployment.path("kbs"), deployment.path("older"), Seat::new(&deployment, "only"));
    let (keys, backup) = (seat.keys(), back_up(&deployment));
    let while_dead: [&dyn Fn(); 6] = [
        &|| copy_over(&store, &older),
        &|| {},
        &|| copy_over(&older, &store),
        &|| copy_over(&older, &store),
        &|| {
            fs::remove_dir_all(&store).unwrap();
            restore(&deployment, &backup);
        },
        &|| copy_over(&older, &store),
    ];
    let ledger = Writers::during(&deployment, &[seat.address()], |writers| {
        for event in while_dead {
            seat.kill();
            event();
            seat.start();
            writers.make_progress();
        }
    });
    assert_eq!((ledger.key_ids(), seat.keys()), (while_dead.len() + 1, keys));
}

#[test]
fn none_repeats_on_etcd_while_each_broker_and_each_member_is_lost() {
    let mut cluster = Cluster::start(&env::temp_dir(), 3);
    let deployment = Deployment::inside(&env::temp_dir(), Some(cluster.config()));
    let mut seats = ["first", "second"].map(|called| Seat::new(&deployment, called));
    let keys = seats[0].keys();
    let ledger = Writers::during(&deployment, &seats.each_ref().map(Seat::address), |writers| {
        // One of them is the leader when its turn comes.
        for member in 0..3 {
            cluster.kill(member);
            seats[member % 2].kill();
            writers.make_progress();
            seats[member % 2].start();
            cluster.revive();
        }
    });
    assert!(ledger.key_ids() >= 4, "the clients did not fail over");
    assert_eq!(seats.each_ref().map(Seat::keys), [keys.clone(), keys]);
}

#[test]
fn none_repeats_on_etcd_through_an_older_copy_and_a_restore() {
    let mut cluster = Cluster::start(&env::temp_dir(), 1);
    let deployment = Deployment::inside(&env::temp_dir(), Some(cluster.config()));
    let mut seats = ["first", "second"].map(|called| Seat::new(&deployment, called));
    let (keys, backup, older) = (seats[0].keys(), back_up(&deployment), deployment.path("older"));
    let ledger = Writers::during(&deployment, &seats.each_ref().map(Seat::address), |writers| {
        cluster.while_down(|data| copy_over(data, &older));
        writers.make_progress();
        cluster.while_down(|data| copy_over(&older, data));
        writers.make_progress();

        seats.iter_mut().for_each(Seat::kill);
        cluster.while_down(|data| copy_over(&older, data));
        seats.iter_mut().for_each(Seat::start);
        writers.make_progress();

        let everything = vec![Operation::Delete(String::new(), "~".into())];
        Client::new(&cluster.config()).unwrap().transact(None, everything).unwrap();
        restore(&deployment, &backup);
        writers.make_progress();
        seats.iter_mut().for_each(Seat::kill);
        seats.iter_mut().for_each(Seat::start);
        writers.make_progress();
    });
    assert!(ledger.key_ids() >= 4, "not every start was used");
    // A restored catalog gives out no key before the disk has been heard.
    let server = Broker::remote(&[seats[0].address()], &deployment.identity(Role::Remote)).unwrap();
    block_on(server.check_label(deployment.device, Default::default(), vec![deployment.volume])).unwrap();
    assert_eq!(seats.each_ref().map(Seat::keys), [keys.clone(), keys]);
}
