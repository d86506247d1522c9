//! The NBD servers that people use today.

use std::path::Path;
use std::process::Command;

use hazel_service::Size;
use hazel_tests::{Process, run, wait_for};

/// The data is throwaway, so this protects nothing.
const SECRET: [&str; 2] = ["--object", "secret,id=key,data=benchmark"];

#[derive(Clone, Copy)]
pub(crate) enum Peer {
    NbdkitFile,
    NbdkitLuks,
    QemuLuks,
}

impl Peer {
    /// Serves a new image, called `name` in `dir`, on `socket`.
    pub(crate) fn start(self, dir: &Path, name: &str, size: Size, socket: &Path) -> Process {
        crate::install(&["nbdkit", "qemu-utils"]);
        let command = |program| {
            let mut command = Command::new(program);
            command.current_dir(dir);
            command
        };
        let mut create = command("qemu-img");
        match self {
            Self::NbdkitFile => create.args(["create", "-f", "raw"]),
            _ => create.args(["create", "-f", "luks", "-o", "key-secret=key,iter-time=100"]).args(SECRET),
        };
        create.args([name, &size.bytes().to_string()]);
        // For LUKS it times a hash, and gives up whenever that falls between two of the kernel's ticks.
        let timed =
            (0..20).map(|_| run(&mut create)).find(|exit| !exit.stderr.contains("accurate CPU usage"));
        timed.expect("qemu-img can time its hash").success();

        let mut server = command(if matches!(self, Self::QemuLuks) { "qemu-nbd" } else { "nbdkit" });
        match self {
            Self::NbdkitFile => server.args(["-f", "-U"]).arg(socket).args(["file", name]),
            Self::NbdkitLuks => server.args(["-f", "--filter=luks", "-U"]).arg(socket).args([
                "file",
                name,
                "passphrase=benchmark",
            ]),
            Self::QemuLuks => server
                .args(SECRET)
                .args(["--shared=0", "-t", "-k"])
                .arg(socket)
                .args(["--image-opts", &format!("driver=luks,key-secret=key,file.filename={name}")]),
        };
        let server = Process::spawn(&mut server);
        wait_for("the peer's socket", || socket.exists());
        server
    }
}
