//! The options that `init` and `up` share.

use std::path::PathBuf;

use clap::Args;
use hazel_core::{MAX_SECTORS, Protection, SECTOR_SIZE};
use hazel_local::{HostName, NbdAddress};
use hazel_service::{Address, Size};

/// Each is optional, so that `up` can tell a default from a value that must match an existing deployment.
#[derive(Args)]
pub(crate) struct Options {
    /// The directory that holds the deployment
    pub(crate) dir: PathBuf,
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
    #[arg(long, value_name = "DIR", value_parser = directory)]
    pub(crate) nbd_tls: Option<PathBuf>,
    /// A host NQN to serve on addresses off loopback, unauthenticated (see `host allow`); may be repeated
    #[arg(long, value_name = "NQN")]
    pub(crate) allow_host: Vec<HostName>,
    /// Serve every host on addresses off loopback
    #[arg(long, conflicts_with = "allow_host")]
    pub(crate) allow_any_host: bool,
    /// freshness, integrity or none [default: freshness]
    #[arg(long, value_name = "LEVEL")]
    pub(crate) protection: Option<Protection>,
    /// Make every write durable before it is acknowledged
    #[arg(long)]
    pub(crate) strict: bool,
    /// Where the hazel-kbs daemon listens [default: a free port on loopback]
    #[arg(long, value_name = "ADDR", value_parser = broker_address)]
    pub(crate) kbs_listen: Option<Address>,
    /// Where the hazel-remote daemon listens [default: a free port on loopback]
    #[arg(long, value_name = "ADDR", value_parser = daemon_address)]
    pub(crate) remote_listen: Option<Address>,
    /// The address that hazel-local dials to reach hazel-remote, if it differs
    #[arg(long, value_name = "ADDR", value_parser = daemon_address)]
    pub(crate) remote_advertise: Option<Address>,
}

type ParseError = Box<dyn std::error::Error + Send + Sync>;

fn volume_size(text: &str) -> Result<Size, ParseError> {
    let size: Size = text.parse()?;
    let sector = SECTOR_SIZE as u64;
    if !(sector..=MAX_SECTORS * sector).contains(&size.bytes()) {
        return Err("a volume has from 4K to 1P".into());
    }
    if !size.bytes().is_multiple_of(sector) {
        let next = Size::new(size.bytes().next_multiple_of(sector));
        return Err(
            format!("a volume is a whole number of 4096-byte sectors; the next such size is {next}").into()
        );
    }
    Ok(size)
}

fn usable_address(text: &str) -> Result<Address, ParseError> {
    let address: Address = text.parse()?;
    address.check_transport()?;
    Ok(address)
}

fn nbd_address(text: &str) -> Result<NbdAddress, ParseError> {
    Ok(text.parse::<NbdAddress>()?.absolute()?)
}

fn directory(text: &str) -> Result<PathBuf, ParseError> {
    Ok(std::path::absolute(text)?)
}

fn broker_address(text: &str) -> Result<Address, ParseError> {
    text.parse::<Address>()?.check_tcp()?;
    daemon_address(text)
}

fn daemon_address(text: &str) -> Result<Address, ParseError> {
    let address = usable_address(text)?;
    if address.port() == 0 {
        return Err("hazel-local has to know the port, so it cannot be 0".into());
    }
    Ok(address)
}
