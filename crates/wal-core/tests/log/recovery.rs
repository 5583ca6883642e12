use wal_core::sim::{Fault, Operation};

use crate::*;

#[test]
fn committed_records_survive_power_loss_at_any_step() {
    for seed in 0..4 {
        for step in 0.. {
            let fixture = Fixture::new(seed * 1000 + step);
            fixture.sim.disk().cut_power_at(step);
            let mut committed = 0;
            if let Ok(log) = fixture.try_open() {
                while committed < 90 && commit(&log, committed..committed + 3).is_ok() {
                    committed += 3;
                }
            }
            let finished = !fixture.sim.disk().is_down();
            fixture.sim.disk().restart();

            let found = intact(&fixture.open());
            assert!([committed, committed + 3].contains(&(found.len() as u64)), "step {step}");
            assert_eq!(found, Vec::from_iter(0..found.len() as u64), "step {step}");
            if finished {
                assert!(step > 60, "the power was cut only {step} times");
                break;
            }
        }
    }
}

#[test]
fn a_transaction_of_several_frames_is_all_or_nothing() {
    let mut outcomes = std::collections::BTreeSet::new();
    for seed in 0..25 {
        let mut fixture = Fixture::new(seed);
        fixture.options.segment_bytes = 1 << 20;
        let log = fixture.open();
        commit(&log, [0]).unwrap();
        fixture
            .sim
            .disk()
            .inject(|call| (call.operation == Operation::Sync).then_some(Fault::PowerLoss));
        commit(&log, 1..700).unwrap_err();
        drop(log);
        fixture.sim.disk().restart();
        outcomes.insert(intact(&fixture.open()).len());
    }
    assert_eq!(Vec::from_iter(outcomes), [1, 700]);
}

#[test]
fn frames_beyond_a_cut_tail_never_turn_valid() {
    let fixture = Fixture::new(1);
    let log = fixture.open();
    commit(&log, [0]).unwrap();
    let (torn, beyond) = (log.append(records([1])).unwrap(), log.append(records([2])).unwrap());
    let (torn, _) = (torn.wait().unwrap(), beyond.wait().unwrap());
    let path = log.segments()[0].path().to_owned();
    drop(log);
    fixture.edit(&path, |bytes| bytes[torn.offset as usize + 500] ^= 1);

    let recovery = Log::recover(&fixture.options, None).unwrap();
    assert_eq!(recovery.survey().torn_tail.as_ref().map(|t| t.bytes.start), Some(torn.offset));
    // The same length and number as the torn frame, so the stale one would follow it exactly.
    assert_eq!(commit(&recovery.resume().unwrap(), [9]).unwrap(), torn);
    assert_eq!(intact(&fixture.open()), [0, 9]);
}

#[test]
fn a_bad_frame_before_a_later_sync_is_damage_and_costs_only_itself() {
    let fixture = Fixture::new(2);
    let log = fixture.open();
    let starts = fill(&log, 0..5);
    let path = log.segments()[0].path().to_owned();
    drop(log);
    fixture.edit(&path, |bytes| bytes[starts[2].offset as usize + 4] ^= 1);

    let log = fixture.open();
    let (found, damage) = read_all(&log);
    assert_eq!(found, [0, 1, 3, 4]);
    assert_eq!(
        (&damage[0].records, &damage[0].bytes),
        (&(2..3), &(starts[2].offset..starts[3].offset))
    );
    let copy = fixture.sim.disk().content(log.keep_aside(&damage[0]).unwrap().unwrap()).unwrap();
    assert!(copy.ends_with(&record(2)));
}

#[test]
fn a_checkpoint_shows_that_the_last_frame_is_damaged_and_not_torn() {
    let fixture = Fixture::new(3);
    let log = fixture.open();
    let starts = fill(&log, 0..3);
    let segment = log.segments().remove(0);
    let known = log.known();
    drop(log);
    fixture.edit(segment.path(), |bytes| bytes[starts[2].offset as usize..][..600].fill(0));

    let log = Log::recover(&fixture.options, Some(known)).unwrap().resume().unwrap();
    assert_eq!(commit(&log, [3]).unwrap().record, 3);
    let (found, damage) = read_all(&log);
    assert_eq!((found, damage[0].records.clone()), (vec![0, 1, 3], 2..3));
}

