//! The host's end of NVMe/TCP.

mod connection;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::rc::Rc;

use hazel_rt::net::{SendBatch, Stream};
use hazel_rt::serve::Arrivals;
use hazel_rt::{before_sleep, spawn};

use self::connection::Connection;
use super::link::{self, OwnedLink};
use super::{Error, Options};
use crate::tcp::channel::Channel;
use crate::tls::Session;

type Link = link::Link<Connection<SendBatch>>;

pub(super) async fn dial(address: SocketAddr, options: &Options, depth: u16) -> Result<OwnedLink, Error> {
    let channel = Rc::new(Channel::new(Stream::connect(address).await?));
    if let Some(psk) = &options.tls {
        channel.start_tls(Session::client(psk).map_err(std::io::Error::from)?);
        // This sends the hello.
        channel.open(&[], async |_| ()).await?;
    }
    let closing = channel.clone();
    let link = Link::new(Connection::new(SendBatch::new(), options.digests, depth), move || {
        closing.stream.shutdown()
    });
    let tasks = vec![spawn(send(link.clone(), channel.clone())), spawn(receive(link.clone(), channel))];
    Ok(OwnedLink::new(link, tasks))
}

async fn receive(link: Rc<Link>, channel: Rc<Channel>) {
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
    let open = async |arrived: &[u8]| {
        if let Err(error) = channel.open(arrived, &consume).await {
            link.close(error.into());
        }
    };
    let take_directly = |arrivals: &mut Arrivals<'_>| link.exchange.borrow_mut().receive_directly(arrivals);
    let outcome = channel.receive(|| Some(()), take_directly, open).await;
    link.close(outcome.map_or_else(Error::from, |()| Error::Disconnected));
}

async fn send(link: Rc<Link>, channel: Rc<Channel>) {
    let mut batch = SendBatch::new();
    loop {
        while link.exchange.borrow().output().is_empty() {
            link.has_output.wait().await;
        }
        before_sleep().await;
        let result;
        let full = link.exchange.borrow_mut().take_output(batch);
        (result, batch) = channel.send_all(full).await;
        if result.is_err() {
            // The receiver reports the end, after whatever the target had to say about it.
            return channel.stream.shutdown();
        }
    }
}
