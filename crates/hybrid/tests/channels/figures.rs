//! What a channel says of delay and of bytes.

use rstest::rstest;

use crate::Kind::*;
use crate::*;

#[rstest]
fn waits_for_room_count_while_they_last(#[values(Memory, File, Hybrid)] kind: Kind) {
    let fixture = Fixture::new(kind);
    let channel = fixture.open();
    put(&*channel, 0..CAPACITY);
    let before = channel.stats();
    let waiters = [(); 2].map(|()| channel.reserve_async(batch(0..5).size()));
    for waiters in [Some(waiters), None] {
        fixture.sim.run_for(WAIT);
        let stats = channel.stats();
        assert_eq!(stats.backpressure - before.backpressure, WAIT);
        assert_eq!(stats.put_wait - before.put_wait, 2 * WAIT);
        drop(waiters);
    }
}

#[rstest]
fn a_take_knows_when_its_oldest_event_was_put(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let fixture = Fixture::new(kind);
    let mut channel = fixture.open();
    let mut times = Vec::new();
    for start in [0, 10, 20, 30] {
        fixture.sim.run_for(WAIT);
        times.push(fixture.sim.environment().scheduler.unix_millis());
        put(&*channel, start..start + 10);
    }
    if kind == File {
        channel = fixture.kill(channel);
    }
    for (events, put) in [(15, times[0]), (15, times[1]), (10, times[3])] {
        let take = take(&*channel, events);
        let expected = std::time::UNIX_EPOCH + Duration::from_millis(put);
        assert_eq!((take.len(), take.oldest_put()), (events, Some(expected)));
        take.commit().unwrap();
    }
    assert_eq!(take(&*channel, 1).oldest_put(), None);
}

#[rstest]
fn each_waiting_byte_counts_in_one_tier(#[values(Memory, File, Hybrid)] kind: Kind) {
    let channel = Fixture::new(kind).open();
    put(&*channel, 0..90);
    deliver(&*channel, 30);
    let (stats, event) = (channel.stats(), batch(0..1).size().bytes);
    assert_eq!(stats.memory_bytes, stats.memory_events * event);
    // Ten events share a frame header of 48 bytes.
    assert_eq!(stats.disk_event_bytes, stats.disk_events * (10 * event + 48) / 10);
    drain(&*channel);
    assert_eq!(channel.stats().disk_event_bytes, 0);
}

#[test]
fn real_syncs_are_timed() {
    let dir = tempfile::tempdir().unwrap();
    let channel = Fixture::real(File, dir.path()).open();
    put(&*channel, 0..30);
    let latency = channel.stats().sync_latency;
    assert!(latency.count() == 3 && !latency.sum().is_zero(), "{latency:?}");
}

#[rstest]
fn free_disk_is_what_the_volume_has_left(#[values(Memory, File, Hybrid)] kind: Kind) {
    let fixture = Fixture::new(kind);
    fixture.sim.disk().set_volume_size("/channel", 1 << 20);
    let channel = fixture.open();
    put(&*channel, 0..90);
    let left = (1 << 20) - channel.stats().disk_bytes;
    assert_eq!(channel.free_disk_bytes(), Some(left).filter(|_| kind != Memory));
}

#[rstest]
fn events_in_flight_are_counted(#[values(Memory, File, Hybrid)] kind: Kind) {
    let channel = Fixture::new(kind).open();
    put(&*channel, 0..40);
    let open = (channel.reserve(batch(0..7).size(), WAIT).unwrap(), take(&*channel, 25));
    let in_flight = |stats: tx::Stats| (stats.inflight_puts, stats.inflight_takes, stats.depth);
    assert_eq!(in_flight(channel.stats()), (7, 25, 40));
    drop(open);
    assert_eq!(in_flight(channel.stats()), (0, 0, 40));
}

#[test]
fn every_event_is_in_one_counter() {
    let fixture = Fixture::new(File).unbounded();
    let channel = fixture.open();
    put(&*channel, 0..100);
    drop(channel);
    let first = Path::new("/channel/segment-000001.wal");
    let mut bytes = fixture.sim.disk().content(first).unwrap();
    bytes[5000] ^= 1;
    fixture.sim.disk().set_content(first, Some(bytes));

    let channel = FileChannel::open(&fixture.options.file).unwrap();
    put(&channel, 100..120);
    assert_eq!(deliver(&channel, 30), seq(10..40));
    tx::tools::drop_events(&channel, take(&channel, 5)).unwrap();
    let tx::Stats { recovered, put, taken, lost, dropped, depth, .. } = channel.stats();
    assert_eq!([recovered, put, taken, lost, dropped, depth], [100, 20, 30, 10, 5, 75]);
}

#[rstest]
fn attempts_count_whatever_comes_of_them(#[values(Memory, File, Hybrid)] kind: Kind) {
    let channel = Fixture::new(kind).open();
    put(&*channel, 0..CAPACITY);
    channel.put(batch(0..7), WAIT).unwrap_err();
    take(&*channel, 9).rollback();
    // A take has at least one event, whatever its limit.
    let one = take(&*channel, 0);
    assert_eq!(one.batches(), [batch(0..1)]);
    let stats = channel.stats();
    assert_eq!((stats.capacity, stats.put_attempts, stats.take_attempts), (CAPACITY, 107, 10));
    assert_eq!(stats.syncs, stats.sync_latency.count());
}

#[test]
fn failed_reads_and_checkpoints_are_counted() {
    use wal_core::sim::Fault;

    let fixture = Fixture::new(File);
    put(&*fixture.open(), 0..50);
    let channel = fixture.open();
    let first = take(&*channel, 40);
    fixture.sim.disk().inject(|_| Some(Fault::Io));
    assert!(channel.take(Size::events(1), WAIT).is_err() && first.commit().is_err());
    let stats = channel.stats();
    assert!(stats.read_errors == 1 && stats.checkpoint_errors > 0, "{stats:?}");
    assert!(stats.oldest_age.is_some(), "an age is shown though none can be read");
}
