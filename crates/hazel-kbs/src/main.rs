//! The `hazel-kbs` daemon.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use hazel_kbs::Config;

/// Hazel's key broker: gives volume keys and counter leases to hazel-local.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The kbs.toml that `hazelctl init` wrote
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

fn main() -> ExitCode {
    hazel_service::run_main("hazel-kbs", async |shutdown| {
        let arguments = Arguments::parse();
        hazel_service::harden()?;
        let config = Config::load(&arguments.config)?;
        hazel_service::create_files_for_owner_of(&config.identity.key)?;
        hazel_kbs::run(&config, &shutdown)
            .await
            .map_err(|failure| hazel_service::config::trace(failure, &[arguments.config]))
    })
}
