//! Runs a [`Connection`] on a queue pair.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::FutureExt;
use hazel_rt::{now, spawn, timeout};
use hazel_verbs::{Batch, Event, QueuePair};
use zerocopy::IntoBytes;

use super::connection::{Connection, Work};
use crate::Payload;
use crate::payload::Layout;
use crate::target::driver::Carrier;
use crate::target::port::Port;
use crate::target::registry::Registry;
use crate::target::{BLOCK_SIZE, driver};

type Driver = driver::Driver<Connection>;

/// Returns once the queue pair is gone and the last command has finished.
pub(super) async fn serve(registry: Arc<Registry>, queue_pair: QueuePair, port: Port, peer: SocketAddr) {
    let transport = async |driver| run(driver, Rc::new(queue_pair)).await;
    driver::serve((registry, port, peer), Connection::new, transport).await;
}

async fn run(driver: Rc<Driver>, queue_pair: Rc<QueuePair>) {
    let mut receiver = spawn(receive(driver.clone(), queue_pair.clone()));
    let mut sender = spawn(send(driver.clone(), queue_pair));
    let _ = timeout(driver.supervise().await, (&mut sender).or(&mut receiver)).await;
    driver.connection.borrow_mut().close();
    receiver.cancel().await;
    sender.cancel().await;
}

async fn receive(driver: Rc<Driver>, queue_pair: Rc<QueuePair>) {
    let handle = |event: Event<'_>| {
        driver.update(|connection| match event {
            Event::Received(capsule) => connection.receive(capsule, now()),
            Event::Read(data) => connection.fetched(|_| Some(Payload { data, ..Payload::default() }), now()),
            Event::Fetched(bytes) => connection.fetched(|layout| layout.split(bytes), now()),
            Event::Sent => connection.sent(now()),
            Event::Withdrawn { .. } => {}
        });
        driver.may_have_room.raise();
    };
    if let Err(error) = queue_pair.run(handle).await {
        tracing::debug!(peer = %driver.connection.borrow().queue().peer, %error, "lost a connection");
    }
    driver.update(Connection::close);
}

/// Returns once everything is sent and no more will come, or sending has failed.
async fn send(driver: Rc<Driver>, queue_pair: Rc<QueuePair>) {
    while driver.output().await {
        let posted = driver.update(|connection| queue_pair.post(|batch| stage(connection, batch)));
        if let Err(error) = posted {
            return driver.update(|connection| {
                if !connection.is_closed() {
                    connection.queue().log(format_args!("closed a connection: {error}"));
                }
                connection.close();
            });
        }
        if driver.connection.borrow().has_output() {
            driver.may_have_room.wait().await;
        }
    }
    while driver.connection.borrow().is_sending() {
        driver.may_have_room.wait().await;
    }
}

/// Adds as much of the connection's work as fits.
fn stage(connection: &mut Connection, batch: &mut Batch) -> io::Result<()> {
    // Blocks move between the host and the handler's own buffer, unless metadata has to be woven in. The rest is
    // copied, so that only a peer that does I/O has the arena registered for it.
    let is_io = connection.queue().is_io();
    let is_direct = |layout: Layout| is_io && layout.metadata_len() == 0 && layout.data_len() >= BLOCK_SIZE;
    while batch.has_room()
        && let Some(work) = connection.next_work(now())
    {
        match work {
            Work::Fetch(from, layout) if is_direct(layout) => batch.read(from)?,
            Work::Fetch(from, _) => batch.fetch(from)?,
            Work::Respond { data, entry, invalidate } => {
                match data {
                    Some((to, layout, payload)) if is_direct(layout) => batch.write(to, payload.data)?,
                    Some((to, layout, payload)) => {
                        batch.write_with(to, |room| layout.weave(&payload, room))?
                    }
                    None => {}
                }
                batch.send(size_of_val(&entry), invalidate, |room| room.copy_from_slice(entry.as_bytes()))?;
            }
        }
    }
    Ok(())
}
