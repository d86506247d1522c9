//! Brokers on one etcd cluster have one catalog.

use std::collections::BTreeSet;
use std::{env, thread};

use futures_lite::future::block_on;
use hazel_catalog::Change;
use hazel_control::etcd::Client;
use hazel_control::{Broker, BrokerError, Role};
use hazel_core::{DeviceId, VolumeId};
use hazel_service::Address;

use crate::deployment::{Deployment, attach, copy_over, create_volume, name};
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
        let pieces = cluster.range("catalog/", "catalog0", 0).unwrap();
        assert_eq!(BTreeSet::from_iter(pieces.iter().map(|piece| piece.key.split('/').nth(1))).len(), 1);
    }
}

#[test]
fn a_change_writes_only_its_own_records_and_a_deleted_key_is_erased() {
    let pair = Pair::start();
    let ([first, second], cluster) =
        (pair.clients(Role::Tenant), Client::new(&pair.cluster.config()).unwrap());
    let ids = [(); 200].map(|()| VolumeId::random());
    block_on(first.apply(ids.map(|id| create_volume(id, &id.to_string())))).unwrap();
    let log = || {
        cluster
            .range("catalog/", "catalog0", 0)
            .unwrap()
            .into_iter()
            .flat_map(|it| it.value)
            .collect::<Vec<_>>()
    };
    let before = log();
    block_on(second.apply([Change::DeleteVolume { volume: ids[0] }])).unwrap();
    let after = log();
    assert!(
        (1..8192).contains(&(after.len() - before.len())),
        "{} bytes, then {}",
        before.len(),
        after.len()
    );
    let changed: Vec<_> = before.iter().zip(&after).filter(|(old, new)| old != new).collect();
    assert!((100..400).contains(&changed.len()) && changed.iter().all(|(_, new)| **new == 0), "{changed:?}");
    assert_eq!(volumes(&first).len(), 200);
}

#[test]
fn a_gateway_hears_through_any_broker_of_its_own_changes_and_gets_only_those() {
    let pair = Pair::start();
    let ([tenant, _], [_, gateway]) = (pair.clients(Role::Tenant), pair.clients(Role::Local));
    let known = block_on(gateway.view_update(None)).unwrap().unwrap().apply_to(None).unwrap();
    let [other, own] = [(); 2].map(|()| VolumeId::random());
    thread::scope(|scope| {
        let waiting = scope.spawn(|| {
            block_on(gateway.await_change(known.revision)).unwrap();
            block_on(gateway.view_update(Some(known.revision))).unwrap().unwrap()
        });
        block_on(tenant.apply([create_volume(other, "other")])).unwrap();
        // Long enough for the second broker to have seen that.
        thread::sleep(std::time::Duration::from_millis(1500));
        block_on(
            tenant.apply([create_volume(own, "own"), attach(own, &pair.deployment.identity(Role::Local))]),
        )
        .unwrap();
        let update = waiting.join().unwrap();
        assert_eq!(
            Vec::from_iter(update.volumes.iter().map(|(_, row)| row.as_ref().map(|it| it.id))),
            [Some(own)]
        );
        assert_eq!(update.apply_to(Some(&known)), block_on(gateway.view()).ok());
    });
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
