//! The raw level: metadata, vendor commands and the security tunnel.

use std::sync::Arc;

use hazel_buf::{Buf, SharedBuf};
use hazel_nvmf::host::Error;
use hazel_nvmf::target::{Access, BLOCK_SIZE, ControllerHandle, Handler, Limits, Reply, Service, Session};
use hazel_nvmf::{Command, Digests, Payload, RetryDelay, Status, opcode};
use parking_lot::Mutex;

use crate::support::*;

const FAIL: u8 = 0x80;
const PUT: u8 = 0x81;
const GET: u8 = 0x82;
const END: u8 = 0x84;

/// Gives back whatever it was given last. Each session holds a count of the `Arc`.
struct Mirror(Arc<()>);

struct MirrorSession {
    controller: ControllerHandle,
    kept: Mutex<Payload<SharedBuf>>,
    _alive: Arc<()>,
}

struct MirrorQueue(Arc<MirrorSession>, u16);

impl Service for Mirror {
    type Session = MirrorSession;

    fn open_session(&self, controller: ControllerHandle) -> Result<MirrorSession, Status> {
        Ok(MirrorSession { controller, kept: Mutex::default(), _alive: self.0.clone() })
    }
}

impl Session for MirrorSession {
    type Handler = MirrorQueue;

    fn open_queue(self: &Arc<Self>, queue_id: u16) -> Result<MirrorQueue, Status> {
        Ok(MirrorQueue(self.clone(), queue_id))
    }

    async fn security_send(&self, _: &Command, data: Buf) -> Result<(), Status> {
        *self.kept.lock() = data.into();
        Ok(())
    }

    async fn security_receive(&self, command: &Command, _: usize) -> Result<Buf, Status> {
        if command.dword(10) >> 24 == 0 {
            self.controller.ended().await;
        }
        Ok(Buf::copy_from(&self.kept.lock().data))
    }
}

impl Handler for MirrorQueue {
    async fn execute(&self, command: &Command, payload: Payload) -> Reply {
        let reply = match command.opcode() {
            opcode::WRITE | PUT => {
                assert!(payload.data.as_ptr().addr().is_multiple_of(BLOCK_SIZE));
                *self.0.kept.lock() = payload.freeze();
                Status::SUCCESS.into()
            }
            opcode::READ | GET => Reply::data(self.0.kept.lock().clone()),
            END => {
                self.0.controller.end();
                Status::ACCESS_DENIED.into()
            }
            _ => Reply::from(Status::NOT_READY.retry_after(RetryDelay::Medium)),
        };
        reply.with_result(command.qword(2) ^ command.qword(4) ^ command.qword(14) ^ u64::from(self.1))
    }
}

fn mirror(limits: Limits) -> (Fixture, Arc<()>) {
    let (mut fixture, alive) = (Fixture::new(limits), Arc::new(()));
    let subsystem = fixture.target.add_subsystem(nqn("mirror"), Access::ANY_HOST).expect("a new name");
    subsystem.serve(namespace(64), Mirror(alive.clone())).expect("a valid namespace");
    fixture.options.subsystem = nqn("mirror");
    fixture.options.digests = Digests::ALL;
    fixture.options.io_queues = 2;
    (fixture, alive)
}

#[test]
fn metadata_travels_with_its_blocks() {
    for in_capsule_bytes in [0, 128 << 10] {
        let (fixture, _) = mirror(Limits { in_capsule_bytes, ..Limits::default() });
        run(async {
            let (controller, queue) = fixture.open().await;
            assert_eq!(
                (controller.namespace().metadata_size, controller.namespace().transfer_blocks),
                (64, 32)
            );
            for count in [1u32, 7, 32] {
                let (len, metadata_len) = (count as usize * BLOCK_SIZE, count as usize * 64);
                let sent = Payload { data: pattern(1, len), metadata: pattern(2, metadata_len) }.freeze();
                queue.write(0, sent.clone(), false).await.unwrap();
                let read = Command::new(opcode::READ, 1).with_blocks(0, count);
                let got = queue.submit(read, Payload::default(), len).await.unwrap().payload;
                assert!(*got.data == *sent.data && *got.metadata == *sent.metadata);
            }
            assert_eq!(refusal(queue.read(0, 1).await), Status::INTERNAL_ERROR);
            assert!(matches!(
                queue.write(0, pattern(0, BLOCK_SIZE), false).await,
                Err(Error::InvalidRequest(_))
            ));
        });
    }
}

#[test]
fn vendor_commands_carry_their_dwords_data_and_result() {
    let (fixture, _) = mirror(Limits::default());
    run(async {
        let controller = fixture.connect().await.unwrap();
        let queue = controller.ticket().open(2).await.unwrap();
        let command =
            |opcode| Command::new(opcode, 9).with_qword(2, 1 << 60).with_qword(4, 1 << 40).with_qword(14, 16);
        let result = 1 << 60 | 1 << 40 | 16 | 2;

        let failed = queue.submit(command(FAIL), Payload::default(), 0).await.unwrap();
        assert_eq!((failed.status.bits(), failed.result), (0x1082, result));
        queue.submit(command(PUT), Buf::copy_from(b"hello").into(), 0).await.unwrap();
        let got = queue.submit(command(GET), Payload::default(), 8).await.unwrap();
        assert_eq!((&*got.payload.data, got.result), (&b"hello\0\0\0"[..], result));
    });
}

#[test]
fn the_security_tunnel_reaches_the_session() {
    let (fixture, _) = mirror(Limits::default());
    run(async {
        let controller = fixture.connect().await.unwrap();
        for len in [3, 8192] {
            controller.security_send(0xf0, 1, &pattern(5, len)).await.unwrap();
            assert!(*controller.security_receive(0xf0, 1, 8192).await.unwrap() == *pattern(5, len));
        }
        assert_eq!(refusal(controller.security_receive(0xf0, 1, 8196).await), Status::INVALID_FIELD);
    });
}

#[test]
fn a_handler_ends_its_controller_and_the_session_is_dropped() {
    let (fixture, alive) = mirror(Limits::default());
    run(async {
        let (controller, queue) = fixture.open().await;
        let other = controller.ticket().open(2).await.unwrap();
        assert_eq!(Arc::strong_count(&alive), 3);
        let mut waiting = Box::pin(controller.security_receive(0, 0, 16));
        assert!(futures_lite::future::poll_once(&mut waiting).await.is_none());
        controller.log_page(0x02, 0, 4).await.unwrap();
        drop(queue.submit(Command::new(END, 1), Payload::default(), 0).await);
        other.closed().await;
        controller.closed().await;
        until(|| Arc::strong_count(&alive) == 2).await;
    });
}
