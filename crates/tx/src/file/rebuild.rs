//! Works out what waits and what is lost, from the checkpoint and the segment headers alone.

use queue_index::{Checkpoint, Index, Ranges, Run, Stored};
use wal_core::{Gap, Survey};

use super::{FileOptions, Loss, LossCause, Notice};
use crate::StorageError;

pub(super) struct Rebuilt {
    pub index: Index,
    /// Events in segments that are gone.
    pub losses: Vec<Loss>,
    /// Whether the checkpoint is missing or may be out of date.
    pub doubtful: bool,
    /// All that is worth telling, but the losses.
    pub notices: Vec<Notice>,
}

impl Rebuilt {
    /// Why the channel must not open. A drained directory may be taken off the list.
    pub(super) fn missing_directory(&self, survey: &Survey) -> Option<StorageError> {
        survey.missing_directory().filter(|error| {
            let unlisted =
                matches!(error, StorageError::DirectoryMissing { empty, .. } if empty.is_empty());
            !(unlisted && self.losses.is_empty())
        })
    }
}

pub(super) fn rebuild(options: &FileOptions, stored: &Stored, survey: &Survey) -> Rebuilt {
    let checkpoint = stored.checkpoint.as_ref();
    // It is synced at every roll, so it can be one segment behind and no more.
    let behind = |checkpoint: &Checkpoint| {
        survey.segments.iter().filter(|segment| segment.id() > checkpoint.log.synced.file).count()
            > 1
    };
    let doubtful = stored.unreadable_slots > 0 || checkpoint.is_none_or(behind);
    let done =
        checkpoint.map(|checkpoint| done_according_to(checkpoint, survey)).unwrap_or_default();

    let mut index = Index::new(options.capacity);
    for numbers in done.iter() {
        index.finish(numbers);
    }
    for segment in &survey.segments {
        let (start, count) = (segment.start(), segment.records().end - segment.records().start);
        index.add(Run { file: start.file, offset: start.offset, first: start.record, count });
    }
    let end = survey.end;
    index.add(Run { file: end.file, offset: end.offset, first: end.record, count: 0 });

    let loss = |gap: &Gap| {
        let lost = done.missing(gap.records.clone());
        Some(Loss {
            events: lost.iter().map(|numbers| numbers.end - numbers.start).sum(),
            numbers: lost.first()?.start..lost.last()?.end,
            possibly_delivered: doubtful,
            cause: LossCause::Missing(gap.files.clone()),
        })
    };
    let losses = survey.gaps.iter().filter_map(loss).collect();

    let mut notices: Vec<_> = survey.torn_tail.iter().cloned().map(Notice::TornTail).collect();
    notices.extend(survey.damaged_headers.iter().cloned().map(Notice::HeaderDamaged));
    notices.extend(survey.headless.iter().cloned().map(Notice::Headless));
    let (path, events) = (options.checkpoint_path(), index.counts().depth());
    match checkpoint {
        None if end.file > 0 => notices.push(Notice::Replaying { checkpoint: path, events }),
        Some(_) if stored.unreadable_slots > 0 => notices.push(Notice::CheckpointDamaged(path)),
        _ => {}
    }
    Rebuilt { index, losses, doubtful, notices }
}

/// A checkpoint that forgot ranges still knows which files were drained, so that a released
/// file is not taken for a lost one.
fn done_according_to(checkpoint: &Checkpoint, survey: &Survey) -> Ranges {
    let mut done = checkpoint.done.clone();
    if checkpoint.forgetful {
        let drained =
            survey.gaps.iter().filter(|gap| !checkpoint.live_files.overlaps(gap.files.clone()));
        for gap in drained {
            done.insert(gap.records.start..gap.records.end.min(checkpoint.log.synced.record));
        }
    }
    done
}
