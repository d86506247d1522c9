//! Sockets on loopback, including operations that are dropped in flight.
#![cfg(test)]

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net as unix;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{poll_once, zip};
use hazel_buf::Buf;
use hazel_rt::net::{Stream, TcpListener, UnixListener};
use hazel_rt::{Elapsed, SendBatch, block_on, sleep, spawn, timeout};

const MOMENT: Duration = Duration::from_millis(5);

fn run<T>(test: impl Future<Output = T>) -> T {
    block_on(timeout(Duration::from_secs(120), test)).unwrap().unwrap()
}

fn listen() -> (TcpListener, std::net::SocketAddr) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap();
    (TcpListener::from_std(listener).unwrap(), address)
}

async fn tcp_pair() -> (Stream, Stream) {
    let (listener, address) = listen();
    let (accepted, connected) = zip(listener.accept(), Stream::connect(address)).await;
    (Stream::from_tcp(accepted.unwrap()).unwrap(), connected.unwrap())
}

fn unix_pair() -> (Stream, unix::UnixStream) {
    let (ours, theirs) = unix::UnixStream::pair().unwrap();
    (Stream::from_unix(ours).unwrap(), theirs)
}

fn batch_of(bytes: &[u8]) -> SendBatch {
    let mut batch = SendBatch::new();
    batch.push_bytes(bytes);
    batch
}

async fn receive(stream: &Stream, len: usize) -> Buf {
    let (mut buf, mut filled) = (Buf::zeroed(len), 0);
    while filled < len {
        let (count, returned) = stream.recv(buf, filled).await;
        let count = count.unwrap();
        assert_ne!(count, 0);
        (buf, filled) = (returned, filled + count);
    }
    buf
}

#[test]
fn a_batch_of_more_pieces_and_bytes_than_one_send_takes_arrives_in_order() {
    run(async {
        let (server, client) = tcp_pair().await;
        assert_eq!(server.peer_addr().unwrap(), client.local_addr().unwrap());
        assert!(socket2::SockRef::from(&client).tcp_nodelay().unwrap());
        let mut batch = SendBatch::new();
        for _reuse in 0..2 {
            let mut expected = Vec::new();
            for index in 0..3000_u32 {
                let body = index.to_be_bytes().repeat(1000);
                batch.push_bytes(&index.to_le_bytes());
                batch.push_shared(Buf::copy_from(&body).freeze());
                expected.extend_from_slice(&[&index.to_le_bytes()[..], &body].concat());
            }
            let ((sent, returned), received) =
                zip(client.send_all(batch), receive(&server, expected.len())).await;
            sent.unwrap();
            assert!(returned.is_empty() && *received == *expected);
            batch = returned;
        }
    });
}

#[test]
fn a_unix_connection_is_accepted_and_waited_on_without_a_buffer() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("socket");
    let listener = UnixListener::from_std(unix::UnixListener::bind(&path).unwrap()).unwrap();
    let mut client = unix::UnixStream::connect(&path).unwrap();
    run(async {
        let server = Stream::from_unix(listener.accept().await.unwrap()).unwrap();
        assert_eq!(server.peer_addr().unwrap_err().kind(), ErrorKind::Unsupported);
        assert!(timeout(MOMENT, server.readable()).await.is_err());
        client.write_all(b"hello").unwrap();
        server.readable().await.unwrap();
        assert_eq!(server.recv(Buf::zeroed(4), 4).await.0.unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(*receive(&server, 5).await, *b"hello");
        drop(client);
        server.readable().await.unwrap();
        assert_eq!(server.recv(Buf::zeroed(4), 0).await.0.unwrap(), 0);
    });
}

