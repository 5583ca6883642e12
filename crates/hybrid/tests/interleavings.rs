//! Group commit, takes and spills under `shuttle`: run by `cargo xtask faults interleavings`.
//!
//! Time stands still here, so no timer makes up for a lost wake-up: it shows as a deadlock.
#![cfg(shuttle)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hybrid::{Ack, Drain, HybridChannel, HybridOptions};
use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner, thread};
use tx::{
    Channel, Durability, Environment, FileChannel, MemoryChannel, MemoryOptions, PutError, Size,
};
use wal_core::sim::{Fault, Operation, SimDisk};

const SCHEDULES: usize = 100;
const FOR_EVER: Duration = Duration::from_secs(3600);
const PUTTERS: usize = 2;
/// For each putter, two to a batch. Two batches fill a segment.
const EVENTS: usize = 8;
const CAPACITY: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Memory,
    File,
    Hybrid,
}

fn open(kind: Kind, options: &HybridOptions) -> Arc<dyn Channel> {
    match kind {
        Kind::Memory => {
            let mut memory = MemoryOptions::default();
            memory.capacity = CAPACITY as u64;
            Arc::new(MemoryChannel::new(&memory).expect("it starts"))
        }
        Kind::File => Arc::new(FileChannel::open(&options.file).expect("it opens")),
        Kind::Hybrid => Arc::new(HybridChannel::open(options).expect("it opens")),
    }
}

fn put_all(channel: &dyn Channel, putter: usize) {
    for first in (putter * EVENTS..(putter + 1) * EVENTS).step_by(2) {
        let batch = || (first..first + 2).map(|number| format!("{number:01500}")).collect();
        while let Err(error) = channel.put(batch(), FOR_EVER) {
            assert!(matches!(error, PutError::Storage(_)), "{error}");
            thread::yield_now();
        }
    }
}

/// Delivers this many events, rolling back now and then.
fn deliver(channel: &dyn Channel, count: usize) -> Vec<usize> {
    let mut delivered = Vec::new();
    while delivered.len() < count {
        let take = channel.take(Size::events(3.min(count - delivered.len())), FOR_EVER);
        let take = take.expect("it reads");
        let stats = channel.stats();
        assert_eq!(stats.recovered + stats.put, stats.taken + stats.depth);
        assert!(stats.depth + stats.inflight_puts <= CAPACITY as u64, "{stats:?}");
        if thread_rng().gen_ratio(3, 4) {
            let number = |body| String::from_utf8_lossy(body).parse::<usize>().expect("intact");
            delivered.extend(take.events().map(|event| number(event.body())));
            take.commit().expect("it is recorded");
        }
    }
    delivered
}

/// Returns how many faults it injected.
fn one_schedule(kind: Kind, adjust: fn(&mut HybridOptions)) -> u64 {
    let disk = SimDisk::new(thread_rng().r#gen());
    let mut options = HybridOptions::new("/channel");
    options.memory_capacity = if kind == Kind::Hybrid { 4 } else { 0 };
    options.file.segment_bytes = 16 << 10;
    options.file.ack_sync_interval = Duration::ZERO;
    options.file.environment = Environment::with_file_system(disk.clone());
    adjust(&mut options);
    options.file.capacity = CAPACITY as u64 - options.memory_capacity;
    let synced = options.file.durability == Durability::EveryCommit;
    let channel = open(kind, &options);

    // A hybrid retries on a timer, so only the file channel can be given a failure here.
    let faults = Arc::new(AtomicU64::new(0));
    if kind == Kind::File && synced {
        let (mut writes, faults) = (thread_rng().gen_range(0..20), Arc::clone(&faults));
        disk.inject(move |call| {
            let to_log = call.operation == Operation::Write && call.path.extension()? == "wal";
            writes -= i32::from(to_log);
            (to_log && writes == 0).then_some(Fault::Io).inspect(|_| faults.store(1, Relaxed))
        });
    }

    let left = if kind == Kind::Memory { 0 } else { 4 };
    let takers = thread_rng().gen_range(1..=2);
    let spawn = |work: Box<dyn FnOnce(&dyn Channel) -> Vec<usize> + Send>| {
        let channel = Arc::clone(&channel);
        thread::spawn(move || work(&*channel))
    };
    let mut threads = Vec::new();
    for putter in 0..PUTTERS {
        threads.push(spawn(Box::new(move |channel| {
            put_all(channel, putter);
            Vec::new()
        })));
    }
    let share = (PUTTERS * EVENTS - left) / takers;
    threads.extend((0..takers).map(|_| spawn(Box::new(move |channel| deliver(channel, share)))));
    let mut delivered: Vec<usize> =
        threads.into_iter().flat_map(|thread| thread.join().expect("it ends")).collect();

    if kind != Kind::Memory {
        if options.ack == Ack::Memory || !synced {
            channel.save().expect("it saves");
        }
        disk.cut_power();
        faults.fetch_add(1, Relaxed);
        drop(channel);
        disk.restart();
        let channel = open(kind, &options);
        assert_eq!((channel.stats().depth, channel.stats().lost), (left as u64, 0));
        delivered.extend(deliver(&*channel, left));
    }
    if takers == 1 && options.drain == Drain::Fifo {
        delivered.sort_by_key(|number| number / EVENTS);
    } else {
        delivered.sort_unstable();
    }
    assert_eq!(delivered, (0..PUTTERS * EVENTS).collect::<Vec<_>>());
    faults.load(Relaxed)
}

fn explore(kind: Kind, adjust: fn(&mut HybridOptions)) {
    let seed = std::env::var("INTERLEAVINGS_SEED").map_or(0, |s| s.parse().expect("a number"));
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    config.failure_persistence = shuttle::FailurePersistence::None;
    let faults = Arc::new(AtomicU64::new(0));
    let counter = Arc::clone(&faults);
    let run = move || _ = counter.fetch_add(one_schedule(kind, adjust), Relaxed);
    let random = Runner::new(RandomScheduler::new_from_seed(seed, SCHEDULES), config.clone());
    // This one starves threads for long stretches, which random choice almost never does.
    let biased = Runner::new(PctScheduler::new_from_seed(seed, 5, SCHEDULES), config);
    let schedules = random.run(run.clone()) + biased.run(run);
    println!("\n{schedules} schedules, {} faults", faults.load(Relaxed));
}

#[test]
fn memory() {
    explore(Kind::Memory, |_| {});
}

#[test]
fn file() {
    explore(Kind::File, |_| {});
}

#[test]
fn file_interval() {
    explore(Kind::File, |options| options.file.durability = Durability::Interval(FOR_EVER));
}

#[test]
fn hybrid() {
    explore(Kind::Hybrid, |_| {});
}

#[test]
fn hybrid_ack_memory() {
    explore(Kind::Hybrid, |options| options.ack = Ack::Memory);
}

#[test]
fn hybrid_live_first() {
    explore(Kind::Hybrid, |options| {
        options.drain = Drain::LiveFirst { threshold: 1, backlog_share: 30 };
    });
}

#[test]
fn hybrid_no_memory() {
    explore(Kind::Hybrid, |options| options.memory_capacity = 0);
}
