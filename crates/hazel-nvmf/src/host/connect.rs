//! Dials a queue, connects it and authenticates on it.

use hazel_buf::Buf;
use zerocopy::{FromZeros, IntoBytes};

use super::authentication::authenticate;
use super::link::OwnedLink;
use super::{Error, Options, tcp};
use crate::spec::fabrics::{CONNECT, ConnectData};
use crate::{Command, Endpoint, Transport};

impl OwnedLink {
    /// Connects queue `queue_id` of `controller_id`, for `depth` outstanding commands. Returns Connect's result.
    pub(super) async fn connect(
        Endpoint { transport, address }: Endpoint,
        options: &Options,
        (controller_id, queue_id): (u16, u16),
        depth: u16,
    ) -> Result<(Self, u64), Error> {
        let owned = match transport {
            Transport::Tcp => tcp::dial(address, options, depth).await?,
            Transport::Rdma if options.tls.is_some() => return Err(Error::InvalidRequest("RDMA has no TLS")),
            #[cfg(feature = "rdma")]
            Transport::Rdma => super::rdma::dial(address, options, (controller_id, queue_id), depth).await?,
            #[cfg(not(feature = "rdma"))]
            Transport::Rdma => return Err(crate::endpoint::no_rdma().into()),
        };
        let mut data = ConnectData::new_zeroed();
        data.host_id = options.host_id.into_bytes();
        data.controller_id = controller_id.into();
        data.subsystem_nqn = options.subsystem.to_field();
        data.host_nqn = options.host_nqn.to_field();
        let keep_alive_ms = u32::try_from(options.keep_alive_timeout.as_millis()).unwrap_or(u32::MAX);
        // A queue has one entry more than it can hold commands, and its size is given less one.
        let command = Command::fabrics(CONNECT)
            .with_dword(10, u32::from(queue_id) << 16)
            .with_dword(11, depth.into())
            .with_dword(12, if queue_id == 0 { keep_alive_ms } else { 0 });
        let completion =
            owned.link.submit_admin(command, Buf::copy_from(data.as_bytes()).freeze(), 0).await?;
        if !completion.status.is_success() {
            return Err(Error::Refused(completion.status));
        }
        let result = authenticate(&owned.link, options, completion.result).await?;
        Ok((owned, result))
    }
}
