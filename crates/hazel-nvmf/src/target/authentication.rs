//! A queue's authentication, from the commands that carry it.

use hazel_buf::Buf;

use super::Reply;
use super::connect::ConnectRequest;
use super::controller::Association;
use crate::dhchap::Exchange;
use crate::spec::fabrics::{AUTHENTICATION_PROTOCOL, AUTHENTICATION_SEND};
use crate::{Command, Credentials, Status};

pub(super) struct Authentication {
    pub(super) association: Association,
    /// The Connect that takes effect once the host has proved itself. Until then it has no part in a controller,
    /// so that an impostor can disturb nobody. `None` when a connected host proves itself again.
    pub(super) connect: Option<ConnectRequest>,
    pub(super) exchange: Exchange,
}

impl Authentication {
    pub(super) fn new(
        association: Association,
        credentials: Credentials,
        connect: Option<ConnectRequest>,
    ) -> Box<Self> {
        let exchange = Exchange::new(association.host.clone(), association.subsystem.clone(), credentials);
        Box::new(Self { association, connect, exchange })
    }

    /// Executes an Authentication Send or an Authentication Receive.
    pub(super) fn execute(
        &mut self,
        command: &Command,
        data: &[u8],
        has_time: impl FnOnce() -> bool,
    ) -> Reply {
        let len = command.transfer_len();
        if command.dword_bytes(10)[1..] != AUTHENTICATION_PROTOCOL || command.dword(11) as usize != len {
            Status::INVALID_FIELD.into()
        } else if command.fabrics_kind() == Some(AUTHENTICATION_SEND) {
            self.exchange.receive(data, has_time);
            Status::SUCCESS.into()
        } else {
            Reply::data(Buf::copy_from(&self.exchange.answer(len)))
        }
    }
}
