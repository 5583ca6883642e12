//! Locks that outlive a panic.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A component that panics is replaced, and must not take those that share its state along.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
