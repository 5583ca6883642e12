use proptest::prelude::*;
use rstest::rstest;
use wal_core::Shortage;
use wal_core::sim::{Fault, Operation};

use crate::*;

fn release_sealed(log: &Log) {
    log.sealed().into_iter().for_each(|file| assert!(log.release(file)));
}

#[test]
fn a_full_disk_refuses_appends_until_a_segment_is_released() {
    let fixture = Fixture::new(1);
    let log = fixture.open();
    fixture.sim.disk().set_volume_size("/", 0);
    for round in 0..10 {
        let error = (0..).find_map(|n| commit(&log, [n]).err()).unwrap();
        assert!(
            matches!(error, Error::NoRoom(Shortage::DiskFull { .. })),
            "round {round}: {error}"
        );
        release_sealed(&log);
        commit(&log, [0]).unwrap();
    }
    assert_eq!(log.usage().bytes, 2 * SEGMENT);
}

#[test]
fn growth_stops_at_the_byte_limit_and_at_the_free_space_floor() {
    let mut fixture = Fixture::new(2);
    fixture.options.max_bytes = 5 * SEGMENT;
    let log = fixture.open();
    let error = (0..).find_map(|n| commit(&log, [n]).err()).unwrap();
    assert!(matches!(error, Error::NoRoom(Shortage::ByteLimit { .. })), "{error}");
    assert_eq!(fixture.sim.disk().used_bytes("/"), 5 * SEGMENT);
    drop(log);

    fixture.options.max_bytes = u64::MAX;
    fixture.options.min_free_bytes = 3 * SEGMENT;
    fixture.sim.disk().set_volume_size("/", 10 * SEGMENT);
    let log = fixture.open();
    (0..).find_map(|n| commit(&log, [n]).err()).unwrap();
    assert_eq!(fixture.sim.disk().used_bytes("/"), 7 * SEGMENT);
}

#[test]
fn space_comes_back_after_a_backlog_and_released_records_do_not() {
    let fixture = Fixture::new(3);
    let log = fixture.open();
    fill(&log, 0..400);
    assert!(log.usage().files > 15);
    release_sealed(&log);
    fixture.settle();
    assert_eq!(fixture.sim.disk().used_bytes("/"), 3 * SEGMENT);

    let kept = intact(&log);
    drop(log);
    let recovery = Log::recover(&fixture.options, None).unwrap();
    assert_eq!(recovery.survey().gaps, []);
    assert_eq!(intact(&recovery.resume().unwrap()), kept);
}

#[test]
fn a_new_log_that_does_not_fit_is_refused_each_time_and_takes_no_space() {
    let fixture = Fixture::new(1);
    let disk = fixture.sim.disk();
    disk.set_volume_size("/", 2 * SEGMENT - 1);
    for _ in 0..2 {
        let error = fixture.try_open().unwrap_err();
        let (free, needed) = (2 * SEGMENT - 1, 2 * SEGMENT);
        let expected = format!("/log has {free} bytes free, and the log needs {needed} to grow");
        assert_eq!(error.to_string(), expected);
        assert!(disk.files().is_empty());
    }
    disk.set_volume_size("/", 2 * SEGMENT);
    assert_eq!(fixture.open().usage().files, 2);
}

#[test]
fn a_log_whose_segments_are_gone_opens_on_a_full_disk_but_not_on_a_failing_one() {
    let fixture = Fixture::new(1);
    drop(fixture.open());
    let disk = fixture.sim.disk();
    let segments = disk.files().into_iter().filter(|path| path.extension() == Some("wal".as_ref()));
    segments.for_each(|path| disk.set_content(path, None));
    let failing =
        |fault| disk.inject(move |call| (call.operation == Operation::Create).then_some(fault));

    failing(Fault::Io);
    assert!(fixture.try_open().is_err());
    failing(Fault::Quota);
    assert_eq!(fixture.open().usage().files, 0);
    disk.heal();
    assert_eq!(fixture.open().usage().files, 2);
}

