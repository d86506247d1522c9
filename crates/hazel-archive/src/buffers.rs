//! Memory for objects that is used again. Faulting in new memory for each pack takes longer than the cipher does.

use std::sync::Arc;

use parking_lot::Mutex;

/// The buffers that are not in use. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct BufferPool(Arc<Mutex<Vec<Vec<u8>>>>);

/// It returns to its pool when it is dropped.
pub(crate) struct PooledBuffer {
    pub(crate) bytes: Vec<u8>,
    pool: BufferPool,
}

impl BufferPool {
    /// An empty one.
    pub(crate) fn take(&self) -> PooledBuffer {
        PooledBuffer { bytes: self.0.lock().pop().unwrap_or_default(), pool: self.clone() }
    }
}

impl AsRef<[u8]> for PooledBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for PooledBuffer {
    fn drop(&mut self) {
        self.bytes.clear();
        self.pool.0.lock().push(std::mem::take(&mut self.bytes));
    }
}
