//! Building a batch, and passing it through each channel.
#![expect(missing_docs, reason = "criterion's macros define public functions")]

use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use tx::{
    Batch, BatchBuilder, Channel, FileChannel, FileOptions, MemoryChannel, MemoryOptions, Size,
};

fn build() -> Batch {
    let mut builder = BatchBuilder::with_capacity(310_000);
    for _ in 0..1000 {
        builder.push([("host", "game-01"), ("timestamp", "1700000000000")], &[7; 256]);
    }
    builder.finish()
}

fn put_and_take(criterion: &mut Criterion) {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a scratch directory");
    let file = FileChannel::open(&FileOptions::new(dir.path())).expect("the channel opens");
    let memory = MemoryChannel::new(&MemoryOptions::default()).expect("the channel starts");
    let mut group = criterion.benchmark_group("batch_of_1000");
    group.throughput(Throughput::Elements(1000));
    group.bench_function("build", |bencher| bencher.iter(build));
    let batch = build();
    for (name, channel) in [("memory", &memory as &dyn Channel), ("file", &file)] {
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                channel.put(batch.clone(), Duration::from_secs(10)).expect("there is room");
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
