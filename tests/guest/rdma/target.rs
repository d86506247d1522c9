//! Hazel's host against Hazel's target, in one process.

use std::collections::BTreeMap;
use std::sync::Arc;

use hazel_buf::{Arena, Buf};
use hazel_nvmf::host::{Controller, Error, Options};
use hazel_nvmf::target::{
    Access, ControllerHandle, Handler, Limits, Listener, Namespace, Reply, Service, Session, Target,
};
use hazel_nvmf::{Command, Nqn, Payload, Status, Uuid, opcode};
use hazel_rt::{Workers, sleep};
use hazel_tests::{SECTOR, TIME_LIMIT};
use parking_lot::Mutex;

use super::{IPS, endpoint, objects, options, run, write_and_read_back};

/// Keeps each write by its first block.
#[derive(Clone, Default)]
struct Ram(Arc<Mutex<BTreeMap<u64, [Vec<u8>; 2]>>>);

impl Service for Ram {
    type Session = Self;

    fn open_session(&self, _: ControllerHandle) -> Result<Self, Status> {
        Ok(self.clone())
    }
}

impl Session for Ram {
    type Handler = Self;

    fn open_queue(self: &Arc<Self>, _: u16) -> Result<Self, Status> {
        Ok(Self::clone(self))
    }
}

impl Handler for Ram {
    async fn execute(&self, command: &Command, payload: Payload) -> Reply {
        let (mut writes, mut reply) = (self.0.lock(), Reply::from(Status::SUCCESS));
        match command.opcode() {
            opcode::WRITE => {
                drop(writes.insert(command.lba(), [payload.data.to_vec(), payload.metadata.to_vec()]))
            }
            opcode::READ => {
                let [data, metadata] = writes[&command.lba()].each_ref().map(|bytes| Buf::copy_from(bytes));
                reply.payload = Payload { data, metadata }.freeze();
            }
            _ => {}
        }
        reply
    }
}

struct Fixture {
    target: Target,
    port: u16,
    _workers: Workers,
}

impl Fixture {
    fn new(limits: Limits) -> Self {
        let workers = Workers::start("target", 1).expect("a worker");
        let limits =
            Limits { handshake_time: TIME_LIMIT, receive_time: TIME_LIMIT, send_time: TIME_LIMIT, ..limits };
        let target = Target::new(limits, workers.handles()).expect("a target");
        let listener = Listener::rdma(([0; 4], 0).into()).expect("a port");
        let port = target.listen(listener).expect("a listener").port();
        Self { target, port, _workers: workers }
    }

    fn serve(&self, metadata_size: u16) -> Nqn {
        let uuid = Uuid::new_v4();
        let subsystem =
            self.target.add_subsystem(Nqn::from_uuid(uuid), Access::ANY_HOST).expect("a new name");
        subsystem
            .serve(Namespace { uuid, blocks: 1 << 10, metadata_size }, Ram::default())
            .expect("a namespace");
        subsystem.nqn().clone()
    }
}

#[test]
#[ignore = "it runs in the guest"]
fn data_moves_with_metadata_through_the_arena_and_past_its_end() {
    let (fixture, arena) = (Fixture::new(Limits::default()), Arena::reserve());
    let exercise = async |metadata_size, memory_windows| {
        let options = Options { memory_windows, queue_depth: 16, ..options(fixture.serve(metadata_size)) };
        let controller = Controller::connect(endpoint(IPS[0], fixture.port), options).await.unwrap();
        write_and_read_back(&controller.ticket().open(1).await.unwrap(), 7).await;
    };
    run(async {
        exercise(64, true).await;
        exercise(0, false).await;
        let exhaust =
            |len| std::iter::repeat_with(move || Buf::recycled(len)).take_while(|buf| arena.contains(buf));
        let _hoard: Vec<_> = exhaust(32 * SECTOR).chain(exhaust(4 * SECTOR)).collect();
        exercise(0, true).await;
        fixture.target.shutdown().await;
    });
}

#[test]
#[ignore = "it runs in the guest"]
fn each_peer_has_its_own_domain_and_limit_and_refusals_are_logged() {
    let log = "/run/refusals";
    tracing_subscriber::fmt().with_ansi(false).with_writer(std::fs::File::create(log).unwrap()).init();
    let fixture = Fixture::new(Limits { rdma_connections_per_peer: 2, ..Limits::default() });
    let connect = async |ip| {
        Controller::connect(endpoint(ip, fixture.port), options(Options::discovery().subsystem)).await
    };
    let domains = || objects("pd", std::process::id());
    run(async {
        let first = connect(IPS[0]).await.unwrap();
        let with_one_peer = domains();
        let _second = connect(IPS[0]).await.unwrap();
        assert_eq!(domains(), with_one_peer);
        for _ in 0..2 {
            let refusal = connect(IPS[0]).await.err().unwrap();
            assert!(matches!(refusal, Error::Rejected(reason) if reason.contains("no room")), "{refusal}");
        }
        let _other = connect(IPS[1]).await.unwrap();
        assert_eq!(domains(), with_one_peer + 2, "one for each end");

        drop(first);
        while connect(IPS[0]).await.is_err() {
            sleep(TIME_LIMIT / 1000).await;
        }
    });
    let log = std::fs::read_to_string(log).unwrap();
    let line = log.lines().find(|line| line.contains("(2 so far): this peer has 2 open already"));
    assert!(line.is_some_and(|line| line.contains("peer=192.0.2.1:")), "{log}");
}
