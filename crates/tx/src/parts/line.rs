//! A first-come, first-served line of waiters.
//!
//! Whoever changes the channel runs the first waiter's attempt for it. So a waiter that is never
//! polled again holds only what it was given, which expires, and never the line.

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use wal_core::task::Mutex;

struct Waiter<T> {
    id: u64,
    attempt: Box<dyn FnMut() -> Option<T> + Send>,
    waker: Option<Waker>,
}

struct Waiters<T> {
    last_id: u64,
    waiting: VecDeque<Waiter<T>>,
    served: BTreeMap<u64, T>,
}

pub(crate) struct Line<T>(Mutex<Waiters<T>>);

impl<T> Line<T> {
    pub(crate) fn new() -> Arc<Self> {
        let waiters = Waiters { last_id: 0, waiting: VecDeque::new(), served: BTreeMap::new() };
        Arc::new(Self(Mutex::new(waiters)))
    }

    pub(crate) fn join(
        self: &Arc<Self>,
        mut attempt: impl FnMut() -> Option<T> + Send + 'static,
    ) -> Turn<T> {
        let mut line = self.0.lock();
        if line.waiting.is_empty()
            && let Some(value) = attempt()
        {
            return Turn::ready(value);
        }
        line.last_id += 1;
        let id = line.last_id;
        line.waiting.push_back(Waiter { id, attempt: Box::new(attempt), waker: None });
        Turn { value: None, place: Some((Arc::clone(self), id)) }
    }

    pub(crate) fn serve(&self) {
        let mut done = Vec::new();
        let mut line = self.0.lock();
        while let Some(value) = line.waiting.front_mut().and_then(|waiter| (waiter.attempt)()) {
            let waiter = line.waiting.pop_front().expect("it was just served");
            line.served.insert(waiter.id, value);
            done.push(waiter);
        }
        drop(line);
        done.into_iter().filter_map(|waiter| waiter.waker).for_each(Waker::wake);
    }
}

pub(crate) struct Turn<T> {
    value: Option<T>,
    place: Option<(Arc<Line<T>>, u64)>,
}

impl<T> Turn<T> {
    pub(crate) fn ready(value: T) -> Self {
        Self { value: Some(value), place: None }
    }
}

impl<T> Unpin for Turn<T> {}

impl<T> Future for Turn<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let Some((line, id)) = &self.place else {
            return Poll::Ready(self.value.take().expect("a finished future is not polled again"));
        };
        let mut line = line.0.lock();
        if let Some(value) = line.served.remove(id) {
            drop(line);
            self.place = None;
            return Poll::Ready(value);
        }
        if let Ok(index) = line.waiting.binary_search_by_key(id, |waiter| waiter.id) {
            line.waiting[index].waker = Some(context.waker().clone());
        }
        Poll::Pending
    }
}

impl<T> Drop for Turn<T> {
    fn drop(&mut self) {
        let Some((line, id)) = self.place.take() else { return };
        let mut waiters = line.0.lock();
        let index = waiters.waiting.binary_search_by_key(&id, |waiter| waiter.id).ok();
        let left =
            (index.and_then(|index| waiters.waiting.remove(index)), waiters.served.remove(&id));
        drop(waiters);
        // Outside the lock: dropping what was served rolls it back, which serves the line.
        drop(left);
        if index == Some(0) {
            line.serve();
        }
    }
}
