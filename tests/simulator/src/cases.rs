//! Faults that seeds have found, as scripts that do not depend on what a seed means.

use std::rc::Rc;
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use hazel_control::Fingerprint;
use hazel_core::{
    IoError, Key, KeyId, Layout, Protection, SECTOR_SIZE, Seal, SealedDevice, Tag, Version, VolumeId,
};
use hazel_link::{Hello, Resume, SessionRefusal, WriterName};
use hazel_nvmf::host::{self, Completion};
use hazel_nvmf::{Command, Payload};
use hazel_remote::Session;
use hazel_store::{Budgets, VolumeSpec};

use crate::anchor::SimAnchor;
use crate::checker::Role;
use crate::disk::SimDisk;
use crate::executor::{Owner, Sim};
use crate::gateway::{HOSTS, MACHINE};
use crate::plan::{Faults, LEAST_ROOM, Plan, VolumePlan, set_span};
use crate::tenant::Tenant;
use crate::world::World;

const SET: u64 = set_span(Layout::Plain);
const VOLUME: VolumeId = VolumeId::from_bytes([0; 16]);
/// Long enough for a checkpoint, and too short for any timer to flush.
const MOMENT: Duration = Duration::from_millis(50);

/// Runs `script` on the smallest disk, with a store that caches one set and checkpoints after every change.
fn play(script: impl AsyncFnOnce(&Rc<World>, Tenant) -> Result<(), IoError> + Copy + 'static) {
    play_with(|_| {}, script);
}

fn play_with(
    amend: impl Fn(&mut Plan),
    script: impl AsyncFnOnce(&Rc<World>, Tenant) -> Result<(), IoError> + Copy + 'static,
) {
    for seed in 0..20 {
        let sim = Rc::new(Sim::new(seed, false));
        let spec = VolumeSpec { id: VOLUME, sectors: 2 * SET, protection: Protection::Freshness };
        let mut plan = Plan {
            one_process: false,
            volumes: vec![VolumePlan { spec, strict: false, windows: vec![0..32, SET..SET + 32] }],
            room: Some(LEAST_ROOM),
            budgets: Budgets { cache: SECTOR_SIZE, pending: 1, gather: None },
            disk_latency: Duration::from_micros(500),
            network_latency: Duration::from_micros(50),
            faults: Faults::default(),
            ..Plan::draw(&sim.random, Layout::Plain)
        };
        amend(&mut plan);
        let world = World::new(sim.clone(), plan);
        world.calm.set(true);
        world.spawn(Owner::Nobody, async move |world| {
            world.format().await;
            world.start_all();
            world.sim.sleep(Duration::from_secs(30)).await;
            let tenant = world.gateway.borrow().as_ref().unwrap().tenant(world, 0).unwrap();
            world.sim.end(script(world, tenant).await.map_err(|error| error.to_string()));
        });
        assert_eq!(sim.run(), Ok(()), "with seed {seed}");
        world.dismantle();
    }
}

#[test]
fn a_read_ends_even_if_the_cache_evicts_its_set_at_once() {
    play(async |world, tenant| {
        tenant.write(0..1).await?;
        world.sim.sleep(MOMENT).await;
        tenant.trim(0..SET).await?;
        world.sim.sleep(MOMENT).await;
        tenant.write(0..1).await?;
        world.sim.sleep(MOMENT).await;
        tenant.read(0..1).await
    });
}

#[test]
fn a_write_waits_for_the_checkpoint_that_frees_its_space() {
    play(async |_, tenant| {
        for first in [0, SET].repeat(5) {
            tenant.write(first..first + 32).await?;
            tenant.trim(first..first + SET).await?;
        }
        Ok(())
    });
}

#[test]
fn an_unprotected_sector_that_a_failed_flush_drops_keeps_its_old_value() {
    // No set fits a region, so none is kept in place.
    let amend = |plan: &mut Plan| {
        (plan.volumes[0].spec.protection, plan.region_blocks) = (Protection::None, 64);
        (plan.budgets.pending, plan.one_process) = (1 << 20, true);
    };
    play_with(amend, async |world, tenant| {
        tenant.write(0..8).await?;
        tenant.flush().await?;
        tenant.write(0..8).await?;
        world.disk.faults.flushes.strike_next();
        let _ = tenant.flush().await;
        world.sim.sleep(Duration::from_secs(2)).await;
        let store =
            world.server.borrow().as_ref().unwrap().serving.get().unwrap().supervisor.store().unwrap();
        let data = store.volume(VOLUME).unwrap().read(0, &mut [Seal::LOST; 8]).await?;
        assert!(data.chunks(SECTOR_SIZE).all(|sector| sector.iter().any(|&byte| byte != 0)));
        Ok(())
    });
}

#[test]
fn the_late_hello_of_a_dead_writer_does_not_depose_its_successor() {
    play(async |world, _| {
        let server = world.server.borrow().clone().unwrap();
        let sessions = &server.serving.get().unwrap().sessions;
        let hello = |id, resume| Hello {
            is_probe: false,
            volume: VOLUME,
            writer: WriterName(id),
            resume,
            hosts: HOSTS,
            shared: false,
        };
        let dead = sessions.arrival();
        let (_, welcome) = sessions.admit(sessions.arrival(), MACHINE, hello(2, None)).await.unwrap();
        assert_eq!(
            sessions.admit(dead, MACHINE, hello(1, None)).await.err(),
            Some(SessionRefusal::Overtaken)
        );
        assert!(
            sessions
                .admit(
                    sessions.arrival(),
                    MACHINE,
                    hello(
                        2,
                        Some(Resume {
                            has_unsent: false,
                            writer: WriterName(2),
                            mark: welcome.mark,
                            salvaged_at: 0
                        })
                    )
                )
                .await
                .is_ok()
        );
        Ok(())
    });
}

