//! What every channel promises.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use rstest::rstest;
use tx::{Bound, CommitError, PutError, TakeError};

use crate::Kind::*;
use crate::*;

fn poll<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

#[rstest]
fn the_cases_that_need_no_clock_hold(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    for (name, case) in CASES {
        println!("{name}");
        case(&*Fixture::new(kind).open(), &|| {});
    }
}

#[rstest]
fn a_full_channel_waits_then_refuses_and_a_commit_makes_room(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let fixture = Fixture::new(kind);
    let channel = fixture.open();
    put(&*channel, 0..CAPACITY);
    let open = take(&*channel, 1);
    let before = fixture.sim.now();
    let refusal = channel.put(batch(100..101), WAIT);
    assert!(matches!(refusal, Err(PutError::Full(Bound::Events(CAPACITY)))), "{refusal:?}");
    assert_eq!(fixture.sim.now() - before, WAIT);

    open.commit().unwrap();
    put(&*channel, 100..101);
    assert_eq!(drain(&*channel), seq(1..101));
}

#[rstest]
fn a_channel_is_bounded_in_bytes(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let mut fixture = Fixture::new(kind).unbounded();
    let limit = tx::FileOptions::CHECKPOINT_BYTES + 3 * SEGMENT;
    (fixture.options.byte_capacity, fixture.options.file.max_disk_bytes) = (SEGMENT, limit);
    let channel = fixture.open();
    let accepted = (0..).take_while(|&n| channel.put(batch(n..n + 1), WAIT).is_ok()).count() as u64;
    assert!(accepted >= 60 && channel.stats().memory_bytes <= SEGMENT, "{accepted}");
    assert!(fixture.sim.disk().used_bytes("/") <= limit);
    assert_eq!(drain(&*channel), seq(0..accepted));
    put(&*channel, 0..30);
}

#[rstest]
fn what_can_never_fit_is_refused_at_once(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let fixture = Fixture::new(kind);
    let channel = fixture.open();
    let before = fixture.sim.now();
    let error = channel.put(batch(0..51), WAIT).unwrap_err();
    assert_eq!(error.to_string(), "a batch of 51 events exceeds the limit of 50");
    let huge = Size { events: 1, bytes: channel.max_batch().bytes + 1 };
    assert!(matches!(channel.reserve(huge, WAIT), Err(PutError::TooLarge { .. })));
    let permit = channel.reserve(batch(0..1).size(), WAIT).unwrap();
    assert!(matches!(permit.put(batch(0..2)), Err(PutError::TooLarge { .. })));
    assert_eq!(fixture.sim.now(), before);
    assert_eq!(channel.stats().inflight_puts, 0);
}

#[rstest]
fn waiters_are_served_in_the_order_they_came(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let fixture = Fixture::new(kind);
    let channel = fixture.open();
    put(&*channel, 0..98);
    let mut large = Box::pin(channel.reserve_async(batch(0..10).size()));
    let mut small = pin!(channel.reserve_async(batch(0..1).size()));
    assert!(poll(large.as_mut()).is_pending() && poll(small.as_mut()).is_pending());
    drop(large);
    fixture.sim.run_for(WAIT);
    assert!(matches!(poll(small), Poll::Ready(Ok(_))));

    drain(&*channel);
    let takers = [channel.take_async(Size::events(1)), channel.take_async(Size::events(1))];
    put(&*channel, 0..2);
    let [first, second] = takers;
    assert_eq!(numbers(&second.wait(WAIT).unwrap()), [1]);
    assert_eq!(numbers(&first.wait(WAIT).unwrap()), [0]);
}

#[rstest]
fn leaked_handles_expire_and_wake_those_who_wait(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let channel = Fixture::new(kind).open();
    std::mem::forget(channel.take_async(Size::events(10)));
    put(&*channel, 0..90);
    std::mem::forget(take(&*channel, 10));
    let permit = channel.reserve(batch(0..10).size(), WAIT).unwrap();
    assert!(matches!(channel.put(batch(90..91), WAIT), Err(PutError::Full(_))));

    channel.put(batch(90..100), LEASE).unwrap();
    assert!(matches!(permit.put(batch(0..10)), Err(PutError::Expired)));
    assert_eq!(drain(&*channel), seq(0..100));
    assert_eq!(channel.stats().expired_leases, 2);
}

