//! Checks of the kernel's modules, and of the RDMA device that some of them lead to.

use std::fs;
use std::path::Path;

use hazel_nvmf::Transport;

use super::finding::{Check, Finding};
use super::site::Site;

const MODULES: Check = Check("modules");
const RDMA: Check = Check("rdma");

pub(super) fn check(site: &Site) -> Vec<Finding> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let index = Path::new("/lib/modules").join(release.trim());
    let for_hosts = "to connect this machine to a volume";
    let mut findings = vec![module(&index, "nvme_tcp", for_hosts)];
    if site.uses_rdma() {
        findings.extend([
            module(&index, "nvme_rdma", for_hosts),
            module(&index, "ib_uverbs", "for RDMA"),
            module(&index, "rdma_ucm", "for RDMA"),
            rdma_device(),
        ]);
    }
    findings
}

fn module(index: &Path, name: &str, purpose: &str) -> Finding {
    let is_in = |list| lists(&fs::read_to_string(index.join(list)).unwrap_or_default(), name);
    if Path::new("/sys/module").join(name).exists() || is_in("modules.builtin") {
        MODULES.ok(format!("{name} is loaded"))
    } else if is_in("modules.dep") {
        MODULES.warning(
            format!("{name} is not loaded, and is needed {purpose}"),
            format!("run `modprobe {name}`, and add that name to /etc/modules-load.d/hazel.conf"),
        )
    } else {
        MODULES.warning(
            format!("this kernel has no {name}, which is needed {purpose}"),
            "install the kernel's further modules (on Ubuntu, linux-modules-extra), or boot a kernel that has it",
        )
    }
}

/// Each line starts with a module's path, where a dash may stand for an underscore.
fn lists(list: &str, name: &str) -> bool {
    let mut stems = list.lines().filter_map(|line| line.split_once(".ko")?.0.rsplit('/').next());
    stems.any(|stem| stem.replace('-', "_") == name)
}

fn rdma_device() -> Finding {
    match Transport::Rdma.check() {
        Ok(()) => RDMA.ok("a device answers"),
        Err(error) if cfg!(feature = "rdma") => RDMA.failed(
            error.to_string(),
            "load the adapter's driver and install ibverbs-providers, until `rdma link` lists it; or use TCP addresses",
        ),
        Err(error) => RDMA.failed(error.to_string(), "build with `--features rdma`, or use TCP addresses"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_module_is_listed_only_by_its_own_line() {
        let list = "kernel/host/nvme-tcp.ko.xz: kernel/host/nvme-core.ko.xz\nkernel/core/rdma_ucm.ko\n";
        let listed = ["nvme_tcp", "rdma_ucm", "nvme_core", "tcp"].map(|name| super::lists(list, name));
        assert_eq!(listed, [true, true, false, false]);
    }
}
