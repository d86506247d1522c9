//! Listing and opening devices.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, OsStr, c_char};
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::behaviour::{BEHAVIOUR_FILE, REPORTS_FILE};
use crate::*;

pub(crate) struct DevInfo {
    life: Life,
    index: usize,
    behaviour: Behaviour,
}

impl DevInfo {
    pub(crate) fn describe(&self) -> (Device, Answers) {
        self.life.check();
        (self.behaviour.devices[self.index], self.behaviour.answers)
    }
}

pub(crate) struct Dev {
    pub(crate) life: Life,
    pub(crate) kind: Device,
    pub(crate) behaviour: Behaviour,
    pub(crate) report: RefCell<Report>,
    pub(crate) largest_map: Cell<usize>,
}

impl Dev {
    /// The fault, once it shows.
    pub(crate) fn fault(&self) -> Option<Fault> {
        self.behaviour.fault.filter(|_| self.report.borrow().tasks >= self.behaviour.healthy_tasks)
    }
}

fn beside_library(name: &str) -> PathBuf {
    // SAFETY: the structure is only pointers, and the address is in this library, so its file has a name.
    let file = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(beside_library as *const _, &raw mut info);
        CStr::from_ptr(info.dli_fname)
    };
    Path::new(OsStr::from_bytes(file.to_bytes())).with_file_name(name)
}

#[unsafe(no_mangle)]
extern "C" fn doca_version_runtime() -> *const c_char {
    c"stand-in".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn doca_error_get_name(status: Status) -> *const c_char {
    let name = match status {
        NO_MEMORY => c"DOCA_ERROR_NO_MEMORY",
        SHUTDOWN => c"DOCA_ERROR_SHUTDOWN",
        IO_FAILED => c"DOCA_ERROR_IO_FAILED",
        DRIVER => c"DOCA_ERROR_DRIVER",
        _ => c"DOCA_ERROR_UNKNOWN",
    };
    name.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn doca_devinfo_create_list(list: Out<*const Option<&DevInfo>>, len: Out<u32>) -> Status {
    let behaviour = fs::read(beside_library(BEHAVIOUR_FILE)).expect("the stand-in was installed");
    let behaviour: Behaviour = serde_json::from_slice(&behaviour).expect("a behaviour");
    if behaviour.devices.is_empty() {
        return NOT_FOUND;
    }
    len.write(behaviour.devices.len().try_into().expect("a few devices"));
    let info =
        |index| &*Box::leak(Box::new(DevInfo { life: Life::new(), index, behaviour: behaviour.clone() }));
    let entries: Vec<_> = (0..behaviour.devices.len()).map(|index| Some(info(index))).chain([None]).collect();
    list.write(entries.leak().as_ptr());
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn doca_devinfo_destroy_list(list: *const Option<&DevInfo>) -> Status {
    // SAFETY: a list ends with `None`.
    for info in (0..).map_while(|index| unsafe { *list.add(index) }) {
        info.life.end();
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_devinfo_get_pci_addr_str(info: &DevInfo, address: Out<[u8; 13]>) -> Status {
    info.life.check();
    address.write(format!("0000:03:00.{}\0", info.index).as_bytes().try_into().expect("a few devices"));
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn doca_dev_open(info: &DevInfo, dev: Out<&'static Dev>) -> Status {
    let (kind, behaviour) = (info.describe().0, info.behaviour.clone());
    hand_out(
        dev,
        Dev { life: Life::new(), kind, behaviour, report: RefCell::default(), largest_map: Cell::new(0) },
    )
}

#[unsafe(no_mangle)]
extern "C" fn doca_dev_close(dev: &Dev) -> Status {
    let line = serde_json::to_string(&dev.report).expect("JSON") + "\n";
    let mut reports =
        OpenOptions::new().append(true).open(beside_library(REPORTS_FILE)).expect("the reports");
    reports.write_all(line.as_bytes()).expect("room");
    dev.life.end()
}
