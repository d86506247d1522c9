//! In-band authentication with DH-HMAC-CHAP: each end proves that it knows a secret. No I/O.

mod claim;
mod exchange;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod group;
#[cfg(test)]
pub(crate) mod lab;
mod message;
#[cfg(test)]
mod tests;

pub(crate) use self::claim::{Claim, Doubt};
pub(crate) use self::exchange::Exchange;

fn fill_randomly(bytes: &mut [u8]) {
    aws_lc_rs::rand::fill(bytes).expect("the kernel has random numbers");
}

/// A challenge and its sequence number.
fn random_challenge(hash: hazel_hosts::Hash) -> (Vec<u8>, u32) {
    let (mut challenge, mut sequence) = (vec![0; hash.output_len().into()], [0; 4]);
    fill_randomly(&mut challenge);
    fill_randomly(&mut sequence);
    // Zero is reserved.
    (challenge, u32::from_le_bytes(sequence).max(1))
}
