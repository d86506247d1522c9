//! Who a program is and who is accepted: keys, roles, certificates and policies. Also the envelopes that secrets are
//! stored in. No I/O.

pub mod agreement;
mod authority;
mod distrust;
mod envelope;
mod keys;
mod peer;
mod policy;
mod role;
mod secret_buffer;
pub mod stored_key;

pub use authority::{Authority, Subject};
pub use distrust::Distrust;
pub use envelope::{Envelope, EnvelopeError};
pub use keys::{Fingerprint, PrivateKey, PublicKey};
pub use peer::{Peer, Side};
pub use policy::{Policy, Trust};
pub use role::Role;
pub use secret_buffer::SecretBuffer;
