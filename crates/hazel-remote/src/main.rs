//! The `hazel-remote` daemon.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use hazel_remote::Config;

/// Hazel's storage server: keeps ciphertext on an untrusted disk and proves that it is the latest.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The remote.toml that `hazelctl init` wrote
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

fn main() -> ExitCode {
    hazel_service::run_main("hazel-remote", async |shutdown| {
        let file = Arguments::parse().config;
        let config = Config::load(&file)?;
        hazel_service::harden()?;
        hazel_service::create_files_for_owner_of(&config.identity.key)?;
        hazel_remote::run(&config, &shutdown)
            .await
            .map_err(|failure| hazel_service::config::trace(failure, &[file]))
    })
}
