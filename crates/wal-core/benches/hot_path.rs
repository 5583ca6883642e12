//! Synced commits of 256-byte records on the real disk.
#![expect(missing_docs, reason = "criterion's macros define public functions")]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use wal_core::{Log, Options, Records};

fn commit(criterion: &mut Criterion) {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a scratch directory");
    let recovery = Log::recover(&Options::new(dir.path()), None).expect("the log is found");
    let log = recovery.resume().expect("the log opens");
    let mut group = criterion.benchmark_group("commit");
    for count in [1, 100, 1000] {
        let records: Records = std::iter::repeat_n([7; 256], count).collect();
        group.throughput(Throughput::Elements(count as u64));
        group.bench_function(count.to_string(), |bencher| {
            bencher.iter(|| {
                log.append(records.clone()).and_then(|commit| commit.wait()).expect("it commits");
                log.sealed().into_iter().filter(|&file| log.release(file)).count()
            });
        });
    }
}

criterion_group!(benches, commit);
criterion_main!(benches);
