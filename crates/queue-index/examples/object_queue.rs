//! A work queue over an object store, here a map. The index says what to read and what to delete.
//!
//!     cargo run --package queue-index --example object_queue

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use queue_index::{Checkpoint, CheckpointFile, Environment, Index, Run};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const CAPACITY: u64 = 1000;
const LEASE: Duration = Duration::from_secs(30);

/// Each object's jobs, by the number of its first.
type Objects = BTreeMap<u64, Vec<String>>;

fn run_of(first: u64, jobs: &[String]) -> Run {
    Run { file: first, offset: 0, first, count: jobs.len() as u64 }
}

fn read<'a>(objects: &'a Objects, runs: &[Run]) -> Vec<&'a str> {
    let jobs =
        |run: &Run| &objects[&run.file][(run.first - run.file) as usize..][..run.count as usize];
    runs.iter().flat_map(jobs).map(String::as_str).collect()
}

fn open(dir: &std::path::Path, objects: &Objects) -> Result<(Index, CheckpointFile)> {
    let (file, stored) = CheckpointFile::open(&Environment::default(), &dir.join("progress"))?;
    let done = stored.checkpoint.map(|checkpoint| checkpoint.done).unwrap_or_default();
    let runs = objects.iter().map(|(&first, jobs)| run_of(first, jobs));
    Ok((Index::restore(CAPACITY, done, runs), file))
}

fn main() -> Result<()> {
    let (dir, mut objects, now) = (tempfile::tempdir()?, Objects::new(), Instant::now());
    let (mut index, progress) = open(dir.path(), &objects)?;
    for _ in 0..3 {
        let put = index.reserve(3, now + LEASE).ok_or("the queue is full")?;
        let first = index.next_number();
        objects.insert(first, (first..first + 3).map(|n| format!("job {n}")).collect());
        index.commit_put(put, run_of(first, &objects[&first]))?;
    }

    // One worker takes two jobs and hangs. Another finishes the next four.
    index.lease(2, now + LEASE).ok_or("nothing waits")?;
    let (lease, runs) = index.lease(4, now + LEASE).ok_or("nothing waits")?;
    assert_eq!(read(&objects, &runs), ["job 2", "job 3", "job 4", "job 5"]);
    for run in runs {
        index.finish(run.numbers());
    }
    index.end_lease(lease);
    assert_eq!(index.expire(now + LEASE).leases.len(), 1);

    // Once the progress is saved, the middle object can go, though an older one is still needed.
    progress.sync(|| Checkpoint::of(&index))?;
    objects.retain(|&file, _| index.references(file) > 0);
    assert_eq!(objects.len(), 2);
    drop(progress);

    let (_, runs) = open(dir.path(), &objects)?.0.lease(10, now + LEASE).ok_or("nothing waits")?;
    assert_eq!(read(&objects, &runs), ["job 0", "job 1", "job 6", "job 7", "job 8"]);
    println!("after a restart, these wait: {:?}", read(&objects, &runs));
    Ok(())
}

#[test]
fn it_runs() -> Result<()> {
    main()
}
