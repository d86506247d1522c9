//! The options that `init` and `up` share.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use clap::Args;
use hazel_catalog::Name;
use hazel_core::Protection;
use hazel_local::{HostName, NbdAddress};
use hazel_service::{Address, Failure, Size};

use crate::hardware::Hardware;
use crate::parse::{absolute, control_address, daemon_address, nbd_address, usable_address, volume_size};

/// Each is optional, so that `up` can tell a default from a value that must match an existing deployment.
#[derive(Args)]
pub struct Options {
    /// The directory that holds the deployment
    pub(crate) dir: PathBuf,
    /// A trusted place outside DIR, which gets a directory for the keys [default: $XDG_STATE_HOME/hazel]
    #[arg(long, value_name = "PLACE", value_parser = absolute)]
    pub(crate) keys: Option<PathBuf>,
    /// What the tenant sees; K, M, G and T are powers of 1024 [default: 1G]
    #[arg(long, value_parser = volume_size)]
    pub(crate) size: Option<Size>,
    /// An untrusted file, block device or NVMe namespace that holds nothing [default: DIR/disk.img]
    #[arg(long, value_name = "PATH")]
    pub(crate) disk: Option<PathBuf>,
    /// For tests: make the file emulate an SSD with 4096+64 sectors, which gets the inline layout
    #[arg(long)]
    pub(crate) emulate_metadata: bool,
    /// Where hosts connect, as HOST:PORT or rdma://HOST:PORT; may be repeated [default: 127.0.0.1:4420]
    #[arg(long, value_name = "ADDR", value_parser = usable_address)]
    pub(crate) listen: Vec<Address>,
    /// Serve NBD too, on HOST:PORT or unix:PATH; off loopback this needs --nbd-tls or --allow-any-host
    #[arg(long, value_name = "ADDR", value_parser = nbd_address)]
    pub(crate) nbd: Option<NbdAddress>,
    /// Make NBD clients use TLS and show a certificate; DIR has ca-cert.pem, server-cert.pem and server-key.pem
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    pub(crate) nbd_tls: Option<PathBuf>,
    /// Serve NVMe without TLS off loopback too, as RDMA and older hosts need; the network must be trusted
    #[arg(long)]
    pub(crate) allow_plaintext: bool,
    /// A host NQN to serve off loopback with no secret, which needs --allow-plaintext (see `host allow`); may be repeated
    #[arg(long, value_name = "NQN")]
    pub(crate) allow_host: Vec<HostName>,
    /// Serve every host on addresses off loopback, in plaintext
    #[arg(long, conflicts_with = "allow_host")]
    pub(crate) allow_any_host: bool,
    /// freshness, integrity or none [default: freshness]
    #[arg(long, value_name = "LEVEL")]
    pub(crate) protection: Option<Protection>,
    /// Make every write durable before it is acknowledged
    #[arg(long)]
    pub(crate) strict: bool,
    /// Where the broker's daemon listens [default: a free port on loopback]
    #[arg(long, value_name = "ADDR", value_parser = control_address)]
    pub(crate) kbs_listen: Option<Address>,
    /// Where the server's daemon listens [default: a free port on loopback]
    #[arg(long, value_name = "ADDR", value_parser = daemon_address)]
    pub(crate) remote_listen: Option<Address>,
    /// The address that the gateway dials to reach the server, if it differs
    #[arg(long, value_name = "ADDR", value_parser = daemon_address)]
    pub(crate) remote_advertise: Option<Address>,
    /// Where tenants on other machines reach the gateway to attach their volumes
    #[arg(long, value_name = "ADDR", value_parser = control_address)]
    pub(crate) control: Option<Address>,
    /// Where the gateway serves /metrics and /health; the server and the broker take the next two ports
    #[arg(long, value_name = "ADDR", value_parser = control_address)]
    metrics: Option<Address>,
    /// Keep the broker's store in the etcd cluster with this member; may be repeated
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = control_address)]
    pub(crate) etcd: Vec<Address>,
    /// Use TLS with etcd; DIR has ca.pem, client.pem and client.key
    #[arg(long, value_name = "DIR", value_parser = absolute, requires = "etcd")]
    pub(crate) etcd_tls: Option<PathBuf>,
    /// What the broker calls this deployment's tenant and services [default: default, or with --broker the host's name]
    #[arg(long)]
    pub(crate) name: Option<Name>,
    #[command(flatten)]
    pub(crate) hardware: Hardware,
}

impl Options {
    /// Those of the gateway, the server and the broker.
    pub(crate) fn metrics_addresses(&self) -> Result<[Option<Address>; 3], Failure> {
        let Some(first) = &self.metrics else { return Ok([None, None, None]) };
        let text = first.to_string();
        let host = text.rsplit_once(':').map_or("", |(host, _)| host);
        let after =
            |step| format!("{host}:{}", u32::from(first.port()) + step).parse().map_err(Failure::usage);
        Ok([first.clone(), after(1)?, after(2)?].map(Some))
    }

    /// Where to listen, and whom to serve there, as far as that was given.
    pub(crate) fn set_access(&self, local: &mut hazel_local::Config) {
        if !self.listen.is_empty() {
            local.listen.clone_from(&self.listen);
        }
        local.allow_plaintext |= self.allow_plaintext;
        if self.nbd.is_some() {
            local.nbd.clone_from(&self.nbd);
        }
        if self.nbd_tls.is_some() {
            local.nbd_tls.clone_from(&self.nbd_tls);
        }
        if !self.allow_host.is_empty() || self.allow_any_host {
            local.allowed_hosts.clone_from(&self.allow_host);
            local.allow_any_host = self.allow_any_host;
        }
    }
}

/// Settings that exist already only get a warning for what is refused here, since the rest of them still works.
pub(crate) fn check_new_gateway(local: &hazel_local::Config) -> Result<(), Failure> {
    local.check_listeners()?;
    local.plaintext_problem().map_or(Ok(()), |problem| Err(Failure::usage(problem)))
}

/// The address to dial for a listening one, which differs only for a wildcard.
pub(crate) fn dialled(listen: &Address) -> Result<Address, Failure> {
    match listen.host().as_str() {
        "0.0.0.0" | "::" if listen.is_rdma() => Err(Failure::usage(format!(
            "RDMA has no loopback, so with {listen} give --remote-advertise an address of the device"
        ))),
        "0.0.0.0" => Ok(SocketAddr::from((Ipv4Addr::LOCALHOST, listen.port())).into()),
        "::" => Ok(SocketAddr::from((Ipv6Addr::LOCALHOST, listen.port())).into()),
        _ => Ok(listen.clone()),
    }
}
