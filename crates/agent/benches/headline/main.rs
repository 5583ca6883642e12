//! The figures of `docs/performance.md`: `cargo bench --bench headline [-- PART]`.
//! Under `cargo test` it runs at a tiny scale, only to show that it works.

mod agent;
mod throughput;

use std::time::Duration;

use tx::{Batch, BatchBuilder};

const BATCH: usize = 1000;
const BODY_BYTES: usize = 256;
const PATIENCE: Duration = Duration::from_secs(120);

/// Makes batches of incompressible bodies with two headers. Each body starts with its number.
struct Events {
    noise: Vec<u8>,
    next: u64,
}

impl Events {
    fn new() -> Self {
        let mut noise = vec![0; BATCH * BODY_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        Self { noise, next: 0 }
    }

    fn batch(&mut self) -> Batch {
        let mut batch = BatchBuilder::with_capacity(BATCH * (BODY_BYTES + 48));
        for body in self.noise.chunks_mut(BODY_BYTES) {
            body[..8].copy_from_slice(&self.next.to_le_bytes());
            batch.push([("host", "game-01"), ("timestamp", "1700000000000")], body);
            self.next += 1;
        }
        batch.finish()
    }
}

fn scratch() -> std::io::Result<tempfile::TempDir> {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))
}

/// The median, and the range.
fn spread(mut values: Vec<f64>, decimals: usize) -> String {
    values.sort_by(f64::total_cmp);
    let [low, median, high] = [0, values.len() / 2, values.len() - 1].map(|at| values[at]);
    format!("{median:.decimals$} ({low:.decimals$} to {high:.decimals$})")
}

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let full = arguments.iter().any(|argument| argument == "--bench");
    let chosen = arguments.iter().find(|argument| !argument.starts_with('-'));
    let parts = [
        ("throughput", throughput::run as fn(_) -> _),
        ("restart", agent::restart),
        ("latency", agent::latency),
    ];
    parts
        .into_iter()
        .filter(|(name, _)| chosen.is_none_or(|chosen| chosen == name))
        .try_for_each(|(_, run)| run(full))
}
