//! Runs a [`Connection`] on a socket.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use hazel_rt::net::{SendBatch, Stream};
use hazel_rt::serve::{self, Arrivals, BURST_LEN};
use hazel_rt::{now, spawn, timeout};

use super::connection::Connection;
use crate::target::driver::{self, Carrier, LINGER};
use crate::target::port::Port;
use crate::target::registry::Registry;
use crate::tcp::channel::Channel;
use crate::tls::{self, Session};

type Driver = driver::Driver<Connection<SendBatch>>;

/// Returns once the socket is closed and the last command has finished.
pub(super) async fn serve(registry: Arc<Registry>, stream: Stream, port: Port, peer: SocketAddr) {
    let carry = |queue| Connection::new(queue, SendBatch::new());
    driver::serve((registry, port, peer), carry, async |driver| {
        run(driver, Rc::new(Channel::new(stream))).await
    })
    .await;
}

async fn run(driver: Rc<Driver>, channel: Rc<Channel>) {
    let mut receiver = spawn(receive(driver.clone(), channel.clone()));
    let mut sender = spawn(send(driver.clone(), channel.clone()));
    if timeout(driver.supervise().await, &mut sender).await.is_ok() {
        // Closing a socket with unread bytes resets it, which could destroy the last replies.
        serve::finish_sending(&channel.stream);
        let _ = timeout(LINGER, &mut receiver).await;
    }
    channel.stream.shutdown();
    driver.connection.borrow_mut().close();
    receiver.cancel().await;
    sender.cancel().await;
}

async fn receive(driver: Rc<Driver>, channel: Rc<Channel>) {
    let consume = async |mut input: &[u8]| {
        if let Some(peer) = channel.take_peer() {
            driver.connection.borrow_mut().queue.secure(peer);
        }
        while driver.update(|connection| {
            connection.receive(&mut input, now());
            connection.is_blocked()
        }) {
            driver.may_have_room.wait().await;
        }
    };
    let mut is_first = true;
    let open = async |arrived: &[u8]| {
        let opened = async {
            if std::mem::take(&mut is_first) && tls::starts_handshake(arrived) {
                let registry = driver.registry.clone();
                channel.start_tls(Session::server(move |host, subsystem| {
                    registry.credentials(host, subsystem)
                })?);
            }
            channel.open(arrived, &consume).await
        };
        if let Err(error) = opened.await {
            driver.update(|connection| fail(connection, &error));
        }
    };
    let take_directly =
        |arrivals: &mut Arrivals<'_>| driver.connection.borrow_mut().receive_directly(arrivals);
    let receiving = async {
        channel.stream.expect_kernel_host()?;
        let borrow = || driver.connection.borrow().queue.borrow(BURST_LEN);
        channel.receive(borrow, take_directly, open).await
    };
    if let Err(error) = receiving.await {
        tracing::debug!(peer = %driver.connection.borrow().queue.peer, %error, "lost a connection");
    }
    driver.update(Connection::close);
}

fn fail(connection: &mut Connection<SendBatch>, error: &io::Error) {
    if error.kind() == io::ErrorKind::InvalidData && !connection.is_closed() {
        connection.queue.log(format_args!("closed a connection: {error}"));
        connection.queue.report_host(error);
    }
    connection.close();
}

/// Returns once everything is sent and no more will come, or sending has failed.
async fn send(driver: Rc<Driver>, channel: Rc<Channel>) {
    let mut batch = SendBatch::new();
    while driver.output().await {
        let result;
        let full = driver.connection.borrow_mut().take_output(batch, now());
        (result, batch) = channel.send_all(full).await;
        driver.update(|connection| connection.sent(now()));
        driver.may_have_room.raise();
        if result.is_err() {
            return driver.update(Connection::close);
        }
    }
}
