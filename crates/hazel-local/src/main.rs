//! The `hazel-local` daemon.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use hazel_local::Config;

/// Hazel's gateway: serves volumes over NVMe/TCP, and encrypts every sector before it leaves.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The local.toml that `hazelctl init` wrote
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

fn main() -> ExitCode {
    hazel_service::run_main("hazel-local", async |shutdown| {
        let file = Arguments::parse().config;
        let config = Config::load(&file)?;
        hazel_service::harden()?;
        hazel_service::create_files_for_owner_of(&config.identity.key)?;
        hazel_local::run(&config, &file, &shutdown)
            .await
            .map_err(|failure| hazel_service::config::trace(failure, &[file]))
    })
}