#[rstest]
fn a_late_commit_counts_once_and_a_late_rollback_does_nothing(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let fixture = Fixture::new(kind);
    let channel = fixture.open();
    put(&*channel, 0..20);
    let (committed, rolled_back, renewed) =
        (take(&*channel, 5), take(&*channel, 5), take(&*channel, 5));
    put(&*channel, 20..60);
    fixture.sim.run_for(LEASE - WAIT);
    assert!(renewed.renew());
    fixture.sim.run_for(2 * WAIT);
    assert!(!committed.renew());

    let again = take(&*channel, 12);
    assert_eq!(numbers(&again), [seq(0..10), seq(15..17)].concat());
    committed.commit().unwrap();
    rolled_back.rollback();
    assert_eq!(deliver(&*channel, 1), [17]);
    again.commit().unwrap();
    renewed.commit().unwrap();
    assert_eq!(drain(&*channel), seq(18..60));
    assert_eq!(channel.stats().taken, 60);
}

#[rstest]
fn the_oldest_events_age_is_visible_until_it_is_done(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let fixture = Fixture::new(kind);
    let channel = fixture.open();
    let age = || channel.stats().oldest_age.map(|age| age.as_secs());
    assert_eq!(age(), None);
    for start in [0, 30, 60] {
        put(&*channel, start..start + 30);
        fixture.sim.run_for(Duration::from_secs(10));
    }
    let open = take(&*channel, 30);
    assert_eq!(age(), Some(30));
    open.commit().unwrap();
    assert_eq!(age(), Some(20));
    drain(&*channel);
    assert_eq!(age(), None);
}

#[rstest]
fn closing_fails_waiters_and_later_calls(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let channel = Fixture::new(kind).open();
    put(&*channel, 0..1);
    let open = take(&*channel, 1);
    let waiting = channel.take_async(Size::events(1));
    let permit = channel.reserve(batch(0..1).size(), WAIT).unwrap();
    assert_eq!(channel.close().is_err(), kind == Memory);

    assert!(matches!(waiting.wait(WAIT), Err(TakeError::Closed)));
    assert!(matches!(permit.put(batch(0..1)), Err(PutError::Closed)));
    assert!(matches!(channel.put(batch(0..1), WAIT), Err(PutError::Closed)));
    assert!(matches!(open.commit(), Err(CommitError::Closed)));
}

#[test]
fn a_memory_batch_is_safe_only_when_all_of_it_is_delivered() {
    let channel = Fixture::new(Memory).open();
    let put = |batch: Batch| channel.reserve(batch.size(), WAIT).unwrap().put(batch).unwrap();
    let (delivered, stranded) = (put(batch(0..4)), put(batch(4..7)));
    delivered.acknowledged().unwrap();
    deliver(&*channel, 3);
    assert!(delivered.try_safe().is_none());
    deliver(&*channel, 2);
    delivered.safe().unwrap();
    assert_eq!(channel.close().unwrap_err().to_string(), "2 undelivered events are only in memory");
    assert!(matches!(stranded.safe(), Err(PutError::Closed)));
}

#[rstest]
fn the_largest_batch_that_a_channel_names_fits(
    #[values(Memory, File, Hybrid, HybridNoMemory)] kind: Kind,
) {
    let mut fixture = Fixture::new(kind);
    fixture.options.byte_capacity = 10_000;
    let channel = fixture.open();
    let body = vec![b'0'; (channel.max_batch().bytes - Size::EVENT_OVERHEAD) as usize];
    channel.put(Batch::from_iter([body]), WAIT).unwrap();
    assert_eq!(drain(&*channel), [0]);
}
