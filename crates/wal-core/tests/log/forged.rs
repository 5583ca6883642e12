//! Frames and files that are intact, and still do not belong.

use rstest::rstest;
use wal_core::sim::{Fault, Operation};

use crate::*;

const FIRST_FILE: &str = "/log/segment-000001.wal";

/// Changes the header of a frame in the first file, and gives it a checksum that fits.
fn forge(fixture: &Fixture, offset: u64, change: fn(&mut [u8])) {
    fixture.edit(FIRST_FILE, |bytes| {
        let salt = bytes[40..48].to_vec();
        let header = &mut bytes[offset as usize..][..48];
        change(header);
        let checksum = crc32fast::hash(&[&salt[..], &offset.to_le_bytes(), &header[..44]].concat());
        header[44..].copy_from_slice(&checksum.to_le_bytes());
    });
}

#[test]
fn a_frame_with_a_newer_flag_is_refused_and_not_taken_for_damage() {
    let fixture = Fixture::new(1);
    let starts = fill(&fixture.open(), 0..2);
    forge(&fixture, starts[1].offset, |header| header[36] |= 32);
    let error = fixture.try_open().unwrap_err().to_string();
    assert!(error.contains("with flags 0x20, written by a newer version"), "{error}");
}

#[rstest]
#[case::from_another_transaction(|header: &mut [u8]| header[16] ^= 1)]
#[case::that_starts_another(|header: &mut [u8]| header[36] |= 1)]
#[case::with_other_numbers(|header: &mut [u8]| { header[8] += 1; header[32] += 1 })]
fn a_last_transaction_is_not_completed_by_a_frame(#[case] change: fn(&mut [u8])) {
    let mut fixture = Fixture::new(2);
    fixture.options.segment_bytes = 1 << 20;
    let log = fixture.open();
    fill(&log, 0..1);
    commit(&log, 1..300).unwrap();
    let last = log.replay(0).last().unwrap().unwrap().position;
    drop(log);
    forge(&fixture, last.offset, change);
    assert_eq!(intact(&fixture.open()), [0]);
}

#[test]
fn another_content_tag_and_a_copy_of_a_segment_are_refused() {
    let mut fixture = Fixture::new(3);
    fill(&fixture.open(), 0..1);
    fixture.options.content_tag = 5;
    assert!(fixture.try_open().unwrap_err().to_string().contains("records of kind 0x0, not 0x5"));
    fixture.options.content_tag = 0;
    let disk = fixture.sim.disk();
    disk.set_content("/log/segment-000009.wal", disk.content(FIRST_FILE));
    assert!(fixture.try_open().unwrap_err().to_string().contains("has the same file ID as"));
}

#[test]
fn the_next_header_shows_that_a_segments_last_frame_is_damaged() {
    let fixture = Fixture::new(4);
    let starts = fill(&fixture.open(), 0..30);
    fixture.edit(FIRST_FILE, |bytes| bytes[starts[22].offset as usize + 99] ^= 1);
    assert_eq!(read_all(&fixture.open()).1[0].records, 22..23);
}

#[test]
fn a_file_whose_first_sync_failed_brings_nothing_back() {
    let fixture = Fixture::new(5);
    let (log, disk) = (fixture.open(), fixture.sim.disk());
    fill(&log, 0..23);
    let mut once = Some(Fault::Io);
    disk.inject(move |call| match call.operation {
        Operation::Sync if call.path.ends_with("segment-000002.wal") => once.take(),
        Operation::Remove => Some(Fault::Io),
        _ => None,
    });
    commit(&log, [99]).unwrap_err();
    fill(&log, 23..25);
    disk.kill();
    drop(log);
    disk.restart();
    let log = fixture.open();
    fixture.settle();
    assert_eq!(intact(&log), Vec::from_iter(0..25));
    assert!(log.segments().iter().all(|segment| segment.id() != 2));
}

#[test]
fn reading_resumes_at_a_frame_that_straddles_a_read() {
    let mut fixture = Fixture::new(6);
    fixture.options.segment_bytes = 2 << 20;
    let log = fixture.open();
    // The second frame's header starts 20 bytes before the end of the first mebibyte.
    let large = Records::from_iter([vec![b'0'; (1 << 20) - 72]]);
    let first = log.append(large).unwrap().wait().unwrap();
    fill(&log, 1..2);
    fixture.edit(FIRST_FILE, |bytes| bytes[first.offset as usize] ^= 1);
    assert_eq!(read_all(&log).0, [1]);
}
