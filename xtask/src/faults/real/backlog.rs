//! A channel to be damaged, and what a damage has cost it.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Rig;
use super::load::Traffic;
use super::segments::{self, Segment};
use crate::faults::oracle::EventId;

pub(super) fn checkpoint(rig: &Rig) -> PathBuf {
    rig.setup.checkpoint_dir.join("queue.checkpoint")
}

/// A stopped channel: some delivered events, and then several segments of waiting ones.
pub(super) struct Backlog {
    pub segments: Vec<Segment>,
    delivered: BTreeSet<EventId>,
    pub older_checkpoint: Vec<u8>,
}

impl Backlog {
    pub(super) fn build(rig: &mut Rig) -> Result<Self> {
        rig.setup.segment_bytes = 64 << 10;
        rig.setup.has_sink = false;
        rig.start()?;
        rig.send(Traffic::of(300))?;
        rig.stop()?;
        let older_checkpoint = fs::read(checkpoint(rig))?;
        let first = segments::survey(&rig.setup.data_dirs[0])?;
        let delivered = events(first.iter().flat_map(|segment| &segment.frames));
        rig.setup.has_sink = true;
        rig.start()?;
        rig.drain()?;
        rig.stop()?;

        rig.setup.has_sink = false;
        rig.start()?;
        rig.send(Traffic::of(1500))?;
        rig.stop()?;
        rig.setup.has_sink = true;
        let segments = segments::survey(&rig.setup.data_dirs[0])?;
        ensure!(segments.len() >= 4, "the backlog has only {} segments", segments.len());
        Ok(Self { segments, delivered, older_checkpoint })
    }

    /// Tells the oracle of the waiting events whose frames are gone, and counts them for each
    /// segment that has any.
    pub(super) fn assess(&self, rig: &Rig) -> Result<Vec<(&Segment, u64)>> {
        let files = segments::files(&rig.setup.data_dirs[0])?;
        let cost = |segment| {
            let gone = &events(Segment::frames_gone(segment, &files)) - &self.delivered;
            gone.iter().for_each(|&id| rig.oracle.damaged(id));
            (!gone.is_empty()).then_some((segment, gone.len() as u64))
        };
        Ok(self.segments.iter().filter_map(cost).collect())
    }
}

fn events<'a>(frames: impl IntoIterator<Item = &'a segments::Frame>) -> BTreeSet<EventId> {
    frames.into_iter().flat_map(|frame| frame.events.iter().copied()).collect()
}
