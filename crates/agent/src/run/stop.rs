//! Stopping in order, within a time that no sink, client or disk can extend.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;
use tokio::time::timeout_at;
use tx::{Channel, SaveError};

use super::Agent;
use crate::sink::Pump;

/// The end of the timeout, up to this much, is kept for closing the channels.
const CLOSING: Duration = Duration::from_secs(3);

impl Agent {
    /// Closes intake, spills, lets sinks finish and memory drain, and syncs the checkpoints.
    /// Returns whether nothing was lost.
    pub(crate) async fn stop(self, timeout: Duration) -> bool {
        let now = Instant::now();
        let (deadline, sinks_deadline) = (now + timeout, now + timeout - CLOSING.min(timeout / 5));
        self.stopping.cancel();
        self.sources.close();

        // First of all, so that a second signal finds as little as possible in memory alone.
        for (_, channel, _) in &self.channels {
            let channel = Arc::clone(channel);
            spawn_blocking(move || channel.save());
        }
        if timeout_at((now + timeout / 2).into(), self.sources.wait()).await.is_err() {
            tracing::warn!(
                "some sources still wait for their channels; their clients may have to send again"
            );
        }

        let close = |(name, channel, pumps): (String, Arc<dyn Channel>, Vec<Pump>)| {
            (name, spawn_blocking(move || finish_and_close(&*channel, &pumps, sinks_deadline)))
        };
        let mut clean = true;
        for (name, closing) in self.channels.into_iter().map(close).collect::<Vec<_>>() {
            match timeout_at(deadline.into(), closing).await {
                Ok(Ok(Ok(()))) => continue,
                Ok(Ok(Err(error @ SaveError::Checkpoint(_)))) => {
                    tracing::warn!("channel {name}: {error}");
                    continue;
                }
                Ok(Ok(Err(error @ SaveError::Unsaved { .. }))) => {
                    tracing::error!("channel {name}: lost events: {error}")
                }
                Ok(Ok(Err(error))) => tracing::error!("channel {name}: {error}"),
                Ok(Err(_)) | Err(_) => tracing::error!(
                    "channel {name}: did not close in time; events that were only in memory are lost"
                ),
            }
            clean = false;
        }
        // Sources that can replay now know the fate of every batch, and save their positions.
        let _ = timeout_at(deadline.into(), self.sources.wait()).await;
        clean
    }
}

fn finish_and_close(
    channel: &dyn Channel,
    pumps: &[Pump],
    deadline: Instant,
) -> Result<(), SaveError> {
    // What cannot be saved can still be delivered.
    let drain = matches!(channel.save(), Err(SaveError::Unsaved { .. }));
    pumps.iter().for_each(|pump| pump.finish(drain, deadline));
    pumps.iter().for_each(|pump| pump.wait(deadline));
    channel.close()
}
