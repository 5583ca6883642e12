//! A buffer between a bursty producer and a slow consumer. Memory stays bounded, the rest goes to
//! disk, and the order holds.
//!
//!     cargo run --package hybrid --example burst_buffer

use std::time::Duration;

use hybrid::tx::{Channel, Size};
use hybrid::{Ack, HybridChannel, HybridOptions};

const EVENTS: u32 = 100_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir()?;
    let mut options = HybridOptions::new(dir.path());
    options.memory_capacity = 10_000;
    options.file.segment_bytes = 1 << 20;
    // A put returns at once, so a crash can lose the last second of them.
    options.ack = Ack::Memory;
    let buffer = HybridChannel::open(&options)?;

    for first in (0..EVENTS).step_by(1000) {
        buffer
            .put((first..first + 1000).map(u32::to_le_bytes).collect(), Duration::from_secs(60))?;
    }
    let stats = buffer.stats();
    println!("{} events are in memory, and {} on disk", stats.memory_events, stats.disk_events);
    assert!(stats.memory_events <= 10_000 && stats.depth == u64::from(EVENTS));

    let mut next = 0_u32;
    while next < EVENTS {
        let take = buffer.take(Size::events(1000), Duration::from_secs(60))?;
        for event in take.events() {
            assert_eq!(event.body(), next.to_le_bytes());
            next += 1;
        }
        take.commit()?;
    }
    Ok(buffer.close()?)
}

#[test]
fn it_runs() -> Result<(), Box<dyn std::error::Error>> {
    main()
}
