//! The machine's devices, and what each can do.

use std::rc::Rc;

use doca_sys::{Api, Dev, DevInfo, KEY_256, PCI_ADDRESS_SIZE, Status, TaskCalls};

use super::{Direction, SEALED_SIZE, create, released, text};
use crate::Error;

/// A device that can seal and open a sector. Any thread may open it.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub(crate) api: &'static Api,
    /// The functions of one card can share an address, so the place in the list is needed too.
    pub(crate) index: usize,
    pub(crate) address: String,
    /// Whether a sector and its tag may lie apart, as a chain of two buffers.
    pub(crate) chains: bool,
}

pub(crate) fn version(api: &Api) -> String {
    // SAFETY: the answer is a static string.
    unsafe { text((api.common.version_runtime)()) }
}

/// Each device, or what it lacks.
pub(crate) fn candidates(api: &'static Api) -> Result<Vec<Result<Candidate, String>>, Error> {
    let list = List::new(api)?;
    Ok((0..list.entries().len()).filter_map(|index| list.candidate(index)).collect())
}

struct List {
    api: &'static Api,
    raw: *mut *mut DevInfo,
    len: u32,
}

impl List {
    fn new(api: &'static Api) -> Result<Self, Error> {
        let mut len = 0;
        // SAFETY: both pointers are to locals.
        match create(api, "devinfo_create_list", |raw| unsafe {
            (api.common.devinfo_create_list)(raw, &raw mut len)
        }) {
            Ok(raw) => Ok(Self { api, raw, len }),
            Err(refused) if refused.status == Status::NOT_FOUND => {
                Ok(Self { api, raw: std::ptr::null_mut(), len: 0 })
            }
            Err(refused) => Err(refused.into()),
        }
    }

    fn entries(&self) -> &[*mut DevInfo] {
        if self.raw.is_null() {
            return &[];
        }
        // SAFETY: DOCA made an array of this length, which lasts until `self` is dropped.
        unsafe { std::slice::from_raw_parts(self.raw, self.len as usize) }
    }

    fn candidate(&self, index: usize) -> Option<Result<Candidate, String>> {
        let (api, info) = (self.api, *self.entries().get(index)?);
        // One byte more than DOCA may write, so that the string always ends.
        let mut address = [0; PCI_ADDRESS_SIZE + 1];
        // SAFETY: the entry is alive, and the buffer is as large as the call asks for.
        let address = unsafe {
            let _ = (api.common.devinfo_get_pci_addr_str)(info, address.as_mut_ptr());
            text(address.as_ptr())
        };
        // SAFETY: the entry is alive.
        Some(match Direction::BOTH.map(|direction| unsafe { longest_chain(direction.calls(api), info) }) {
            [Ok(seal), Ok(open)] => Ok(Candidate { api, index, address, chains: seal.min(open) >= 2 }),
            [Err(lack), _] | [_, Err(lack)] => Err(format!("{address} has no {lack}")),
        })
    }
}

impl Drop for List {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: no entry is used after this, and opened devices do not need the list.
            released(self.api, "devinfo_destroy_list", unsafe {
                (self.api.common.devinfo_destroy_list)(self.raw)
            });
        }
    }
}

/// How many buffers a task may chain, or the first thing that the device lacks.
///
/// # Safety
/// `info` must be an entry of a live list.
unsafe fn longest_chain(calls: &TaskCalls, info: *const DevInfo) -> Result<u32, &'static str> {
    let need = |met: bool, lack| if met { Ok(()) } else { Err(lack) };
    let yes = |status| status == Status::SUCCESS;
    let (mut iv, mut size, mut chain) = (0, 0, 0);
    // SAFETY: the caller vouches for `info`, and the other pointers are to locals.
    unsafe {
        need(yes((calls.cap_is_supported)(info)), "AES-GCM")?;
        need(yes((calls.cap_is_key_type_supported)(info, KEY_256)), "256-bit keys")?;
        need(yes((calls.cap_is_tag_128_supported)(info)), "128-bit tags")?;
        need(yes((calls.cap_get_max_iv_len)(info, &raw mut iv)) && iv >= 12, "96-bit nonces")?;
        let known = yes((calls.cap_get_max_buf_size)(info, &raw mut size));
        need(known && size >= SEALED_SIZE as u64, "room for a sector and its tag")?;
        Ok(if yes((calls.cap_get_max_list_buf_num_elem)(info, &raw mut chain)) { chain } else { 1 })
    }
}

/// One thread's handle on a device.
pub(super) struct Device {
    pub(super) api: &'static Api,
    pub(super) raw: *mut Dev,
}

impl Device {
    pub(super) fn open(wanted: &Candidate) -> Result<Rc<Self>, Error> {
        let (api, list) = (wanted.api, List::new(wanted.api)?);
        if !matches!(list.candidate(wanted.index), Some(Ok(found)) if found.address == wanted.address) {
            return Err(Error::Fault("the device has gone"));
        }
        let info = list.entries()[wanted.index];
        // SAFETY: the entry is alive.
        let raw = create(api, "dev_open", |raw| unsafe { (api.common.dev_open)(info, raw) })?;
        Ok(Rc::new(Self { api, raw }))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever uses the device holds a reference to it, so nothing does.
        released(self.api, "dev_close", unsafe { (self.api.common.dev_close)(self.raw) });
    }
}
