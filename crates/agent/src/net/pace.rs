//! The deadline for something that a client has begun to send.

use std::time::Duration;

use tokio::time::Instant;

/// A client that averages this many bytes a second is never too slow.
const MIN_BYTES_PER_SECOND: u32 = 1024;

/// A client starts with the whole time-out in hand, and each byte buys a little of it back. So
/// neither silence nor a trickle holds memory for long, and a large call on a slow link passes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pace {
    timeout: Duration,
    deadline: Instant,
}

impl Pace {
    pub(crate) fn start(timeout: Duration) -> Self {
        Self { timeout, deadline: Instant::now() + timeout }
    }

    pub(crate) fn received(&mut self, bytes: usize) {
        let earned = Duration::from_secs(bytes as u64) / MIN_BYTES_PER_SECOND;
        self.deadline = (self.deadline + earned).min(Instant::now() + self.timeout);
    }

    /// Waits for more input.
    pub(crate) async fn within<T>(&self, input: impl Future<Output = T>) -> Result<T, String> {
        tokio::time::timeout_at(self.deadline, input).await.map_err(|_| {
            format!("the client stalled or trickled for {:?} (clientTimeout)", self.timeout)
        })
    }
}