#[test]
fn a_repeated_hello_is_not_welcomed_under_a_name_that_was_never_anchored() {
    play(async |world, _| {
        world.end_gateway();
        let server = world.server.borrow().clone().unwrap();
        let sessions = &server.serving.get().unwrap().sessions;
        let admit = async |name, resume| {
            let hello = Hello {
                is_probe: false,
                volume: VOLUME,
                writer: WriterName(name),
                resume,
                hosts: HOSTS,
                shared: false,
            };
            sessions.admit(sessions.arrival(), MACHINE, hello).await.map(|(_, welcome)| welcome.mark)
        };
        let mark = admit(2, None).await.unwrap();
        let resume = Some(Resume { has_unsent: false, writer: WriterName(2), mark, salvaged_at: 0 });
        world.disk.faults.writes.strike_next();
        let answers = futures_lite::future::zip(admit(3, resume), admit(3, resume)).await;
        assert_eq!(answers, (Err(SessionRefusal::Recovering), Err(SessionRefusal::Recovering)));
        Ok(())
    });
}

#[test]
fn an_old_saved_log_does_not_pass_for_the_writes_that_came_after_it() {
    let amend = |plan: &mut Plan| {
        (plan.faults.failing_disk, plan.room, plan.budgets.pending) = (true, None, 1 << 20);
        (plan.resend_budget, plan.lease_size) = (1 << 24, 1000);
    };
    play_with(amend, async |world, tenant| {
        let restart = async || {
            world.start_all();
            while world.gateway.borrow().as_ref().and_then(|it| it.tenant(world, 0)).is_none() {
                world.sim.sleep(MOMENT / 10).await;
            }
            world.gateway.borrow().as_ref().and_then(|it| it.tenant(world, 0)).unwrap()
        };
        tenant.write(0..1).await?;
        world.end_server_and_cut_power();
        world.sim.sleep(Duration::from_secs(30)).await;
        world.end_gateway();

        // The next gateway finds the saved write, and serves although the disk refuses that.
        world.disk.faults.refused.set(Some(Role::Data(0, 0)));
        let tenant = restart().await;
        tenant.write(SET..SET + 32).await?;
        world.end_gateway();
        world.end_server_and_cut_power();
        world.disk.faults.refused.set(None);
        world.saved_logs[0].restore_any();
        restart().await.read(SET..SET + 32).await
    });
}

/// A queue straight into a session, whose commands take `delay` to get there.
struct Delayed {
    world: Rc<World>,
    session: Session<SimDisk, SimAnchor>,
    queue: hazel_link::Server,
    delay: Duration,
}

impl hazel_link::Transport for Delayed {
    async fn submit(
        &self,
        command: Command,
        payload: Payload<SharedBuf>,
        _: usize,
    ) -> Result<Completion, host::Error> {
        let copy = |it: &Payload<SharedBuf>| Payload {
            data: Buf::copy_from(&it.data),
            metadata: Buf::copy_from(&it.metadata),
        };
        self.world.sim.sleep(self.delay).await;
        let reply = self.session.execute(&self.queue, &command, copy(&payload)).await.unwrap();
        Ok(Completion { status: reply.status, result: reply.result, payload: copy(&reply.payload) })
    }
}

#[test]
fn a_held_up_change_to_a_shared_volume_lands_before_a_newer_one_or_not_at_all() {
    play(async |world, _| {
        world.end_gateway();
        let (server, secret) = (world.server.borrow().clone().unwrap(), Key::from_bytes(&[1; 32]));
        let sessions = &server.serving.get().unwrap().sessions;
        let join = async |number: u8, delay| {
            let hello = Hello {
                is_probe: false,
                volume: VOLUME,
                writer: WriterName(number.into()),
                resume: None,
                hosts: HOSTS,
                shared: true,
            };
            let (session, _) =
                sessions.admit(sessions.arrival(), Fingerprint([number; 32]), hello).await.unwrap();
            let queue = hazel_link::Server::new(&secret, 1);
            hazel_link::Client::new(Delayed { world: world.clone(), session, queue, delay }, &secret, 1)
        };
        let seal =
            |counter| [Seal::new(Version { generation: 0, key_id: KeyId(1), counter }, Tag::default())];
        let data = || Buf::zeroed(SECTOR_SIZE).freeze();
        for (step, is_trim) in (0..20).zip([false, true].into_iter().cycle()) {
            let held_up = Duration::from_micros(world.sim.random.within(0..4000));
            let (old, new) = (join(2, held_up).await, join(3, Duration::from_millis(1)).await);
            let given_up = async {
                if is_trim { old.deallocate(0..1).await } else { old.write(0, data(), &seal(2 * step)).await }
            };
            let newer = async {
                match new.write(0, data(), &seal(2 * step + 1)).await {
                    Err(IoError::Conflict) => new.write_in(1, 0, data(), &seal(2 * step + 1)).await,
                    outcome => outcome,
                }
            };
            let (given_up, newer) = futures_lite::future::zip(given_up, newer).await;
            assert!(matches!((given_up, newer), (Ok(()) | Err(IoError::Conflict), Ok(()))));
            let mut found = [Seal::LOST];
            new.read(0, &mut found).await?;
            if found != seal(2 * step + 1) {
                world.sim.fail(format!("a change that was held up for {held_up:?} has landed late"));
            }
        }
        Ok(())
    });
}
