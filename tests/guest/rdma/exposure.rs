//! What the peer can do with exposed memory, and what the device refuses.

use std::cell::RefCell;
use std::io;

use futures_lite::FutureExt;
use futures_lite::future::zip;
use hazel_rt::serve::Signal;
use hazel_verbs::{Access, Batch, Event, Listener, QueuePair, Remote, Shape};

use super::{IPS, run};

const LEN: usize = 100;

struct Pair {
    owner: QueuePair,
    peer: QueuePair,
}

/// Runs `queue_pair` until `wanted` picks an event, or the connection ends.
async fn until<T>(queue_pair: &QueuePair, wanted: impl Fn(Event<'_>) -> Option<T>) -> io::Result<T> {
    let (found, signal) = (RefCell::new(None), Signal::default());
    let watch = queue_pair.run(|event| {
        if let Some(value) = wanted(event) {
            found.replace(Some(value));
            signal.raise();
        }
    });
    let done = async {
        signal.wait().await;
        Ok(())
    };
    watch.or(done).await?;
    found.take().ok_or_else(|| io::Error::other("disconnected"))
}

fn withdrawn(event: Event<'_>) -> Option<Vec<u8>> {
    if let Event::Withdrawn { bytes, .. } = event { Some(bytes.to_vec()) } else { None }
}

/// Does some work, and waits until a message behind it has arrived.
async fn complete(
    queue_pair: &QueuePair,
    invalidate: Option<u32>,
    add: impl FnOnce(&mut Batch) -> io::Result<()>,
) -> io::Result<()> {
    queue_pair.post(|batch| add(batch).and_then(|()| batch.send(1, invalidate, |_| {})))?;
    until(queue_pair, |event| matches!(event, Event::Sent).then_some(())).await
}

impl Pair {
    async fn new(windows: bool) -> Self {
        let listener = Listener::bind((IPS[0], 0).into()).expect("a port");
        let shape = Shape { depth: 4, send_len: 1, receive_len: 1, windows };
        let accept = async { listener.next_request().await.and_then(|request| request.accept(shape, &[])) };
        let (dialled, peer) = zip(hazel_verbs::connect(listener.address(), shape, &[]), accept).await;
        Self { owner: dialled.expect("a connection").0, peer: peer.expect("a connection") }
    }

    async fn expose(&self, access: Access) -> Remote {
        let remote =
            self.owner.post(|batch| batch.expose(0, LEN, access, |room| room.fill(1))).expect("room");
        complete(&self.owner, None, |_| Ok(())).await.expect("a message");
        remote
    }

    async fn withdraw(&self) -> Vec<u8> {
        let mut bytes = None;
        self.owner.post(|batch| batch.withdraw(0, |event| bytes = withdrawn(event))).expect("room");
        match bytes {
            Some(bytes) => bytes,
            None => until(&self.owner, withdrawn).await.expect("a withdrawal"),
        }
    }

    async fn write(&self, to: Remote, invalidate: Option<u32>) -> io::Result<()> {
        complete(&self.peer, invalidate, |batch| batch.write_with(to, |room| room.fill(2))).await
    }

    async fn read(&self, from: Remote) -> io::Result<Vec<u8>> {
        self.peer.post(|batch| batch.fetch(from))?;
        until(&self.peer, |event| if let Event::Fetched(bytes) = event { Some(bytes.to_vec()) } else { None })
            .await
    }
}

#[track_caller]
fn assert_denied<T: std::fmt::Debug>(outcome: io::Result<T>) {
    let error = outcome.expect_err("the device allowed it");
    assert!(error.to_string().contains("remote access error"), "{error}");
}

#[test]
#[ignore = "it runs in the guest"]
fn the_peer_reaches_only_that_memory_and_only_in_one_direction() {
    run(async {
        for windows in [true, false] {
            let pair = Pair::new(windows).await;
            let remote = pair.expose(Access::Read).await;
            assert_eq!(pair.read(remote).await.unwrap(), [1; LEN]);
            assert_denied(pair.write(remote, None).await);

            let pair = Pair::new(windows).await;
            assert_denied(pair.read(pair.expose(Access::Write).await).await);

            // Soft-RoCE holds a window only to the memory that it lies in, which is for this exposure alone.
            let (pair, len) = (Pair::new(windows).await, if windows { 8192 } else { LEN + 1 });
            assert_denied(pair.read(Remote { len, ..pair.expose(Access::Read).await }).await);
        }
    });
}

#[test]
#[ignore = "it runs in the guest"]
fn a_key_is_useless_after_its_withdrawal_even_if_the_memory_is_exposed_again() {
    run(async {
        for windows in [true, false] {
            let pair = Pair::new(windows).await;
            let first = pair.expose(Access::Write).await;
            pair.write(first, None).await.unwrap();
            assert_eq!(pair.withdraw().await, [2; LEN]);
            assert_eq!(pair.expose(Access::Write).await.address, first.address);
            assert_denied(pair.write(first, None).await);
        }
    });
}

#[test]
#[ignore = "it runs in the guest"]
fn a_message_closes_a_window_and_no_other_connection_can_use_one() {
    run(async {
        let (pair, other) = (Pair::new(true).await, Pair::new(true).await);
        let remote = pair.expose(Access::Write).await;
        assert_denied(other.write(remote, None).await);
        pair.write(remote, Some(remote.key)).await.unwrap();
        assert_eq!(until(&pair.owner, withdrawn).await.unwrap(), [2; LEN]);
        assert_denied(pair.write(remote, None).await);
    });
}
