//! A batch through the hybrid, with and without waiting for its acknowledgement.
#![expect(missing_docs, reason = "criterion's macros define public functions")]

use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use hybrid::{HybridChannel, HybridOptions};
use tx::{Batch, Channel, Size};

fn put_and_take(criterion: &mut Criterion) {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a scratch directory");
    let channel = HybridChannel::open(&HybridOptions::new(dir.path())).expect("the channel opens");
    let batch: Batch = std::iter::repeat_n([7; 256], 1000).collect();
    let mut group = criterion.benchmark_group("batch_of_1000");
    group.throughput(Throughput::Elements(1000));
    for (name, awaited) in [("in_memory", false), ("spilled", true)] {
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                let permit = channel.reserve(batch.size(), Duration::from_secs(10));
                let receipt =
                    permit.and_then(|permit| permit.put(batch.clone())).expect("there is room");
                if awaited {
                    receipt.acknowledged().expect("it is stored");
                }
                let take = channel.take(Size::events(1000), Duration::ZERO).expect("it reads");
                let bytes: usize = take.events().map(|event| event.body().len()).sum();
                take.commit().expect("it commits");
                bytes
            });
        });
    }
}

criterion_group!(benches, put_and_take);
criterion_main!(benches);
