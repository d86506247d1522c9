//! The benchmark's command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use futures_lite::future::block_on;
use hazel_nvmf::{Endpoint, Transport};
use hazel_service::{Address, Size};

use crate::contestant::Kind;
use crate::experiment::Experiment;
use crate::nvme::Target;

/// Measures Hazel beside its peers. Set SPDK_DIR to a build of SPDK to include that.
#[derive(Parser)]
pub(crate) struct Options {
    /// What to run [default: everything]
    pub(crate) experiments: Vec<Experiment>,
    /// Where the disk files go, unless an experiment keeps them in memory
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    pub(crate) dir: PathBuf,
    /// A blank device or partition to use instead of a file; give one for each of Hazel's contestants
    #[arg(long, value_name = "PATH")]
    pub(crate) disk: Vec<PathBuf>,
    /// The address of this machine that both of Hazel's hops use: HOST, or with the feature `rdma`, rdma://HOST
    #[arg(long, default_value = "127.0.0.1", value_parser = host)]
    pub(crate) address: String,
    /// A running NVMe-oF target for the contestant `target`. All its data is destroyed
    #[arg(long, value_name = "ADDR,NQN", value_parser = target)]
    pub(crate) overwrite_target: Option<Target>,
    /// The size of each volume
    #[arg(long, default_value = "1G")]
    pub(crate) size: Size,
    /// The length of one turn; an application gets ten times as long
    #[arg(long = "seconds", default_value = "0.5", value_parser = seconds)]
    pub(crate) turn: Duration,
    /// How many turns each contestant gets; with applications, three at most
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) rounds: u32,
    /// The length of the sustained run
    #[arg(long = "sustained-seconds", default_value = "600", value_parser = seconds)]
    pub(crate) sustained: Duration,
    /// Who takes part, instead of each experiment's own choice
    #[arg(long, value_delimiter = ',')]
    pub(crate) contestants: Vec<Kind>,
    /// Runs only the workloads whose names contain this
    #[arg(long, default_value = "")]
    pub(crate) workloads: String,
    /// Where results.json and the plots go [default: end-to-end in Cargo's target directory]
    #[arg(long, value_name = "DIR")]
    pub(crate) out: Option<PathBuf>,
    /// Cargo passes this to every benchmark.
    #[arg(long, hide = true)]
    bench: bool,
}

type ParseError = Box<dyn std::error::Error + Send + Sync>;

fn seconds(text: &str) -> Result<Duration, ParseError> {
    let time = Duration::try_from_secs_f64(text.parse()?)?;
    if time < Duration::from_millis(100) { Err("it takes at least 0.1 s".into()) } else { Ok(time) }
}

fn endpoint(text: &str) -> Result<Endpoint, ParseError> {
    let address: Address = text.parse()?;
    let transport = if address.is_rdma() { Transport::Rdma } else { Transport::Tcp };
    let address = block_on(address.resolve())?[0];
    transport.check()?;
    Ok(Endpoint { transport, address })
}

fn host(text: &str) -> Result<String, ParseError> {
    endpoint(&format!("{text}:4420")).map(|_| text.into())
}

fn target(text: &str) -> Result<Target, ParseError> {
    let (address, subsystem) = text.split_once(',').ok_or("a comma goes between the address and the NQN")?;
    Ok(Target { endpoint: endpoint(address)?, subsystem: subsystem.parse()?, tls: None })
}
