//! A value that each worker thread makes for itself, once.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, Weak};

/// A value, and a token that dies with its [`PerThread`].
type Entry = (Weak<()>, Rc<dyn Any>);

thread_local! {
    static VALUES: RefCell<Vec<Entry>> = RefCell::default();
}

pub(crate) struct PerThread<T> {
    token: Arc<()>,
    make: Box<dyn Fn() -> T + Send + Sync>,
}

impl<T: 'static> PerThread<T> {
    pub(crate) fn new(make: impl Fn() -> T + Send + Sync + 'static) -> Self {
        Self { token: Arc::default(), make: Box::new(make) }
    }

    /// This thread's value, which must be a worker's. Call it once a connection, not once a request.
    pub(crate) fn get(&self) -> Rc<T> {
        let token = Arc::downgrade(&self.token);
        let found = VALUES.with_borrow_mut(|values| {
            if values.capacity() == 0 {
                values.reserve(1);
                drop_with_runtime();
            }
            values
                .iter()
                .find(|(owner, _)| owner.ptr_eq(&token))
                .and_then(|(_, value)| value.clone().downcast().ok())
        });
        found.unwrap_or_else(|| {
            let value = Rc::new((self.make)());
            let orphans: Vec<_> = VALUES.with_borrow_mut(|values| {
                values.push((token, value.clone()));
                values.extract_if(.., |(owner, _)| owner.strong_count() == 0).collect()
            });
            // Only now, since dropping a value may use others.
            drop(orphans);
            value
        })
    }

    /// Takes this thread's value away, if it has made one.
    pub(crate) fn take(&self) -> Option<Rc<T>> {
        let token = Arc::downgrade(&self.token);
        let is_gone = |(owner, _): &mut Entry| owner.ptr_eq(&token) || owner.strong_count() == 0;
        let taken: Vec<_> = VALUES.with_borrow_mut(|values| values.extract_if(.., is_gone).collect());
        taken.into_iter().find(|(owner, _)| owner.ptr_eq(&token)).and_then(|(_, value)| value.downcast().ok())
    }
}

/// The values may own sockets and tasks, so they must go when the runtime does, not when the thread does.
fn drop_with_runtime() {
    struct Clear;

    impl Drop for Clear {
        fn drop(&mut self) {
            drop(VALUES.take());
        }
    }

    let clear = Clear;
    hazel_rt::spawn(async move {
        let _clear = clear;
        std::future::pending::<()>().await;
    })
    .detach();
}
