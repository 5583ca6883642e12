//! The bound on memory held for all clients together.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const UNIT: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Budget {
    units: Arc<Semaphore>,
    pub limit: u64,
}

/// A share of the budget, given back when dropped.
#[derive(Debug)]
pub(crate) struct Held {
    units: Arc<Semaphore>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Budget {
    pub(crate) fn new(limit: u64) -> Self {
        let units = (limit / UNIT as u64).min(u32::MAX.into()) as usize;
        Self { units: Arc::new(Semaphore::new(units)), limit }
    }

    pub(crate) fn exhausted(&self) -> String {
        format!("the agent is at its limit of {} buffered bytes (maxBufferedBytes)", self.limit)
    }

    /// Whether buffers may be larger than they must be. A stream that waits for a full channel
    /// keeps its buffer, and must leave enough for the sources of other channels.
    pub(crate) fn is_plentiful(&self) -> bool {
        (self.units.available_permits() * UNIT) as u64 >= self.limit / 4 * 3
    }

    pub(crate) fn nothing(&self) -> Held {
        Held { units: Arc::clone(&self.units), permit: None }
    }

    /// Waits for a first share. Waiting for more while holding some could deadlock.
    pub(crate) async fn hold(&self, bytes: usize) -> Held {
        let permit = Arc::clone(&self.units).acquire_many_owned(bytes.div_ceil(UNIT) as u32).await;
        Held { permit: permit.ok(), ..self.nothing() }
    }
}

impl Held {
    pub(crate) fn shrink_to(&mut self, bytes: usize) {
        if let Some(permit) = &mut self.permit {
            drop(permit.split(permit.num_permits().saturating_sub(bytes.div_ceil(UNIT))));
        }
    }

    /// Raises the share to `bytes`, if that much is free now.
    pub(crate) fn grow_to(&mut self, bytes: usize) -> bool {
        let held = self.permit.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let more = bytes.div_ceil(UNIT).saturating_sub(held) as u32;
        let Ok(more) = Arc::clone(&self.units).try_acquire_many_owned(more) else { return false };
        match &mut self.permit {
            Some(permit) => permit.merge(more),
            None => self.permit = Some(more),
        }
        true
    }
}
