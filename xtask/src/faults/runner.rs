//! Runs seeds on every core, and turns a panic or a hang into a failure that can be replayed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::Request;
use super::oracle::Tally;
use super::report::{Row, Verdict};

/// A simulated run takes milliseconds.
const HUNG: Duration = Duration::from_secs(30);

/// What one seed did.
#[derive(Debug)]
pub(super) struct Outcome {
    pub faults: u64,
    pub tally: Tally,
    pub result: anyhow::Result<()>,
}

/// Round 0 alone, or for as long as `time`, rounds that start somewhere new on each occasion.
pub(super) fn rounds(time: Option<Duration>) -> impl Iterator<Item = u64> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let (first, start) = (time.map_or(0, |_| now % 1_000_000 * 1000), Instant::now());
    (first..).take_while(move |&round| round == first || Some(start.elapsed()) < time)
}

/// Runs the seeds of each of the [`rounds`]. Stops at the first failure.
pub(super) fn row(
    request: &Request,
    kind: &str,
    time: Option<Duration>,
    seeds: impl Fn(u64) -> Vec<u64>,
    run: impl Fn(u64) -> Outcome + Sync,
) -> Row {
    let mut row = Row { kind: kind.to_owned(), ..Row::default() };
    for round in rounds(time) {
        let seeds = request.seed.map_or_else(|| seeds(round), |seed| vec![seed]);
        run_all(request, &mut row, &seeds, &run);
        if row.verdict.fails(false) {
            break;
        }
    }
    row
}

fn run_all(
    request: &Request,
    row: &mut Row,
    seeds: &[u64],
    run: &(impl Fn(u64) -> Outcome + Sync),
) {
    let (next, (sender, outcomes)) = (&AtomicUsize::new(0), channel());
    let mut finished = vec![false; seeds.len()];
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            let sender = sender.clone();
            scope.spawn(move || {
                let indexes = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
                let _ = (indexes.take_while(|&index| index < seeds.len()))
                    .try_for_each(|index| sender.send((index, guarded(|| run(seeds[index])))));
            });
        }
        drop(sender);
        loop {
            match outcomes.recv_timeout(HUNG) {
                Ok((index, Outcome { faults, tally, result })) => {
                    finished[index] = true;
                    row.runs += 1;
                    row.faults += faults;
                    *row.tally.get_or_insert_default() += tally;
                    if let (Err(error), Verdict::Held) = (result, &row.verdict) {
                        next.store(seeds.len(), Relaxed);
                        row.verdict =
                            request.failure(&row.kind, seeds[index], &format!("{error:#}"));
                    }
                }
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => {
                    let index = finished.iter().position(|done| !done).unwrap_or_default();
                    row.verdict = request.failure(&row.kind, seeds[index], "it hangs");
                    row.print_reason(request.scenario);
                    // The thread cannot be stopped, so the scope would never end.
                    std::process::exit(1);
                }
            }
        }
    });
}

fn guarded(run: impl FnOnce() -> Outcome) -> Outcome {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Outcome {
        faults: 0,
        tally: Tally::default(),
        result: Err(anyhow::anyhow!("it panicked, with the message above")),
    })
}
