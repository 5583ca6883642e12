//! A first-come, first-served line of waiters, in which some give way to all others.
//!
//! Whoever changes the channel runs the first waiter's attempt for it. So a waiter that is never
//! polled again holds only what it was given, which expires, and never the line.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use wal_core::task::{Mutex, Scheduler};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    Ordinary,
    /// Served only while no ordinary waiter is left.
    Yielding,
}

/// The time spent in a line.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Waited {
    pub by_any: Duration,
    pub by_all: Duration,
}

type Place = (Rank, u64);

struct Waiter<T> {
    attempt: Box<dyn FnMut() -> Option<T> + Send>,
    waker: Option<Waker>,
}

struct Waiters<T> {
    last_id: u64,
    waiting: BTreeMap<Place, Waiter<T>>,
    served: BTreeMap<Place, T>,
    scheduler: Scheduler,
    waited: Waited,
    counted_until: Instant,
}

impl<T> Waiters<T> {
    /// Must come before any change to the number of waiters.
    fn count_time(&mut self) {
        let now = self.scheduler.now();
        let passed = now - std::mem::replace(&mut self.counted_until, now);
        if !self.waiting.is_empty() {
            self.waited.by_any += passed;
            self.waited.by_all += passed * self.waiting.len() as u32;
        }
    }

    fn remove(&mut self, place: Place) -> Option<Waiter<T>> {
        self.count_time();
        self.waiting.remove(&place)
    }

    fn first(&self) -> Option<Place> {
        self.waiting.keys().next().copied()
    }
}

pub(crate) struct Line<T>(Mutex<Waiters<T>>);

impl<T> Line<T> {
    pub(crate) fn new(scheduler: &Scheduler) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Waiters {
            last_id: 0,
            waiting: BTreeMap::new(),
            served: BTreeMap::new(),
            scheduler: scheduler.clone(),
            waited: Waited::default(),
            counted_until: scheduler.now(),
        })))
    }

    pub(crate) fn waited(&self) -> Waited {
        let mut line = self.0.lock();
        line.count_time();
        line.waited
    }

    pub(crate) fn join(
        self: &Arc<Self>,
        rank: Rank,
        mut attempt: impl FnMut() -> Option<T> + Send + 'static,
    ) -> Turn<T> {
        let mut line = self.0.lock();
        if line.first().is_none_or(|(first, _)| rank < first)
            && let Some(value) = attempt()
        {
            return Turn::ready(value);
        }
        line.last_id += 1;
        let place = (rank, line.last_id);
        line.count_time();
        line.waiting.insert(place, Waiter { attempt: Box::new(attempt), waker: None });
        Turn { value: None, place: Some((Arc::clone(self), place)) }
    }

    pub(crate) fn serve(&self) {
        let mut done = Vec::new();
        let mut line = self.0.lock();
        while let Some((&place, waiter)) = line.waiting.iter_mut().next()
            && let Some(value) = (waiter.attempt)()
        {
            line.served.insert(place, value);
            done.extend(line.remove(place));
        }
        drop(line);
        done.into_iter().filter_map(|waiter| waiter.waker).for_each(Waker::wake);
    }
}

pub(crate) struct Turn<T> {
    value: Option<T>,
    place: Option<(Arc<Line<T>>, Place)>,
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
        let Some((line, place)) = &self.place else {
            return Poll::Ready(self.value.take().expect("a finished future is not polled again"));
        };
        let mut line = line.0.lock();
        if let Some(value) = line.served.remove(place) {
            drop(line);
            self.place = None;
            return Poll::Ready(value);
        }
        if let Some(waiter) = line.waiting.get_mut(place) {
            waiter.waker = Some(context.waker().clone());
        }
        Poll::Pending
    }
}

impl<T> Drop for Turn<T> {
    fn drop(&mut self) {
        let Some((line, place)) = self.place.take() else { return };
        let mut waiters = line.0.lock();
        let was_first = waiters.first() == Some(place);
        let left = (waiters.remove(place), waiters.served.remove(&place));
        drop(waiters);
        // Outside the lock: dropping what was served rolls it back, which serves the line.
        drop(left);
        if was_first {
            line.serve();
        }
    }
}
