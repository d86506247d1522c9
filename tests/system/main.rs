//! Hazel's promises and interface, checked on the real binaries.

mod access;
mod admin;
mod audit;
mod backup;
mod bounds;
mod crashes;
mod data;
mod doctor;
mod hosts;
mod inline;
mod lifecycle;
mod link;
mod mistakes;
mod nbd;
mod outages;
mod relay;
mod space;
mod tampering;
mod wrong_disk;

fn contains(bytes: &[u8], wanted: &[u8]) -> bool {
    // SAFETY: both pointers come with the lengths of their slices, which are only read.
    #[allow(unsafe_code)]
    let found =
        unsafe { libc::memmem(bytes.as_ptr().cast(), bytes.len(), wanted.as_ptr().cast(), wanted.len()) };
    !found.is_null()
}
