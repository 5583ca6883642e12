//! The file channel against the disk's own limit, in alternating rounds.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use anyhow::{Context, ensure};
use tx::{Channel, FileChannel, FileOptions, Size};

use crate::{BATCH, BODY_BYTES, Events, PATIENCE, scratch, spread};

const FILE_BYTES: u64 = 64 << 20;

/// One thread writing and syncing a file that has been written before. Returns events a second.
fn raw(file: &File, bytes: &[u8], batches: u64) -> anyhow::Result<f64> {
    let (start, places) = (Instant::now(), FILE_BYTES / bytes.len() as u64);
    for batch in 0..batches {
        file.write_all_at(bytes, batch % places * bytes.len() as u64)?;
        file.sync_data()?;
    }
    Ok((batches * BATCH as u64) as f64 / start.elapsed().as_secs_f64())
}

/// One thread builds each batch and waits for its sync; another takes, checks and commits.
fn through(channel: &FileChannel, events: &mut Events, batches: u64) -> anyhow::Result<f64> {
    let (start, numbers) = (Instant::now(), events.next..events.next + batches * BATCH as u64);
    std::thread::scope(|scope| {
        let putter =
            scope.spawn(|| (0..batches).try_for_each(|_| channel.put(events.batch(), PATIENCE)));
        let mut next = numbers.start;
        while next < numbers.end {
            let take = channel.take(Size::events(BATCH), PATIENCE)?;
            ensure!(!take.is_empty(), "event {next} never came");
            for event in take.events() {
                let body = event.body();
                ensure!(
                    body.len() == BODY_BYTES && body.starts_with(&next.to_le_bytes()),
                    "event {next} is wrong"
                );
                next += 1;
            }
            take.commit()?;
        }
        Ok(putter.join().ok().context("the putter panicked")??)
    })?;
    Ok((numbers.end - numbers.start) as f64 / start.elapsed().as_secs_f64())
}

pub(crate) fn run(full: bool) -> anyhow::Result<()> {
    let (rounds, batches) = if full { (9, 1000) } else { (1, 3) };
    let (dir, mut events) = (scratch()?, Events::new());
    let channel = FileChannel::open(&FileOptions::new(dir.path()))?;
    let file = File::create(dir.path().join("raw"))?;
    let mut bytes = vec![0; Events::new().batch().size().bytes as usize];
    fastrand::Rng::with_seed(2).fill(&mut bytes);

    let mut rates = Vec::new();
    for _ in 0..=rounds {
        rates.push((raw(&file, &bytes, batches)?, through(&channel, &mut events, batches)?));
    }
    // The first round writes every file once, so that the others reuse them.
    let column = |pick: fn(&(f64, f64)) -> f64| spread(rates[1..].iter().map(pick).collect(), 0);
    println!("raw write and sync, thousand events/s: {}", column(|(raw, _)| raw / 1e3));
    println!("file channel, thousand events/s:       {}", column(|(_, channel)| channel / 1e3));
    println!(
        "file channel, percent of raw:          {}",
        column(|(raw, channel)| 100.0 * channel / raw)
    );
    Ok(())
}
