//! One put and one take, with a backlog of a thousand files.
#![expect(missing_docs, reason = "criterion's macros define public functions")]

use std::time::Instant;

use criterion::{Criterion, criterion_group, criterion_main};
use queue_index::{Index, Run};

fn put_and_take(criterion: &mut Criterion) {
    const PER_FILE: u64 = 200_000;
    let run = |first, count| Run { file: first / PER_FILE, offset: 0, first, count };
    let (mut index, deadline) = (Index::new(u64::MAX), Instant::now());
    (0..1000).for_each(|file| index.add(run(file * PER_FILE, PER_FILE)));
    let mut next = 1000 * PER_FILE;
    criterion.bench_function("put_and_take", |bencher| {
        bencher.iter(|| {
            let put = index.reserve(100, deadline).expect("there is room");
            index.commit_put(put, run(next, 100)).expect("the put is in order");
            next += 100;
            let (lease, runs) = index.lease(100, deadline).expect("events wait");
            let finished: u64 = runs.iter().map(|run| index.finish(run.numbers())).sum();
            index.end_lease(lease);
            finished
        });
    });
}

criterion_group!(benches, put_and_take);
criterion_main!(benches);
