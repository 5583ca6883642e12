//! Reads segment files without the code under test, to know what a damage must cost.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::faults::oracle::EventId;

pub(super) const PAGE: usize = 4096;
const HEADER: usize = 512;
const FRAME_HEADER: usize = 48;

#[derive(Debug)]
pub(super) struct Frame {
    pub bytes: Range<usize>,
    pub events: Vec<EventId>,
}

/// A segment in use, as it was before the damage.
#[derive(Debug)]
pub(super) struct Segment {
    pub path: PathBuf,
    pub id: u64,
    pub content: Vec<u8>,
    pub frames: Vec<Frame>,
}

fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// The segment files of a directory, spares included.
pub(super) fn files(dir: &Path) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "wal") {
            files.push((path.clone(), fs::read(path)?));
        }
    }
    Ok(files)
}

/// The segments that hold frames and are not retired, oldest first.
pub(super) fn survey(dir: &Path) -> Result<Vec<Segment>> {
    let mut segments = Vec::new();
    for (path, content) in files(dir)? {
        if !content.starts_with(b"PNSTKSEG") || content[12] & 1 == 1 {
            continue;
        }
        let (id, marker) = (number(&content[32..40]), number(&content[44..48]) | 1);
        let (mut frames, mut at) = (Vec::new(), PAGE);
        while number(&content[at..at + 4]) == marker {
            let bytes = at..at + FRAME_HEADER + number(&content[at + 4..at + 8]) as usize;
            let (events, count) =
                (bodies(&content[bytes.clone()]), number(&content[at + 24..at + 28]));
            ensure!(events.len() as u64 == count, "cannot read byte {at} of {}", path.display());
            at = bytes.end;
            frames.push(Frame { bytes, events });
        }
        if !frames.is_empty() {
            segments.push(Segment { path, id, content, frames });
        }
    }
    segments.sort_by_key(|segment| segment.id);
    Ok(segments)
}

/// Finds bodies by their checksums. A producer has one digit, and a checksum eight.
fn bodies(frame: &[u8]) -> Vec<EventId> {
    let colons: Vec<_> = memchr::memchr_iter(b':', frame).collect();
    let body = |colons: &[usize]| EventId::of(frame.get(colons[0].checked_sub(1)?..colons[2] + 9)?);
    colons.windows(3).filter_map(body).collect()
}

impl Segment {
    /// The stretch that its frames fill.
    pub(super) fn data(&self) -> Range<usize> {
        PAGE..self.frames.last().map_or(PAGE, |frame| frame.bytes.end)
    }

    /// The frames that none of these files holds intact, under either copy of this header.
    pub(super) fn frames_gone(&self, files: &[(PathBuf, Vec<u8>)]) -> Vec<&Frame> {
        let same =
            |file: &[u8], bytes: Range<usize>| file.get(bytes.clone()) == self.content.get(bytes);
        let headers = [0, self.content.len() - PAGE].map(|at| at..at + HEADER);
        let is_in = |frame: &Frame, file: &[u8]| {
            headers.iter().any(|header| same(file, header.clone()))
                && same(file, frame.bytes.clone())
        };
        self.frames
            .iter()
            .filter(|frame| !files.iter().any(|(_, file)| is_in(frame, file)))
            .collect()
    }
}
