//! Brokers on one etcd cluster have one catalog.

use std::collections::BTreeSet;
use std::{env, thread};

use futures_lite::future::block_on;
use hazel_catalog::Change;
use hazel_control::etcd::Client;
use hazel_control::{Broker, BrokerError, Role};
use hazel_core::{DeviceId, VolumeId};
use hazel_service::Address;

use crate::deployment::{Deployment, copy_over, create_volume, name};
use crate::etcd::Cluster;
use crate::process::Process;
use crate::served::assert_denied;

struct Pair {
    addresses: [Address; 2],
    _processes: [Process; 2],
    deployment: Deployment,
    cluster: Cluster,
}

impl Pair {
    fn start() -> Self {
        let cluster = Cluster::start(&env::temp_dir(), 1);
        let deployment = Deployment::inside(&env::temp_dir(), Some(cluster.config()));
        let configs = ["kbs.toml".into(), deployment.add_broker("second", "127.0.0.1:0".parse().unwrap())];
        let mut processes = configs.map(|config| Process(deployment.command_for(&config).spawn().unwrap()));
        Self {
            addresses: processes.each_mut().map(Process::ready),
            _processes: processes,
            deployment,
            cluster,
        }
    }

    fn clients(&self, role: Role) -> [Broker; 2] {
        self.addresses
            .clone()
            .map(|address| Broker::remote(&[address], &self.deployment.identity(role)).unwrap())
    }
}

fn volumes(broker: &Broker) -> BTreeSet<VolumeId> {
    block_on(broker.view()).unwrap().volumes.iter().map(|volume| volume.id).collect()
}

#[test]
fn changes_that_race_through_two_brokers_are_all_kept() {
    let pair = Pair::start();
    let (tenants, ids) =
        (pair.clients(Role::Tenant), [(); 2].map(|()| [(); 12].map(|()| VolumeId::random())));
    thread::scope(|scope| {
        for (tenant, ids) in tenants.iter().zip(ids) {
            scope.spawn(move || {
                ids.map(|id| block_on(tenant.apply([create_volume(id, &id.to_string())])).unwrap())
            });
        }
    });
    let all: BTreeSet<_> = ids.into_iter().flatten().chain([pair.deployment.volume]).collect();
    assert_eq!(tenants.each_ref().map(volumes), [all.clone(), all]);
}

/// The slower broker has sealed a catalog that still has the key, and then finds nothing left to do.
#[test]
fn a_deletion_that_races_with_another_change_leaves_no_second_catalog() {
    let pair = Pair::start();
    let (tenants, cluster) = (pair.clients(Role::Tenant), Client::new(&pair.cluster.config()).unwrap());
    for _ in 0..20 {
        let volume = VolumeId::random();
        block_on(tenants[0].apply([create_volume(volume, "doomed")])).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| block_on(tenants[0].apply([Change::DeleteVolume { volume }])).unwrap());
            let grown = block_on(tenants[1].apply([Change::GrowVolume { volume, size: 1 << 40 }]));
            assert!(matches!(grown, Ok(()) | Err(BrokerError::Refused(_))), "{grown:?}");
        });
        assert_eq!(cluster.range("catalog/", "catalog0", 0).unwrap().len(), 1);
    }
}

#[test]
fn a_revocation_at_one_broker_holds_at_the_others_next_call() {
    let pair = Pair::start();
    let ([admin, _], [_, gateway]) = (pair.clients(Role::Admin), pair.clients(Role::Local));
    block_on(gateway.volume_keys(pair.deployment.volume)).unwrap();
    block_on(admin.apply([Change::RevokeMachine { name: name("local") }])).unwrap();
    assert_denied(gateway.volume_keys(pair.deployment.volume), "is revoked");
}

#[test]
fn a_catalog_larger_than_etcds_limit_reaches_the_other_broker() {
    let pair = Pair::start();
    let [first, second] = pair.clients(Role::Remote);
    for _ in 0..2 {
        let add = |id: DeviceId| Change::AddDevice {
            id,
            name: Some(name(&format!("{id:>255}", id = id.to_string()))),
        };
        block_on(first.apply((0..2500).map(|_| add(DeviceId::random())).collect::<Vec<_>>())).unwrap();
    }
    assert_eq!(block_on(second.view()).unwrap().devices.len(), 5001);
}

/// The two changes take the same number of writes, so etcd gives them the same revision.
#[test]
fn an_idle_broker_notices_that_the_cluster_went_back_and_took_another_way() {
    let mut pair = Pair::start();
    let ([first, second], older) = (pair.clients(Role::Tenant), pair.deployment.path("older"));
    let [undone, kept] = [(); 2].map(|()| VolumeId::random());
    pair.cluster.while_down(|data| copy_over(data, &older));
    block_on(first.apply([create_volume(undone, "undone")])).unwrap();
    pair.cluster.while_down(|data| copy_over(&older, data));
    block_on(second.apply([create_volume(kept, "kept")])).unwrap();
    assert_eq!(volumes(&first), [pair.deployment.volume, kept].into());
}
