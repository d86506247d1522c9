//! The kernel's keyring of NVMe TLS keys, from which `tlshd` takes a key whenever the kernel connects.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;

use hazel_nvmf::Psk;
use libc::{
    KEY_SPEC_THREAD_KEYRING, KEYCTL_LINK, KEYCTL_READ, KEYCTL_SEARCH, KEYCTL_UNLINK, SYS_keyctl, c_long,
};
use nix::errno::Errno;
use zeroize::Zeroizing;

pub(super) struct Keyring(c_long);

impl Keyring {
    /// It serves only the calling thread.
    pub(super) fn open() -> io::Result<Self> {
        let serial = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            // Any user can make a keyring of that name, but only the kernel's starts with a dot.
            [serial, _, _, _, _, "0", _, "keyring", ".nvme:", _] => c_long::from_str_radix(serial, 16).ok(),
            _ => None,
        };
        let keyring = String::from_utf8_lossy(&std::fs::read("/proc/keys")?).lines().find_map(serial);
        let keyring = keyring.ok_or_else(|| {
            io::Error::other(
                "the kernel has no keyring for NVMe; it needs Linux 6.12, with the module nvme-tcp loaded",
            )
        })?;
        // Only a thread that has the keyring may search it, and read its keys.
        // SAFETY: this operation takes two integers, and touches none of our memory.
        Errno::result(unsafe { libc::syscall(SYS_keyctl, KEYCTL_LINK, keyring, KEY_SPEC_THREAD_KEYRING) })?;
        Ok(Self(keyring))
    }

    fn find(&self, identity: &str) -> io::Result<Option<c_long>> {
        let identity = CString::new(identity)?;
        // SAFETY: the kernel only reads the two strings, which end in zeroes and outlive the call.
        let found = unsafe {
            libc::syscall(SYS_keyctl, KEYCTL_SEARCH, self.0, c"psk".as_ptr(), identity.as_ptr(), 0)
        };
        match Errno::result(found) {
            Err(Errno::ENOKEY | Errno::EKEYREVOKED) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    /// Whether it has this very key, and not only one with its identity.
    pub(super) fn has(&self, psk: &Psk) -> io::Result<bool> {
        let Some(key) = self.find(psk.identity())? else { return Ok(false) };
        let mut stored = Zeroizing::new([0_u8; 64]);
        // SAFETY: the kernel writes at most the given length to the buffer.
        let len = unsafe { libc::syscall(SYS_keyctl, KEYCTL_READ, key, stored.as_mut_ptr(), stored.len()) };
        let len = usize::try_from(Errno::result(len)?).map_err(io::Error::other)?;
        Ok(stored.get(..len) == Some(psk.secret()))
    }

    /// It takes the place of any with the same identity.
    pub(super) fn add(&self, psk: &Psk) -> io::Result<()> {
        let (kind, identity, secret) = (c"psk", CString::new(psk.identity())?, psk.secret());
        // SAFETY: the kernel only reads the two strings and `secret`, which all outlive the call.
        let added = unsafe {
            libc::syscall(
                libc::SYS_add_key,
                kind.as_ptr(),
                identity.as_ptr(),
                secret.as_ptr(),
                secret.len(),
                self.0,
            )
        };
        Ok(Errno::result(added).map(drop)?)
    }

    pub(super) fn remove(&self, identity: &str) -> io::Result<()> {
        let Some(key) = self.find(identity)? else { return Ok(()) };
        // SAFETY: this operation takes two integers, and touches none of our memory.
        Ok(Errno::result(unsafe { libc::syscall(SYS_keyctl, KEYCTL_UNLINK, key, self.0) }).map(drop)?)
    }
}
