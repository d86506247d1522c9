//! In-band authentication with DH-HMAC-CHAP: each end proves that it knows a secret. No I/O.

mod exchange;
mod group;
mod hash;
#[cfg(test)]
pub(crate) mod lab;
mod message;
mod secret;
#[cfg(test)]
mod tests;

pub(crate) use self::exchange::Exchange;
pub use self::secret::{Credentials, Secret, SecretError};

fn fill_randomly(bytes: &mut [u8]) {
    aws_lc_rs::rand::fill(bytes).expect("the kernel has random numbers");
}
