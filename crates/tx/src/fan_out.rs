//! Putting into several channels at once.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use crate::{Batch, Channel, Permit, PutError, Receipt};

/// Batches for several channels, each channel at most once.
///
/// Room is reserved in every required channel before anything is put in any, so one full channel
/// does not fill the others with copies of a retried batch. All fan-outs reserve in one order, so
/// they cannot hold room against each other.
#[derive(Debug, Default)]
#[must_use = "nothing is put until `put` is called"]
pub struct FanOut<'a> {
    legs: Vec<Leg<'a>>,
}

#[derive(Debug)]
struct Leg<'a> {
    place: usize,
    channel: &'a dyn Channel,
    batch: Batch,
    required: bool,
}

/// What a [`FanOut`] put.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Receipts {
    /// Each required channel, by the order in which all channels were added, and its receipt.
    pub required: Vec<(usize, Receipt)>,
    /// The optional channels that went without, likewise.
    pub missed: Vec<(usize, PutError)>,
}

/// A required channel's refusal. Other channels have the batch only if it is a storage failure,
/// an expiry or a closing that came after room was reserved everywhere.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct FanOutError {
    /// Which channel, by the order in which they were added.
    pub channel: usize,
    /// Its answer.
    pub error: PutError,
}

impl<'a> FanOut<'a> {
    /// Adds a channel that must take its batch.
    pub fn required(&mut self, channel: &'a dyn Channel, batch: Batch) {
        self.legs.push(Leg { place: self.legs.len(), channel, batch, required: true });
    }

    /// Adds a channel that gets its batch only if it has room at once.
    pub fn optional(&mut self, channel: &'a dyn Channel, batch: Batch) {
        self.legs.push(Leg { place: self.legs.len(), channel, batch, required: false });
    }

    /// Waits up to `keep_alive` in all for room, then puts.
    ///
    /// # Errors
    /// If a required channel refuses. All room is given back.
    pub fn put(mut self, keep_alive: Duration) -> Result<Receipts, FanOutError> {
        let (mut permits, mut deadline) = (Vec::new(), None);
        for leg in self.ordered()? {
            let reserving = leg.channel.reserve_async(leg.batch.size());
            let deadline = *deadline.get_or_insert(reserving.channel.scheduler().after(keep_alive));
            permits.push(reserving.wait_until(deadline).map_err(leg.blame())?);
        }
        self.finish(permits)
    }

    /// Waits for room until `give_up` resolves, then puts.
    ///
    /// # Errors
    /// As [`put`](Self::put).
    pub async fn put_async(
        mut self,
        give_up: impl Future<Output = ()>,
    ) -> Result<Receipts, FanOutError> {
        let mut give_up = pin!(give_up);
        let mut permits = Vec::new();
        for leg in self.ordered()? {
            let mut reserving = leg.channel.reserve_async(leg.batch.size());
            let outcome = poll_fn(|context| match Pin::new(&mut reserving).poll(context) {
                Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
                Poll::Pending => give_up.as_mut().poll(context).map(|()| None),
            });
            let outcome = outcome.await.unwrap_or_else(|| Err(reserving.give_up()));
            permits.push(outcome.map_err(leg.blame())?);
        }
        self.finish(permits)
    }

    /// The required legs in reserving order, unless one can never fit.
    fn ordered(&mut self) -> Result<&[Leg<'a>], FanOutError> {
        self.legs.sort_by_key(|leg| (!leg.required, std::ptr::from_ref(leg.channel).addr()));
        let required = &self.legs[..self.legs.partition_point(|leg| leg.required)];
        for leg in required {
            let (size, limit) = (leg.batch.size(), leg.channel.max_batch());
            if !size.fits(limit) {
                return Err(leg.blame()(PutError::TooLarge { size, limit }));
            }
        }
        Ok(required)
    }

    fn finish(self, permits: Vec<Permit>) -> Result<Receipts, FanOutError> {
        let mut receipts = Receipts::default();
        let mut legs = self.legs.into_iter();
        for (permit, leg) in permits.into_iter().zip(&mut legs) {
            let blame = leg.blame();
            receipts.required.push((leg.place, permit.put(leg.batch).map_err(blame)?));
        }
        for Leg { place, channel, batch, .. } in legs {
            let permit = channel.reserve(batch.size(), Duration::ZERO);
            if let Err(error) = permit.and_then(|permit| permit.put(batch)) {
                receipts.missed.push((place, error));
            }
        }
        Ok(receipts)
    }
}

impl Leg<'_> {
    fn blame(&self) -> impl FnOnce(PutError) -> FanOutError + use<> {
        let channel = self.place;
        move |error| FanOutError { channel, error }
    }
}
