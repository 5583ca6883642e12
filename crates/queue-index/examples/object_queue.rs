//! A work queue over an object store, here a map. The index says what to read and what to delete.
//!
//!     cargo run --package queue-index --example object_queue

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use queue_index::{Index, Run};

const LEASE: Duration = Duration::from_secs(30);

/// Each object's jobs, by the number of its first.
type Objects = BTreeMap<u64, Vec<String>>;

fn run_of(first: u64, jobs: &[String]) -> Run {
    Run { file: first, offset: 0, first, count: jobs.len() as u64 }
}

/// An index is rebuilt from the objects and from the ranges that were saved as done.
fn restore(objects: &Objects, done: &[Range<u64>]) -> Index {
    let mut index = Index::new(1000);
    objects.iter().for_each(|(&first, jobs)| index.add(run_of(first, jobs)));
    for range in done {
        index.finish(range.clone());
    }
    index
}

fn read<'a>(objects: &'a Objects, runs: &[Run]) -> Vec<&'a str> {
    let jobs =
        |run: &Run| &objects[&run.file][(run.first - run.file) as usize..][..run.count as usize];
    runs.iter().flat_map(jobs).map(String::as_str).collect()
}

fn main() -> Result<(), &'static str> {
    let (mut objects, mut index, now) = (Objects::new(), Index::new(1000), Instant::now());
    for first in [0, 3, 6] {
        let put = index.reserve(3, now + LEASE).ok_or("the queue is full")?;
        let jobs = objects
            .entry(first)
            .or_insert((first..first + 3).map(|n| format!("job {n}")).collect());
        index.commit_put(put, run_of(first, jobs));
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

    // The middle object can go, though an older one is still needed. Save the done ranges first.
    let done: Vec<_> = index.done().iter().collect();
    objects.retain(|&file, _| index.references(file) > 0);
    assert_eq!(objects.len(), 2);

    let (_, runs) = restore(&objects, &done).lease(10, now + LEASE).ok_or("nothing waits")?;
    assert_eq!(read(&objects, &runs), ["job 0", "job 1", "job 6", "job 7", "job 8"]);
    println!("after a restart, these wait: {:?}", read(&objects, &runs));
    Ok(())
}

#[test]
fn it_runs() -> Result<(), &'static str> {
    main()
}
