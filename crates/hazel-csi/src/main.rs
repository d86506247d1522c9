//! `hazel-csi`, which gives Kubernetes Hazel's volumes. It parses each call, asks `hazel-client` or the kernel, and answers.
//!
//! The *controller* has the tenants' credentials. A *node* has none, and gets a key for each volume that is published to it.

mod access;
mod calls;
mod controller;
mod grant;
mod handle;
mod node;
mod server;

/// The messages and services. Those with secrets must never be logged.
#[allow(clippy::all, clippy::pedantic, missing_docs, unreachable_pub, reason = "it is generated")]
mod csi {
    include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));
}

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::csi::controller_server::ControllerServer;
use crate::csi::node_server::NodeServer;

/// Hazel's CSI driver: gives Kubernetes volumes of an existing deployment.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The Unix socket to answer on
    #[arg(long, value_name = "PATH", global = true, default_value = "/csi/csi.sock")]
    socket: PathBuf,
    #[command(subcommand)]
    role: Role,
}

#[derive(Subcommand)]
enum Role {
    /// Make, publish and delete volumes and snapshots
    Controller(controller::Options),
    /// Connect to the volumes that are published to this machine, and mount them
    Node(node::Options),
}

fn main() -> ExitCode {
    hazel_service::run_main("hazel-csi", async |shutdown| {
        let Arguments { socket, role } = Arguments::parse();
        hazel_service::harden()?;
        match role {
            Role::Controller(options) => {
                let service = ControllerServer::new(controller::Service::new(options)?);
                server::serve(&socket, service, &shutdown).await
            }
            Role::Node(options) => {
                server::serve(&socket, NodeServer::new(node::Service::new(&options)?), &shutdown).await
            }
        }
    })
}