#[test]
fn a_frame_inside_a_record_never_passes_as_data() {
    let fixture = Fixture::new(4);
    let log = fixture.open();
    let starts = fill(&log, 0..2);
    let path = log.segments()[0].path().to_owned();
    let bytes = fixture.sim.disk().content(&path).unwrap();
    let frame = &bytes[starts[0].offset as usize..starts[1].offset as usize];
    let carrier = log.append([frame].into_iter().collect()).unwrap().wait().unwrap();
    fill(&log, 3..5);
    fixture.edit(&path, |bytes| bytes[carrier.offset as usize] ^= 1);
    assert_eq!(read_all(&log).0, [0, 1, 3, 4]);
}

#[test]
fn either_header_copy_is_enough_and_the_other_is_repaired() {
    for copy in [0, SEGMENT as usize - 4096] {
        let fixture = Fixture::new(5);
        fill(&fixture.open(), 0..40);
        fixture.edit("/log/segment-000001.wal", |bytes| bytes[copy..copy + 4096].fill(0));
        for damaged in [1, 0] {
            let recovery = Log::recover(&fixture.options, None).unwrap();
            assert_eq!(recovery.survey().damaged_headers.len(), damaged);
            assert_eq!(intact(&recovery.resume().unwrap()), Vec::from_iter(0..40));
        }
    }
}

#[test]
fn a_deleted_segments_records_are_counted_from_its_neighbours() {
    let fixture = Fixture::new(6);
    let log = fixture.open();
    fill(&log, 0..80);
    let deleted = log.segments().remove(1);
    drop(log);
    fixture.sim.disk().set_content(deleted.path(), None);
    let recovery = Log::recover(&fixture.options, None).unwrap();
    let gaps: Vec<_> =
        recovery.survey().gaps.iter().map(|g| (g.files.clone(), g.records.clone())).collect();
    assert_eq!(gaps, [(2..3, deleted.records())]);
}

#[test]
fn foreign_and_newer_files_are_refused_untouched() {
    let other = Fixture::new(8);
    fill(&other.open(), 0..1);
    let foreign = other.sim.disk().content("/log/segment-000001.wal").unwrap();
    let mut newer = foreign.clone();
    newer[8] = 2;
    let checksum = crc32fast::hash(&newer[..508]);
    newer[508..512].copy_from_slice(&checksum.to_le_bytes());

    for (stray, reason) in [(foreign, "belongs to log"), (newer, "format version 2")] {
        let fixture = Fixture::new(7);
        fill(&fixture.open(), 0..1);
        fixture.sim.disk().set_content("/log/segment-000009.wal", Some(stray));
        fixture.sim.disk().inject(|call| {
            use Operation::{Allocate, Create, Remove, Write};
            assert!(![Write, Create, Remove, Allocate].contains(&call.operation));
            None
        });
        let error = fixture.try_open().unwrap_err().to_string();
        assert!(error.contains("segment-000009.wal") && error.contains(reason), "{error}");
    }
}

#[test]
fn an_absent_directory_is_an_error_and_not_a_loss() {
    let mut fixture = Fixture::new(9);
    fixture.options.directories.push("/second".into());
    fill(&fixture.open(), 0..80);
    fixture.sim.disk().set_content("/second", None);
    assert!(matches!(
            fixture.try_open(),
            Err(Error::DirectoryMissing { expected: 2, found: 1, empty, .. }) if empty == [PathBuf::from("/second")]
    ));
    Log::recover(&fixture.options, None).unwrap().accept_missing_directory().resume().unwrap();
}

