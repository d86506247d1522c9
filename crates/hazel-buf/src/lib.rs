//! Page-aligned I/O buffers, recycled through a pool on each thread.
//!
//! A [`Buf`] has one owner and can be written. [`Buf::freeze`] turns it into a [`SharedBuf`], which can be
//! cloned and sliced but no longer changed. The bytes of either stay at one address while the value moves,
//! so the kernel can hold a pointer to them. Once a thread's pool is warm, nothing here allocates.
//!
//! A device that reaches memory by itself can reserve the [`Arena`], which buffers then come from.

mod arena;
mod page;
mod pool;

use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use zerocopy::IntoBytes;

pub use crate::arena::Arena;
pub use crate::pool::wipe_heap_buffers;

/// The alignment of every buffer, which is enough for direct I/O.
pub const ALIGNMENT: usize = 4096;

/// A writable buffer with one owner.
#[derive(Default)]
pub struct Buf {
    pages: pool::Pages,
    len: usize,
}

impl Buf {
    /// A buffer that still holds whatever its last user left, possibly another tenant's data.
    /// Fill all of it before any of it leaves the process.
    #[inline]
    pub fn recycled(len: usize) -> Self {
        Self { pages: pool::take_pages(len), len }
    }

    /// A buffer of zeroes.
    pub fn zeroed(len: usize) -> Self {
        let mut buf = Self::recycled(len);
        buf.fill(0);
        buf
    }

    /// A buffer that holds a copy of `bytes`.
    pub fn copy_from(bytes: &[u8]) -> Self {
        let mut buf = Self::recycled(bytes.len());
        buf.copy_from_slice(bytes);
        buf
    }

    /// Drops the bytes past `len`, if there are any.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Gives up writing in exchange for sharing.
    #[inline]
    pub fn freeze(self) -> SharedBuf {
        SharedBuf { range: 0..self.len, whole: Some(pool::share(self)) }
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.pages.as_bytes()[..self.len]
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages.as_mut_bytes()[..self.len]
    }
}

impl Drop for Buf {
    #[inline]
    fn drop(&mut self) {
        if !self.pages.is_empty() {
            pool::return_pages(std::mem::take(&mut self.pages));
        }
    }
}

/// Shows only the length: the bytes may be a tenant's.
impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} bytes)", self.len)
    }
}

/// A read-only view of a buffer, which returns to a pool when its last view is dropped.
#[derive(Clone, Default)]
pub struct SharedBuf {
    whole: Option<Arc<Buf>>,
    range: Range<usize>,
}

impl SharedBuf {
    /// A view of part of this one.
    ///
    /// # Panics
    /// If `range` is out of bounds, as slicing does.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let len = self[range.clone()].len();
        let start = self.range.start + range.start;
        Self { whole: self.whole.clone(), range: start..start + len }
    }
}

impl From<Buf> for SharedBuf {
    fn from(buf: Buf) -> Self {
        buf.freeze()
    }
}

impl Deref for SharedBuf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.whole.as_ref().map_or(&[], |whole| &whole[self.range.clone()])
    }
}

impl Drop for SharedBuf {
    #[inline]
    fn drop(&mut self) {
        if let Some(whole) = self.whole.take() {
            pool::unshare(whole);
        }
    }
}

/// Shows only the length: the bytes may be a tenant's.
impl fmt::Debug for SharedBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedBuf({} bytes)", self.range.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_and_exactly_as_long_as_asked() {
        for len in [1, 4095, 4096, 4097, 128 << 10, (3 << 20) + 1] {
            let buf = Buf::recycled(len);
            assert_eq!((buf.len(), buf.as_ptr().addr() % ALIGNMENT), (len, 0));
        }
        assert!(Buf::recycled(0).is_empty());
    }

    #[test]
    fn a_reused_buffer_is_cleared_when_zeroes_are_asked_for() {
        let used = Buf::copy_from(&[7; 4096]);
        let address = used.as_ptr();
        drop(used);
        let reused = Buf::zeroed(4096);
        assert_eq!(reused.as_ptr(), address);
        assert_eq!(*reused, [0; 4096]);
    }

    #[test]
    fn a_shared_buffer_is_reused_only_after_its_last_view() {
        let whole = Buf::copy_from(b"0123456789").freeze();
        let address = whole.as_ptr();
        let part = whole.slice(2..8).slice(1..3);
        drop(whole);
        let other = Buf::zeroed(10);
        assert_ne!(other.as_ptr(), address);
        assert_eq!(&*part, b"34");
        drop(part);
        assert_eq!(Buf::recycled(10).as_ptr(), address);
    }
}