#[test]
fn a_full_or_failing_directory_is_passed_over() {
    let mut fixture = Fixture::new(4);
    fixture.options.directories = ["/full", "/failing", "/good"].map(PathBuf::from).to_vec();
    let disk = fixture.sim.disk();
    disk.set_volume_size("/full", 0);
    disk.set_volume_size("/good", 1 << 20);
    disk.inject(|call| {
        (call.operation == Operation::Write && call.path.starts_with("/failing"))
            .then_some(Fault::Io)
    });
    let log = fixture.open();
    fill(&log, 0..100);
    assert!(log.segments().iter().all(|segment| segment.path().starts_with("/good")));
}

#[test]
fn files_follow_a_changed_segment_size() {
    let mut fixture = Fixture::new(5);
    fill(&fixture.open(), 0..50);
    for size in [4 * SEGMENT, SEGMENT / 2] {
        fixture.options.segment_bytes = size;
        let log = fixture.open();
        for _ in 0..6 {
            fill(&log, 0..100);
            release_sealed(&log);
            fixture.settle();
        }
        assert_eq!(log.usage().bytes, log.usage().files as u64 * size);
    }
}

#[test]
fn small_spares_make_way_for_a_larger_segment_size_under_a_byte_limit() {
    let mut fixture = Fixture::new(8);
    let log = fixture.open();
    fill(&log, 0..100);
    release_sealed(&log);
    drop(log);
    (fixture.options.segment_bytes, fixture.options.max_bytes) = (2 * SEGMENT, 4 * SEGMENT);
    commit(&fixture.open(), 0..50).unwrap();
}

#[test]
fn a_log_down_to_one_file_on_a_full_disk_reuses_it() {
    let fixture = Fixture::new(6);
    fill(&fixture.open(), 0..1);
    fixture.sim.disk().set_content("/log/segment-000002.wal", None);
    fixture.sim.disk().set_volume_size("/", 0);
    let log = fixture.open();
    (0..).find_map(|n| commit(&log, [n]).err()).unwrap();
    release_sealed(&log);
    commit(&log, [99]).unwrap();
    assert_eq!(intact(&log), [99]);
}

#[test]
fn the_active_segment_cannot_be_released() {
    let log = Fixture::new(1).open();
    fill(&log, 0..1);
    assert!(!log.release(log.segments()[0].id()));
    assert_eq!(intact(&log), [0]);
}

#[test]
fn the_first_two_segments_are_claimed_whatever_the_floor_and_no_third() {
    let mut fixture = Fixture::new(1);
    fixture.options.min_free_bytes = u64::MAX;
    let log = fixture.open();
    (0..200).find_map(|n| commit(&log, [n]).err()).unwrap();
    assert_eq!(log.usage().files, 2);
}

#[test]
fn a_directory_whose_write_failed_is_avoided_for_a_while() {
    let mut fixture = Fixture::new(1);
    fixture.options.directories = ["/roomy", "/small"].map(PathBuf::from).to_vec();
    let disk = fixture.sim.disk();
    disk.set_volume_size("/small", 1 << 20);
    let mut once = Some(Fault::Io);
    disk.inject(move |call| once.take_if(|_| call.operation == Operation::Allocate));
    let log = fixture.open();
    fill(&log, 0..60);
    assert_eq!(disk.used_bytes("/roomy"), 0);
    fixture.sim.run_for(Duration::from_secs(30));
    fill(&log, 60..120);
    assert!(disk.used_bytes("/roomy") > 0);
}