#[test]
fn under_an_open_log_a_deleted_file_is_damage_and_an_absent_directory_is_not() {
    let fixture = Fixture::new(13);
    let log = fixture.open();
    fill(&log, 0..30);
    let first = log.segments().remove(0);
    fixture.sim.disk().set_content(first.path(), None);
    assert_eq!(read_all(&log).1[0].records, first.records());
    fixture.sim.disk().set_content("/log", None);
    assert!(matches!(log.read(&first, first.start()), Err(Error::Io { .. })));
}

#[test]
fn a_crash_loop_uses_no_more_disk_than_one_start() {
    let fixture = Fixture::new(10);
    for number in 0..20 {
        let log = fixture.open();
        commit(&log, [number]).unwrap();
        fixture.settle();
        fixture.sim.disk().kill();
        drop(log);
        fixture.sim.disk().restart();
        assert_eq!(fixture.sim.disk().used_bytes("/"), 2 * SEGMENT);
    }
    assert_eq!(intact(&fixture.open()), Vec::from_iter(0..20));
}

#[test]
fn numbers_pass_sixteen_and_thirty_two_bits_across_restarts() {
    for boundary in [1 << 16, 1 << 32] {
        let fixture = Fixture::new(12);
        let mut known = fixture.open().known();
        (known.next_file, known.next_record) = (boundary - 3, boundary - 50);
        for round in 0..6 {
            let log = Log::recover(&fixture.options, Some(known)).unwrap().resume().unwrap();
            log.sealed().into_iter().for_each(|file| assert!(log.release(file)));
            let last = fill(&log, round * 40..round * 40 + 40)[39];
            assert_eq!(last.record, boundary - 11 + round * 40);
            assert!(intact(&log).ends_with(&Vec::from_iter(round * 40..round * 40 + 40)));
            assert!(round < 5 || last.file > boundary);
        }
    }
}

#[test]
fn numbering_works_near_the_top_of_its_range_and_ends_with_an_error() {
    let fixture = Fixture::new(11);
    let mut known = fixture.open().known();
    (known.next_file, known.next_record) = (u64::MAX - 6, u64::MAX - 1000);
    let open = || Log::recover(&fixture.options, Some(known)).unwrap().resume().unwrap();
    fill(&open(), 0..60);
    let log = open();
    assert_eq!(commit(&log, [60]).unwrap().record, u64::MAX - 940);
    assert_eq!(intact(&log), Vec::from_iter(0..61));
    let error = (0..).find_map(|n| commit(&log, [n]).err()).unwrap();
    assert!(error.to_string().contains("used up"), "{error}");
}

#[test]
fn a_release_that_a_killed_process_left_unsynced_is_synced_by_the_opening() {
    for seed in 0..20 {
        let fixture = Fixture::new(seed);
        let (log, disk) = (fixture.open(), fixture.sim.disk());
        fill(&log, 0..30);
        fixture.settle();
        disk.inject(|call| (call.operation == Operation::Sync).then_some(Fault::Kill));
        assert!(log.release(1));
        drop(log);
        disk.restart();

        let log = fixture.open();
        assert_eq!(intact(&log), Vec::from_iter(23..30));
        disk.cut_power();
        drop(log);
        disk.restart();
        assert_eq!(intact(&fixture.open()), Vec::from_iter(23..30), "seed {seed}");
    }
}

#[test]
fn a_tail_that_fails_at_the_opening_is_read_and_never_reused() {
    let fixture = Fixture::new(14);
    fill(&fixture.open(), 0..1);
    let disk = fixture.sim.disk();
    disk.inject(|call| {
        (call.operation == Operation::Sync && call.path.ends_with("segment-000001.wal"))
            .then_some(Fault::Io)
    });
    let log = fixture.open();
    disk.heal();
    fill(&log, 1..2);
    assert_eq!(intact(&log), [0, 1]);
    fixture.settle();
    assert!(log.release(1));
    fixture.settle();
    assert_eq!(disk.content("/log/segment-000001.wal"), None);
}
