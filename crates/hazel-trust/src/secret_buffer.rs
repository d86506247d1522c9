//! A buffer for secrets that are being encoded.

use std::io;

use zeroize::Zeroizing;

/// Bytes that are wiped when dropped, and that leave no copy behind when they grow.
#[derive(Default)]
pub struct SecretBuffer(Zeroizing<Vec<u8>>);

impl SecretBuffer {
    /// A value as JSON.
    pub fn json(value: &impl serde::Serialize) -> Self {
        let mut buffer = Self::default();
        serde_json::to_writer(&mut buffer, value).expect("Hazel's own types have a JSON form");
        buffer
    }
}

impl std::ops::Deref for SecretBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl io::Write for SecretBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.capacity() - self.0.len() < bytes.len() {
            let mut larger = Zeroizing::new(Vec::with_capacity(2 * (self.0.len() + bytes.len())));
            larger.extend_from_slice(&self.0);
            self.0 = larger;
        }
        self.0.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
