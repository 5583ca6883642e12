//! Damaged, deleted and foreign files. The frames that a damage touched are found by comparing
//! bytes, and the agent must lose, count and log exactly their events.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use super::backlog::{Backlog, checkpoint};
use super::load::Traffic;
use super::rig::losses;
use super::segments::{self, PAGE, Segment};
use super::{Kind, Rig, case, on_binary, rows};
use crate::faults::Request;
use crate::faults::report::Row;

/// Harms a segment of the backlog, given with another. Either may be the first or the last.
type SegmentHarm = fn(&Segment, &Segment, &mut Rng) -> Result<()>;
type CheckpointHarm = fn(&Path, &mut Rng) -> Result<()>;

enum Case {
    Segment(SegmentHarm),
    /// The same, to a sealed segment of a running agent.
    Running(SegmentHarm),
    /// The same, to the segment that a running agent appends to.
    InUse(SegmentHarm),
    Checkpoint(CheckpointHarm),
    /// The same, under a running agent.
    OpenCheckpoint(CheckpointHarm),
    Other(fn(&mut Rig, &Backlog) -> Result<()>),
}

const CASES: &[(&str, Case)] = &[
    (
        "flipped bits",
        Case::Segment(|a, b, rng| {
            [a, a, b].iter().try_for_each(|segment| flip(&segment.path, segment.data(), rng))
        }),
    ),
    ("a flipped bit in a header", Case::Segment(|a, _, rng| flip(&a.path, 0..512, rng))),
    ("a zeroed page", Case::Segment(|a, _, rng| zero(&a.path, rng.usize(a.data())))),
    ("a zeroed header", Case::Segment(|a, _, _| zero(&a.path, 0))),
    (
        "both headers zeroed",
        Case::Segment(|a, _, _| {
            [0, a.content.len() - 1].iter().try_for_each(|&at| zero(&a.path, at))
        }),
    ),
    ("a cut segment", Case::Segment(|a, _, rng| cut(&a.path, rng.usize(a.data())))),
    ("an emptied segment", Case::Segment(|a, _, _| cut(&a.path, 0))),
    ("a deleted segment", Case::Segment(|a, _, _| Ok(fs::remove_file(&a.path)?))),
    (
        "two deleted segments",
        Case::Segment(|a, b, _| Ok(fs::remove_file(&a.path).and(fs::remove_file(&b.path))?)),
    ),
    (
        "swapped segments",
        Case::Segment(|a, b, _| {
            Ok(fs::write(&a.path, &b.content).and(fs::write(&b.path, &a.content))?)
        }),
    ),
    (
        "a page from another segment",
        Case::Segment(|a, b, _| {
            let page = PAGE..2 * PAGE;
            edit(&a.path, |bytes| bytes[page.clone()].copy_from_slice(&b.content[page]))
        }),
    ),
    (
        "flipped bits in the checkpoint",
        Case::Checkpoint(|path, rng| {
            slots().try_for_each(|slot| flip(path, slot + 16..slot + 48, rng))
        }),
    ),
    (
        "a zeroed page of the checkpoint",
        Case::Checkpoint(|path, rng| zero(path, slots().nth(rng.usize(..3)).unwrap_or(0))),
    ),
    ("a cut checkpoint", Case::Checkpoint(|path, rng| cut(path, rng.usize(1..100_000)))),
    ("an emptied checkpoint", Case::Checkpoint(|path, _| cut(path, 0))),
    ("a deleted checkpoint", Case::Checkpoint(|path, _| Ok(fs::remove_file(path)?))),
    ("a checkpoint swapped for an older one", Case::Other(older_checkpoint)),
    ("a deleted checkpoint and segment", Case::Other(checkpoint_and_segment)),
    (
        "a foreign segment",
        Case::Other(|rig, backlog| {
            let place = rig.rng.choice(&backlog.segments).context("no segment")?;
            foreign(rig, &place.path, |_, other| other.segments[1].path.clone())
        }),
    ),
    (
        "a foreign checkpoint",
        Case::Other(|rig, _| foreign(rig, &checkpoint(rig), |other, _| checkpoint(other))),
    ),
    ("all segments deleted", Case::Other(all_deleted)),
    (
        "a segment deleted under a running agent",
        Case::Running(|a, _, _| Ok(fs::remove_file(&a.path)?)),
    ),
    ("a segment emptied under a running agent", Case::Running(|a, _, _| cut(&a.path, 0))),
    (
        "a bit flipped under a running agent",
        Case::Running(|a, _, rng| flip(&a.path, a.data(), rng)),
    ),
    ("the segment in use deleted", Case::InUse(|a, _, _| Ok(fs::remove_file(&a.path)?))),
    ("the segment in use emptied", Case::InUse(|a, _, _| cut(&a.path, 0))),
    ("all segments deleted under a running agent", Case::Other(all_deleted_while_running)),
    (
        "the checkpoint deleted under a running agent",
        Case::OpenCheckpoint(|path, _| Ok(fs::remove_file(path)?)),
    ),
    ("the checkpoint emptied under a running agent", Case::OpenCheckpoint(|path, _| cut(path, 0))),
];

