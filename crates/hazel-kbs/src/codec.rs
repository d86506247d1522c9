//! The pieces that stored secrets are made of. No I/O.
//!
//! Numbers are little-endian. A list starts with a `u32` count, and a name is a length byte and that many bytes of UTF-8.

use zeroize::Zeroizing;

#[derive(Default)]
pub(crate) struct Writer(pub(crate) Zeroizing<Vec<u8>>);

impl Writer {
    pub(crate) fn list<T>(&mut self, items: impl ExactSizeIterator<Item = T>, write: impl Fn(&mut Self, T)) {
        self.bytes(&u32::try_from(items.len()).expect("no list is that long").to_le_bytes());
        items.for_each(|item| write(self, item));
    }

    pub(crate) fn name(&mut self, name: &str) {
        self.bytes(&[u8::try_from(name.len()).expect("names are checked on their way in")]);
        self.bytes(name.as_bytes());
    }

    pub(crate) fn bytes(&mut self, bytes: &[u8]) {
        // A `Vec` that grew by itself would leave secrets in its old allocation.
        if self.0.capacity() - self.0.len() < bytes.len() {
            let mut larger = Zeroizing::new(Vec::with_capacity(2 * (self.0.len() + bytes.len())));
            larger.extend_from_slice(&self.0);
            self.0 = larger;
        }
        self.0.extend_from_slice(bytes);
    }
}

pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    /// Grows with the items that are really there, whatever the count claims.
    pub(crate) fn list<T>(&mut self, read: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.u32()?).map(|_| read(self)).collect()
    }

    pub(crate) fn name(&mut self) -> Option<&'a str> {
        let len = usize::from(self.u8()?);
        str::from_utf8(self.0.split_off(..len)?).ok()
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        self.array().copied().map(u32::from_le_bytes)
    }

    pub(crate) fn u8(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Option<&'a [u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }
}
