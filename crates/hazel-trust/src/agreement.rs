//! X25519 with keys that last, for secrets that one program seals and another opens years later.

use aws_lc_rs::agreement::{PrivateKey, UnparsedPublicKey, X25519, agree};
use hazel_core::Key;

fn load(private: &Key) -> PrivateKey {
    PrivateKey::from_private_key(&X25519, private.expose()).expect("any 32 bytes are a key")
}

/// The public half of any key.
pub fn public_half(private: &Key) -> Vec<u8> {
    load(private).compute_public_key().expect("every private key has one").as_ref().into()
}

/// The secret that the holder of `public`'s private half gets too, unless `public` is no good key.
pub fn shared_secret(private: &Key, public: &[u8]) -> Option<Key> {
    let key = |shared: &[u8]| shared.try_into().map(Key::from_bytes).map_err(drop);
    agree(&load(private), UnparsedPublicKey::new(&X25519, public), (), key).ok()
}