pub(in crate::faults) fn scenario(request: &Request) -> Vec<Row> {
    let run = |kind, seed| {
        let (name, case) = case(CASES, seed);
        let mut outcome = on_binary(kind, seed, |rig| play(rig, case));
        outcome.result = outcome.result.context(name);
        outcome
    };
    rows(request, Kind::ON_DISK, |_| 2 * CASES.len(), run)
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
    let mut bytes = fs::read(path)?;
    change(&mut bytes);
    // In place, since a running agent must not see the file empty on the way.
    let mut file = fs::File::options().write(true).open(path)?;
    file.write_all(&bytes)?;
    Ok(file.set_len(bytes.len() as u64)?)
}

fn flip(path: &Path, within: Range<usize>, rng: &mut Rng) -> Result<()> {
    edit(path, |bytes| bytes[rng.usize(within)] ^= 1 << rng.u8(..8))
}

/// Zeroes the page that holds this byte.
fn zero(path: &Path, at: usize) -> Result<()> {
    edit(path, |bytes| bytes[at / PAGE * PAGE..][..PAGE].fill(0))
}

fn cut(path: &Path, length: usize) -> Result<()> {
    edit(path, |bytes| bytes.truncate(length))
}

/// Where each of the checkpoint's three slots starts.
fn slots() -> impl Iterator<Item = usize> {
    (0..3).map(|slot| slot * tx::FileOptions::CHECKPOINT_BYTES as usize / 3)
}

fn play(rig: &mut Rig, case: &Case) -> Result<()> {
    let backlog = Backlog::build(rig)?;
    rig.faults += 1;
    match case {
        Case::Segment(harm) => {
            let mut order: Vec<_> = backlog.segments.iter().collect();
            rig.rng.shuffle(&mut order);
            harm(order[0], order[1], &mut rig.rng)?;
            recovers(rig, &backlog)?;
        }
        Case::Checkpoint(harm) => {
            let path = checkpoint(rig);
            harm(&path, &mut rig.rng)?;
            rig.oracle.checkpoint_lost();
            let is_gone = fs::metadata(&path).map_or(true, |file| file.len() == 0);
            recovers(rig, &backlog)?;
            ensure!(!is_gone || rig.log().contains("replaying"), "the replay was not logged");
        }
        Case::Running(harm) => while_running(rig, &backlog, *harm)?,
        Case::InUse(harm) => while_written(rig, &backlog, *harm)?,
        Case::OpenCheckpoint(harm) => checkpoint_while_running(rig, *harm)?,
        Case::Other(play) => play(rig, &backlog)?,
    }
    // The damage is dealt with: another life loses, repeats and reports nothing.
    rig.start()?;
    rig.drain()?;
    let again = rig.gauge("EventLostCount")?;
    ensure!(again == 0, "the next start counted {again} lost events again");
    Ok(())
}

/// Drains and stops the agent. Returns the loss, on which the metric, the log and the sink's
/// files must agree.
fn account(rig: &mut Rig) -> Result<u64> {
    rig.drain()?;
    let counted = rig.gauge("EventLostCount")?;
    rig.stop()?;
    let logged: u64 = losses(&rig.log()).map(|(events, _)| events).sum();
    let lost = rig.verdict()?.lost;
    ensure!(
        (counted, logged) == (lost, lost),
        "{lost} events are lost; EventLostCount is {counted}, and the log says {logged}"
    );
    Ok(lost)
}

fn recovers(rig: &mut Rig, backlog: &Backlog) -> Result<()> {
    let costs = backlog.assess(rig)?;
    rig.start()?;
    let (lost, damaged) = (account(rig)?, costs.iter().map(|(_, events)| events).sum::<u64>());
    ensure!(lost == damaged, "the damaged frames held {damaged} events, and {lost} are lost");
    let log = rig.log();
    for (segment, _) in costs {
        let named = log.lines().any(|line| line.contains("events lost") && names(line, segment));
        ensure!(named, "no loss is logged for segment {}, {}", segment.id, segment.path.display());
    }
    Ok(())
}

