//! A mutex that counts how often it is taken, for those that all of a disk's writers share.

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

#[derive(Default)]
pub(crate) struct CountedMutex<T>(Mutex<(u64, T)>);

impl<T> From<T> for CountedMutex<T> {
    fn from(value: T) -> Self {
        Self(Mutex::new((0, value)))
    }
}

impl<T> CountedMutex<T> {
    #[inline]
    pub(crate) fn lock(&self) -> MappedMutexGuard<'_, T> {
        MutexGuard::map(self.0.lock(), |(count, value)| {
            *count += 1;
            value
        })
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.lock().0
    }
}