#[test]
fn a_reservation_that_is_dropped_leaves_no_trace() {
    let small_ones_beside = |kept: usize, dropped: usize| {
        let mut fixture = Fixture::new(1);
        fixture.options.max_bytes = 4 * SEGMENT;
        let log = fixture.open();
        let reserve = |count| {
            (0..3).find_map(|_| {
                fixture.settle();
                log.try_reserve(records(0..count).bytes()).ok()
            })
        };
        let mut large: Vec<_> = (0..kept + dropped).map(|_| reserve(12).unwrap()).collect();
        large.truncate(kept);
        Vec::from_iter(std::iter::from_fn(|| reserve(1))).len()
    };
    assert_eq!(small_ones_beside(1, 1), small_ones_beside(1, 0));
    assert_eq!(small_ones_beside(0, 2), small_ones_beside(0, 0));
}

#[rstest]
fn spares_go_with_their_reservations_however_those_end(
    #[values("dropped", "used in part", "exceeded")] end: &str,
) {
    let fixture = Fixture::new(1);
    let log = fixture.open();
    fill(&log, 0..1);
    let reserve = || {
        fixture.settle();
        log.try_reserve(records(0..10).bytes()).ok()
    };
    let held: Vec<_> = std::iter::repeat_with(reserve).flatten().take(12).collect();
    fixture.settle();
    assert!(log.usage().files > 4);
    for room in held {
        match end {
            "dropped" => drop(room),
            "exceeded" => assert!(log.append_reserved(room, records(0..20)).is_err()),
            _ => assert!(log.append_reserved(room, records([0])).unwrap().wait().is_ok()),
        }
    }
    fixture.settle();
    assert_eq!(log.usage().files, 3);
}

#[test]
fn the_only_file_is_not_sealed_under_a_reservation() {
    let fixture = Fixture::new(6);
    fill(&fixture.open(), 0..1);
    fixture.sim.disk().set_content("/log/segment-000002.wal", None);
    fixture.sim.disk().set_volume_size("/", 0);
    let log = fixture.open();
    let room = log.try_reserve(records(0..10).bytes()).unwrap();
    commit(&log, 0..20).unwrap_err();
    log.append_reserved(room, records(1..11)).unwrap().wait().unwrap();
    assert_eq!(intact(&log), Vec::from_iter(0..11));
}

#[test]
fn a_reservation_that_needs_the_last_spare_has_the_next_one_claimed() {
    let fixture = Fixture::new(1);
    let log = fixture.open();
    fill(&log, 0..20);
    fixture.settle();
    let _room = log.try_reserve(records(0..10).bytes()).unwrap();
    fixture.settle();
    assert_eq!(log.usage().files, 3);
}

#[test]
fn padding_spares_the_last_header_of_a_segment_of_an_odd_size() {
    let mut fixture = Fixture::new(1);
    fixture.options.segment_bytes = SEGMENT + 100;
    let largest = vec![b'0'; fixture.options.max_transaction_bytes() as usize - 4];
    fixture.open().append(Records::from_iter([largest])).unwrap().wait().unwrap();
    assert!(Log::recover(&fixture.options, None).unwrap().survey().damaged_headers.is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(100)
    })]

    #[test]
    fn whatever_is_reserved_can_be_appended_in_any_order(
        sizes in prop::collection::vec(prop_oneof![1..500_usize, 1..24_000_usize], 1..40),
        order in any::<[prop::sample::Index; 32]>(),
    ) {
        let mut fixture = Fixture::new(7);
        fixture.options.max_bytes = 5 * SEGMENT;
        let log = fixture.open();
        let mut reserved = Vec::new();
        for (step, size) in sizes.into_iter().enumerate() {
            let records: Records = [vec![b'0'; size]].into_iter().collect();
            reserved.extend(log.try_reserve(records.bytes()).ok().map(|room| (room, records)));
            fixture.settle();
            if step % 7 == 6 && !reserved.is_empty() {
                let (room, records) = reserved.remove(order[step % 32].index(reserved.len()));
                prop_assert!(log.append_reserved(room, records).is_ok());
            }
        }
        while !reserved.is_empty() {
            let (room, records) = reserved.remove(order[reserved.len() % 32].index(reserved.len()));
            prop_assert!(log.append_reserved(room, records).is_ok());
        }
    }
}

