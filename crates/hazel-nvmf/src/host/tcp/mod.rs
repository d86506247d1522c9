//! The host's end of NVMe/TCP.

mod connection;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::rc::Rc;

use hazel_rt::net::{SendBatch, Stream};
use hazel_rt::{before_sleep, serve, spawn};

use self::connection::Connection;
use super::Error;
use super::link::{self, OwnedLink};
use crate::Digests;

type Link = link::Link<Connection<SendBatch>>;

pub(super) async fn dial(address: SocketAddr, digests: Digests, depth: u16) -> Result<OwnedLink, Error> {
    let stream = Rc::new(Stream::connect(address).await?);
    let closing = stream.clone();
    let link = Link::new(Connection::new(SendBatch::new(), digests, depth), move || closing.shutdown());
    let tasks = vec![spawn(send(link.clone(), stream.clone())), spawn(receive(link.clone(), stream))];
    Ok(OwnedLink::new(link, tasks))
}

async fn receive(link: Rc<Link>, stream: Rc<Stream>) {
    let consume = async |input: &[u8]| {
        let mut connection = link.exchange.borrow_mut();
        connection.receive(input);
        if !connection.output().is_empty() {
            link.has_output.raise();
        }
        let failure = connection.table.failure().cloned();
        drop(connection);
        failure.into_iter().for_each(|error| link.close(error));
    };
    let outcome = serve::receive(&stream, || Some(()), consume).await;
    link.close(outcome.map_or_else(Error::from, |()| Error::Disconnected));
}

async fn send(link: Rc<Link>, stream: Rc<Stream>) {
    let mut batch = SendBatch::new();
    loop {
        while link.exchange.borrow().output().is_empty() {
            link.has_output.wait().await;
        }
        before_sleep().await;
        let result;
        let full = link.exchange.borrow_mut().take_output(batch);
        (result, batch) = stream.send_all(full).await;
        if result.is_err() {
            // The receiver reports the end, after whatever the target had to say about it.
            return stream.shutdown();
        }
    }
}
