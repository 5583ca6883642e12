//! Putters that keep within a share of a channel, and leave the rest to others.

use std::pin::pin;
use std::task::{Context, Waker};

use rstest::rstest;
use tx::{Bound, FanOut, FileOptions, FillLimit, PutError};

use crate::Kind::*;
use crate::*;

fn put_within(channel: &dyn Channel, numbers: Range<u64>) -> Result<(), PutError> {
    let batch = batch(numbers);
    channel.reserve_within(batch.size(), FillLimit::default(), WAIT)?.put(batch)?.acknowledged()
}

/// Puts five events at a time until the share is used, and returns how many went in.
fn fill_share(channel: &dyn Channel) -> u64 {
    let refusal = |&start: &u64| match put_within(channel, start..start + 5) {
        Ok(()) => false,
        Err(PutError::Full(Bound::Share(_))) => true,
        Err(error) => panic!("{error}"),
    };
    (0..10_000).step_by(5).find(refusal).expect("the share is bounded")
}

/// Goes on with ordinary puts, and returns how many events the channel then holds.
fn fill_rest(channel: &dyn Channel, from: u64) -> u64 {
    let is_refused = |&start: &u64| channel.put(batch(start..start + 5), WAIT).is_err();
    (from..10_000).step_by(5).find(is_refused).expect("the channel is bounded")
}

fn assert_a_fifth_is_left(channel: &dyn Channel) {
    let share = fill_share(channel);
    let all = fill_rest(channel, share);
    assert!((76..=81).contains(&(share * 100 / all)), "{share} of {all}");
    assert_eq!(drain(channel), seq(0..all));
}

fn is_served(future: std::pin::Pin<&mut impl Future>) -> bool {
    future.poll(&mut Context::from_waker(Waker::noop())).is_ready()
}

#[rstest]
fn a_fifth_of_the_events_is_left(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let channel = Fixture::new(kind).open();
    assert_eq!(fill_share(&*channel), 80);
    assert_eq!(fill_rest(&*channel, 80), CAPACITY);
}

#[test]
fn a_fifth_of_the_memory_is_left() {
    let mut fixture = Fixture::new(Memory).unbounded();
    fixture.options.byte_capacity = 10 * SEGMENT;
    assert_a_fifth_is_left(&*fixture.open());
}

#[rstest]
fn a_fifth_of_the_disk_limit_is_left(
    #[values(File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let mut fixture = Fixture::new(kind).unbounded();
    fixture.options.file.max_disk_bytes = FileOptions::CHECKPOINT_BYTES + 20 * SEGMENT;
    assert_a_fifth_is_left(&*fixture.open());
}

#[rstest]
fn a_fifth_of_the_free_space_is_left(
    #[values(File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
    #[values(1, 2)] directories: usize,
) {
    let mut fixture = Fixture::new(kind).unbounded();
    let file = &mut fixture.options.file;
    file.data_dirs = (0..directories).map(|n| format!("/channel/{n}").into()).collect();
    file.min_free_bytes = 5 * SEGMENT;
    fixture.sim.disk().set_volume_size("/channel", FileOptions::CHECKPOINT_BYTES + 25 * SEGMENT);
    assert_a_fifth_is_left(&*fixture.open());
}

#[rstest]
fn space_that_another_program_frees_is_noticed(#[values(File, Hybrid)] kind: Kind) {
    let fixture = Fixture::new(kind).unbounded();
    fixture.sim.disk().set_volume_size("/channel", FileOptions::CHECKPOINT_BYTES + 10 * SEGMENT);
    let channel = fixture.open();
    fill_share(&*channel);
    let waiting = channel.reserve_within_async(batch(0..5).size(), FillLimit::default());
    fixture.sim.run_for(WAIT);
    fixture.sim.disk().set_volume_size("/channel", 1 << 30);
    drop(waiting.wait(WAIT).unwrap());
}

#[rstest]
fn a_waiter_holds_up_nobody_and_is_woken_by_a_commit(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let channel = Fixture::new(kind).open();
    put(&*channel, 0..80);
    let mut waiting = pin!(channel.reserve_within_async(batch(0..5).size(), FillLimit::default()));
    put(&*channel, 80..90);
    deliver(&*channel, 14);
    assert!(!is_served(waiting.as_mut()));
    deliver(&*channel, 1);
    drop(channel.reserve(batch(0..5).size(), WAIT).unwrap());
    assert!(is_served(waiting));
}

#[test]
fn an_ordinary_waiter_goes_first_until_it_leaves() {
    let channel = Fixture::new(Memory).open();
    put(&*channel, 0..60);
    let ordinary = channel.reserve_async(batch(0..50).size());
    let mut waiting = pin!(channel.reserve_within_async(batch(0..5).size(), FillLimit::default()));
    assert!(!is_served(waiting.as_mut()));
    drop(ordinary);
    assert!(is_served(waiting));
}

#[rstest]
fn an_empty_channel_admits_a_batch_beyond_the_share(
    #[values(Memory, File, Hybrid, HybridAckMemory, HybridNoMemory)] kind: Kind,
) {
    let mut fixture = Fixture::new(kind);
    fixture.options.file.max_disk_bytes = FileOptions::CHECKPOINT_BYTES + 2 * SEGMENT;
    let channel = fixture.open();
    let limit = FillLimit::percent(10).unwrap();
    for _ in 0..5 {
        let batch = batch(0..40);
        let permit = channel.reserve_within(batch.size(), limit, WAIT).unwrap();
        assert!(channel.reserve_within(batch.size(), limit, WAIT).is_err());
        permit.put(batch).unwrap().acknowledged().unwrap();
        assert_eq!(drain(&*channel), seq(0..40));
    }
}

#[test]
fn a_fan_out_keeps_within_the_share_of_every_channel() {
    let mut fixture = Fixture::new(File);
    let busy = fixture.open();
    fixture.kind = Memory;
    let idle = fixture.open();
    put(&*busy, 0..80);
    let fan_out = |add_busy: for<'a> fn(&mut FanOut<'a>, &'a dyn Channel, Batch)| {
        let mut fan_out = FanOut::default();
        fan_out.within(FillLimit::default());
        fan_out.required(&*idle, batch(0..5));
        add_busy(&mut fan_out, &*busy, batch(0..5));
        fan_out.put(WAIT)
    };
    let refused = fan_out(|fan_out, channel, batch| fan_out.required(channel, batch)).unwrap_err();
    assert!(matches!((refused.channel, refused.error), (1, PutError::Full(Bound::Share(_)))));
    let put = fan_out(|fan_out, channel, batch| fan_out.optional(channel, batch)).unwrap();
    assert!(matches!(put.missed[..], [(1, PutError::Full(Bound::Share(_)))]));
    assert_eq!((busy.stats().depth, idle.stats().depth), (80, 5));
}

#[rstest]
fn room_that_is_only_reserved_counts_against_the_share(#[values(File, HybridNoMemory)] kind: Kind) {
    let mut fixture = Fixture::new(kind).unbounded();
    fixture.options.file.max_disk_bytes = FileOptions::CHECKPOINT_BYTES + 4 * SEGMENT;
    let channel = fixture.open();
    let reserve = || channel.reserve_within(batch(0..2).size(), FillLimit::percent(20)?, WAIT).ok();
    // A fifth of four segments' 98,304 bytes, at 1,058 for each.
    assert_eq!(Vec::from_iter(std::iter::from_fn(reserve)).len(), 18);
}
