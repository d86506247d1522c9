//! Accepts connections, and tells those past the limit why they are refused.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use hazel_rt::net::Stream;
use hazel_rt::serve::{Acceptor, Seat, UserCheck};
use nix::sys::socket::{self, MsgFlags};

use super::driver;
use crate::target::port::Port;
use crate::target::registry::Registry;
use crate::tcp::encode::Encoder;
use crate::tcp::pdu::{Pdu, fatal};

pub(in crate::target) fn listen(
    acceptor: &Arc<Acceptor>,
    registry: Arc<Registry>,
    listener: TcpListener,
    port: Port,
    users: Option<UserCheck>,
) -> io::Result<()> {
    let listener = hazel_rt::net::TcpListener::from_std(listener)?;
    acceptor.listen(
        async move || listener.accept().await,
        move |stream, seat| {
            let is_loopback = port.is_loopback && users.as_ref().is_none_or(|admits| admits(&stream));
            deal(registry.clone(), stream, seat, Port { is_loopback, ..port })
        },
    );
    Ok(())
}

fn deal(
    registry: Arc<Registry>,
    stream: TcpStream,
    seat: Result<Seat<'_>, hazel_rt::serve::NoSeat>,
    port: Port,
) -> io::Result<()> {
    let peer = stream.peer_addr()?;
    let seat = match seat {
        Ok(seat) => seat,
        Err(cause) => {
            registry.refusals.warn(peer, format_args!("refused a connection: {cause}"));
            let mut refusal = Vec::new();
            Encoder::INITIAL.put(&mut refusal, &Pdu::TargetTerminate(fatal::LIMIT_EXCEEDED.into()));
            socket::send(stream.as_raw_fd(), &refusal, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL)?;
            return Ok(());
        }
    };
    // The connection's own address, since the listener's may be a wildcard.
    let port = Port { address: stream.local_addr()?, ..port };
    seat.spawn(move || async move {
        if let Ok(stream) = Stream::from_tcp(stream) {
            driver::serve(registry, stream, port, peer).await;
        }
    });
    Ok(())
}