/// Whether a line gives the segment's path, its ID, or a range of IDs around it.
fn names(line: &str, segment: &Segment) -> bool {
    let range = || {
        let (first, rest) = line.split_once("IDs from ")?.1.split_once(" to ")?;
        Some(first.parse().ok()?..=rest.split(' ').next()?.parse().ok()?)
    };
    line.contains(&*segment.path.to_string_lossy())
        || line.contains(&format!("segment {} is missing", segment.id))
        || range().is_some_and(|ids| ids.contains(&segment.id))
}

fn older_checkpoint(rig: &mut Rig, backlog: &Backlog) -> Result<()> {
    fs::write(checkpoint(rig), &backlog.older_checkpoint)?;
    rig.oracle.checkpoint_lost();
    recovers(rig, backlog)
}

fn checkpoint_and_segment(rig: &mut Rig, backlog: &Backlog) -> Result<()> {
    fs::remove_file(checkpoint(rig))?;
    fs::remove_file(&backlog.segments[2].path)?;
    rig.oracle.checkpoint_lost();
    recovers(rig, backlog)?;
    ensure!(
        losses(&rig.log()).all(|(_, in_doubt)| in_doubt),
        "the loss is not `possibly delivered`"
    );
    Ok(())
}

/// Puts a file of another channel in the place of one of ours, and then ours back.
fn foreign(rig: &mut Rig, place: &Path, choose: fn(&Rig, &Backlog) -> PathBuf) -> Result<()> {
    let mut other = Rig::new(rig.kind, rig.rng.u64(..))?;
    let (backlog, ours) = (Backlog::build(&mut other)?, fs::read(place)?);
    fs::copy(choose(&other, &backlog), place)?;
    let before = contents(rig)?;
    let status = rig.spawn()?.wait()?;
    ensure!(status.code().is_some_and(|code| code != 0), "the agent ended with {status}");
    ensure!(rig.log().contains(&*place.to_string_lossy()), "{} is not named", place.display());
    ensure!(contents(rig)? == before, "the refused channel's files were changed");
    fs::write(place, ours)?;
    rig.start()?;
    account(rig).map(drop)
}

fn contents(rig: &Rig) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    let mut contents = BTreeMap::new();
    for entry in
        fs::read_dir(&rig.setup.data_dirs[0])?.chain(fs::read_dir(&rig.setup.checkpoint_dir)?)
    {
        let path = entry?.path();
        contents.insert(path.clone(), fs::read(path)?);
    }
    Ok(contents)
}

/// What the agent has open or in memory it may still deliver, so it may lose less than was harmed.
fn while_running(rig: &mut Rig, backlog: &Backlog, harm: SegmentHarm) -> Result<()> {
    rig.block_sink()?;
    rig.start()?;
    let segment = &backlog.segments[rig.rng.usize(1..backlog.segments.len() - 1)];
    harm(segment, &backlog.segments[0], &mut rig.rng)?;
    backlog.assess(rig)?;
    rig.unblock_sink()?;
    account(rig).map(drop)
}

/// Events that are acknowledged after the harm must not go into the harmed file.
fn while_written(rig: &mut Rig, backlog: &Backlog, harm: SegmentHarm) -> Result<()> {
    rig.setup.has_sink = false;
    rig.start()?;
    harm(backlog.segments.last().context("no segment")?, &backlog.segments[0], &mut rig.rng)?;
    backlog.assess(rig)?;
    rig.send(Traffic::of(500))?;
    rig.stop()?;
    rig.setup.has_sink = true;
    recovers(rig, backlog)
}

fn delete_segments(rig: &Rig) -> Result<()> {
    let files = segments::files(&rig.setup.data_dirs[0])?;
    files.iter().try_for_each(|(path, _)| Ok(fs::remove_file(path)?))
}

fn all_deleted(rig: &mut Rig, backlog: &Backlog) -> Result<()> {
    delete_segments(rig)?;
    recovers(rig, backlog)
}

/// What an operator does to a full disk. Spares go too, and new events must find new files.
fn all_deleted_while_running(rig: &mut Rig, backlog: &Backlog) -> Result<()> {
    rig.block_sink()?;
    rig.start()?;
    delete_segments(rig)?;
    backlog.assess(rig)?;
    rig.send(Traffic::of(500))?;
    rig.unblock_sink()?;
    account(rig).map(drop)
}

/// The agent still knows what is done, so a clean stop must repeat nothing.
fn checkpoint_while_running(rig: &mut Rig, harm: CheckpointHarm) -> Result<()> {
    rig.block_sink()?;
    rig.start()?;
    harm(&checkpoint(rig), &mut rig.rng)?;
    rig.unblock_sink()?;
    rig.drain()?;
    rig.stop()
}