#[test]
fn a_file_that_can_be_neither_finished_nor_deleted_is_counted_and_alone() {
    let fixture = Fixture::new(1);
    let (log, disk) = (fixture.open(), fixture.sim.disk());
    disk.inject(|call| {
        matches!(call.operation, Operation::SyncDir | Operation::Remove).then_some(Fault::Io)
    });
    (0..).find_map(|n| commit(&log, [n]).err());
    for _ in 0..10 {
        assert!(commit(&log, [0]).is_err());
        fixture.settle();
    }
    assert_eq!((disk.used_bytes("/"), log.usage().bytes), (3 * SEGMENT, 3 * SEGMENT));

    disk.heal();
    fixture.settle();
    commit(&log, [0]).unwrap();
    assert_eq!(disk.used_bytes("/"), log.usage().bytes);
}

#[test]
fn a_segment_that_was_cut_while_in_use_is_not_reused() {
    let fixture = Fixture::new(1);
    let log = fixture.open();
    fill(&log, 0..30);
    fixture.edit(log.segments()[0].path(), |bytes| bytes.truncate(5000));
    release_sealed(&log);
    fixture.settle();
    assert_eq!(fixture.sim.disk().used_bytes("/"), log.usage().bytes);
}

#[test]
fn a_headless_file_goes_even_if_the_disk_is_full_or_fails_at_the_opening() {
    for full in [false, true] {
        let fixture = Fixture::new(1);
        fill(&fixture.open(), 0..1);
        let (disk, path) = (fixture.sim.disk(), "/log/segment-000009.wal");
        disk.set_content(path, Some(vec![1; 5000]));
        match full {
            true => disk.set_volume_size("/", 0),
            false => disk.inject(|call| (call.operation == Operation::Remove).then_some(Fault::Io)),
        }
        let _log = fixture.open();
        disk.heal();
        fixture.settle();
        assert_eq!(disk.content(path), None);
    }
}

#[test]
fn releasing_a_segment_that_was_deleted_by_hand_harms_no_newer_file() {
    let fixture = Fixture::new(1);
    let log = fixture.open();
    fill(&log, 0..30);
    let deleted = log.segments().remove(0);
    fixture.sim.disk().set_content(deleted.path(), None);
    fill(&log, 30..120);
    assert!(log.release(deleted.id()));
    drop(log);
    assert_eq!(intact(&fixture.open()), Vec::from_iter(deleted.records().end..120));
}

#[test]
fn a_tail_that_cannot_be_opened_for_its_sync_stops_the_opening() {
    let fixture = Fixture::new(1);
    fill(&fixture.open(), 0..1);
    let recovery = Log::recover(&fixture.options, None).unwrap();
    fixture.sim.disk().inject(|call| {
        let is_segment = call.path.extension().is_some_and(|extension| extension == "wal");
        (call.operation == Operation::Open && is_segment).then_some(Fault::TooManyOpenFiles)
    });
    assert!(matches!(recovery.resume(), Err(Error::Io { action: "open", .. })));
}

#[rstest::rstest]
fn a_packed_frame_may_hold_more_than_its_segment(
    #[values(wal_core::Compression::Lz4, wal_core::Compression::Zstd)]
    compression: wal_core::Compression,
) {
    let mut fixture = Fixture::new(9);
    fill(&fixture.open(), 0..1);
    (fixture.options.segment_bytes, fixture.options.compression) = (8 * SEGMENT, compression);
    let log = fixture.open();
    fixture.settle();
    // Zstandard shrinks these to less than a 256th.
    let position = commit(&log, [7; 200]).unwrap();
    assert_eq!(log.segment(position.file).unwrap().size(), SEGMENT);
    drop(log);
    assert_eq!(intact(&fixture.open())[1..], [7; 200]);
}
