//! One batch into several channels.

use tx::{FanOut, PutError};

use crate::*;

fn channels() -> (Fixture, [Box<dyn Channel>; 3]) {
    let mut fixture = Fixture::new(Kind::File);
    let file = fixture.open();
    fixture.kind = Kind::Memory;
    let channels = [file, fixture.open(), fixture.open()];
    (fixture, channels)
}

#[test]
fn one_full_required_channel_leaves_the_others_empty() {
    for full in 0..3 {
        let (fixture, channels) = channels();
        put(&*channels[full], 0..CAPACITY);
        let mut fan_out = FanOut::default();
        channels.iter().for_each(|channel| fan_out.required(&**channel, batch(0..5)));
        let before = fixture.sim.now();
        assert_eq!(fan_out.put(WAIT).unwrap_err().channel, full);
        assert_eq!(fixture.sim.now() - before, WAIT);
        for (place, stats) in channels.iter().map(|channel| channel.stats()).enumerate() {
            assert_eq!(
                (stats.depth, stats.inflight_puts),
                (if place == full { CAPACITY } else { 0 }, 0)
            );
        }
    }
}

#[test]
fn a_full_optional_channel_is_not_waited_for() {
    let (fixture, [file, full, spare]) = channels();
    put(&*full, 0..CAPACITY);
    let mut fan_out = FanOut::default();
    fan_out.optional(&*full, batch(0..5));
    fan_out.required(&*file, batch(0..5));
    fan_out.optional(&*spare, batch(0..5));
    let before = fixture.sim.now();
    let receipts = fan_out.put(WAIT).unwrap();
    assert_eq!(fixture.sim.now(), before);
    assert!(matches!(receipts.missed[..], [(0, PutError::Full(_))]));
    receipts.required[0].1.acknowledged().unwrap();
    assert_eq!((drain(&*file), drain(&*spare)), (seq(0..5), seq(0..5)));
}

#[tokio::test]
async fn an_awaited_one_puts_in_all_or_gives_up() {
    let dir = tempfile::tempdir().unwrap();
    let channels = [Kind::File, Kind::Memory].map(|kind| Fixture::real(kind, dir.path()).open());
    put(&*channels[1], 0..CAPACITY - 5);
    for is_taken in [true, false] {
        let mut fan_out = FanOut::default();
        channels.iter().for_each(|channel| fan_out.required(&**channel, batch(0..5)));
        match fan_out.put_async(async {}).await {
            Ok(put) => assert!(is_taken && put.required.len() == 2),
            Err(refused) => assert!(!is_taken && refused.channel == 1),
        }
    }
    channels[0].save().unwrap();
    assert_eq!(channels.each_ref().map(|channel| channel.stats().depth), [5, CAPACITY]);
}
