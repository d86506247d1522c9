//! Runs a [`Connection`] on a socket.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use hazel_rt::net::{SendBatch, Stream};
use hazel_rt::serve::{self, BURST_LEN};
use hazel_rt::{now, spawn, timeout};

use super::connection::Connection;
use crate::target::driver::{self, Carrier, LINGER};
use crate::target::port::Port;
use crate::target::registry::Registry;

type Driver = driver::Driver<Connection<SendBatch>>;

/// Returns once the socket is closed and the last command has finished.
pub(super) async fn serve(registry: Arc<Registry>, stream: Stream, port: Port, peer: SocketAddr) {
    let carry = |queue| Connection::new(queue, SendBatch::new());
    driver::serve((registry, port, peer), carry, async |driver| run(driver, Rc::new(stream)).await).await;
}

async fn run(driver: Rc<Driver>, stream: Rc<Stream>) {
    let mut receiver = spawn(receive(driver.clone(), stream.clone()));
    let mut sender = spawn(send(driver.clone(), stream.clone()));
    if timeout(driver.supervise().await, &mut sender).await.is_ok() {
        // Closing a socket with unread bytes resets it, which could destroy the last replies.
        serve::finish_sending(&stream);
        let _ = timeout(LINGER, &mut receiver).await;
    }
    stream.shutdown();
    driver.connection.borrow_mut().close();
    receiver.cancel().await;
    sender.cancel().await;
}

async fn receive(driver: Rc<Driver>, stream: Rc<Stream>) {
    let consume = async |mut input: &[u8]| {
        while driver.update(|connection| {
            connection.receive(&mut input, now());
            connection.is_blocked()
        }) {
            driver.may_have_room.wait().await;
        }
    };
    let receiving = async {
        stream.expect_kernel_host()?;
        serve::receive(&stream, || driver.connection.borrow().queue.borrow(BURST_LEN), consume).await
    };
    if let Err(error) = receiving.await {
        tracing::debug!(peer = %driver.connection.borrow().queue.peer, %error, "lost a connection");
    }
    driver.update(Connection::close);
}

/// Returns once everything is sent and no more will come, or sending has failed.
async fn send(driver: Rc<Driver>, stream: Rc<Stream>) {
    let mut batch = SendBatch::new();
    while driver.output().await {
        let result;
        let full = driver.connection.borrow_mut().take_output(batch, now());
        (result, batch) = stream.send_all(full).await;
        driver.update(|connection| connection.sent(now()));
        driver.may_have_room.raise();
        if result.is_err() {
            return driver.update(Connection::close);
        }
    }
}
