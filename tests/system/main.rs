//! Hazel's promises and interface, checked on the real binaries.

mod access;
mod admin;
mod api;
mod attestation;
mod audit;
mod backup;
mod bounds;
mod brokers;
mod bundles;
mod clocks;
mod crashes;
mod credentials;
mod ctl;
mod data;
mod disk_names;
mod disks;
mod doctor;
mod gateways;
mod health;
mod hosts;
mod inline;
mod input;
mod key_directory;
mod keys;
mod labels;
mod lifecycle;
mod limits;
mod link;
mod manual;
mod mirrors;
mod mishaps;
mod mistakes;
mod monitoring;
mod names;
mod nbd;
mod outages;
mod printed;
mod process;
mod provisioner;
mod relay;
mod reload;
mod reserve;
mod rollbacks;
mod room;
mod sharing;
mod slow;
mod snapshots;
mod space;
mod stored;
mod tampering;
mod tenants;
mod tls;
mod unflushed;
mod volumes;
mod witness;
mod wrong_disk;

fn contains(bytes: &[u8], wanted: &[u8]) -> bool {
    // SAFETY: both pointers come with the lengths of their slices, which are only read.
    #[allow(unsafe_code)]
    let found =
        unsafe { libc::memmem(bytes.as_ptr().cast(), bytes.len(), wanted.as_ptr().cast(), wanted.len()) };
    !found.is_null()
}