#[test]
fn a_refused_connection_is_an_error() {
    let unlistening = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    unlistening.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = unlistening.local_addr().unwrap().as_socket().unwrap();
    assert_eq!(run(Stream::connect(address)).unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn shutdown_ends_a_waiting_receive_and_fails_sends() {
    run(async {
        let (server, _client) = tcp_pair().await;
        let mut receiving = pin!(server.recv(Buf::zeroed(8), 0));
        assert!(timeout(MOMENT, &mut receiving).await.is_err());
        server.shutdown();
        assert_eq!(receiving.await.0.unwrap(), 0);
        let (result, batch) = server.send_all(batch_of(b"late")).await;
        assert_eq!((result.unwrap_err().kind(), batch.len()), (ErrorKind::BrokenPipe, 0));
    });
}

#[test]
fn a_peer_that_stops_reading_times_out() {
    run(async {
        let (stream, _peer) = unix_pair();
        stream.set_stall_timeout(MOMENT);
        let (result, batch) = stream.send_all(batch_of(&vec![0; 16 << 20])).await;
        assert_eq!((result.unwrap_err().kind(), batch.len()), (ErrorKind::TimedOut, 0));
    });
}

#[test]
fn a_slow_peer_restarts_the_stall_timeout() {
    const PIECE: usize = 64 << 10;
    run(async {
        let (stream, peer) = unix_pair();
        let peer = Stream::from_unix(peer).unwrap();
        socket2::SockRef::from(&stream).set_send_buffer_size(PIECE / 4).unwrap();
        stream.set_stall_timeout(Duration::from_secs(2));
        let read_slowly = async {
            for _ in 0..50 {
                sleep(Duration::from_millis(50)).await;
                receive(&peer, PIECE).await;
            }
        };
        let ((sent, _), ()) = zip(stream.send_all(batch_of(&vec![0; 50 * PIECE])), read_slowly).await;
        assert!(sent.is_ok());
    });
}

#[test]
fn a_dropped_receive_keeps_its_buffer_until_it_is_cancelled() {
    run(async {
        let (stream, mut peer) = unix_pair();
        let buf = Buf::zeroed(1 << 16);
        let address = buf.as_ptr();
        assert_eq!(timeout(MOMENT, stream.recv(buf, 0)).await.err(), Some(Elapsed));
        let mut others = vec![Buf::recycled(1 << 16)];
        assert_ne!(others[0].as_ptr(), address);
        while others.iter().all(|other| other.as_ptr() != address) {
            sleep(MOMENT).await;
            others.push(Buf::recycled(1 << 16));
        }
        peer.write_all(b"kept").unwrap();
        assert_eq!(*receive(&stream, 4).await, *b"kept");
    });
}

#[test]
fn an_unsubmitted_send_does_not_follow_its_descriptor_number_to_another_socket() {
    run(async {
        let (first, _first_peer) = unix_pair();
        assert!(poll_once(first.send_all(batch_of(b"stray"))).await.is_none());
        drop(first);
        let (second, peer) = unix_pair();
        second.send_all(batch_of(b"right")).await.0.unwrap();
        assert_eq!(*receive(&Stream::from_unix(peer).unwrap(), 5).await, *b"right");
    });
}

#[test]
fn a_dropped_accept_closes_the_connection_that_it_got() {
    run(async {
        for completes_before_the_drop in [false, true] {
            let (listener, address) = listen();
            let client = Stream::connect(address).await.unwrap();
            let mut accepting = Box::pin(listener.accept());
            assert!(poll_once(&mut accepting).await.is_none());
            if completes_before_the_drop {
                sleep(MOMENT).await;
            }
            drop(accepting);
            drop(listener);
            assert!(!matches!(client.recv(Buf::zeroed(1), 0).await.0, Ok(1)));
        }
    });
}

#[test]
fn more_completions_than_the_ring_holds_all_arrive() {
    run(async {
        let (stream, mut peer) = unix_pair();
        let stream = Rc::new(stream);
        let wait = |stream: Rc<Stream>| spawn(async move { stream.readable().await });
        let waiters: Vec<_> = (0..10_000).map(|_| wait(Rc::clone(&stream))).collect();
        spawn(async {}).await;
        peer.write_all(b"!").unwrap();
        for waiter in waiters {
            assert!(waiter.await.is_ok());
        }
    });
}

#[test]
fn sockets_are_closed_by_the_time_the_runtime_has_ended() {
    let (receiver, receiver_peer) = unix_pair();
    let (sender, sender_peer) = unix_pair();
    run(async {
        spawn(async move { receiver.recv(Buf::zeroed(8), 0).await }).detach();
        spawn(async move { sender.send_all(batch_of(&vec![0; 16 << 20])).await }).detach();
        sleep(MOMENT).await;
    });
    for mut peer in [receiver_peer, sender_peer] {
        peer.set_nonblocking(true).unwrap();
        assert!(peer.read_to_end(&mut Vec::new()).is_ok());
    }
}
