//! Keeps space a segment ahead of the writer: recycles, creates and deletes files, off the
//! commit path.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::flush::AVOID_FAILED_DIRECTORY;
use super::state::State;
use super::{Change, Shared};
use crate::format::Header;
use crate::fs::Access;
use crate::segment::Place;
use crate::task::earliest;
use crate::{Error, Options, Position, Segment, Shortage};

/// The files that a log keeps whatever its limits say: one to write and one to roll into.
pub(super) const MIN_FILES: usize = 2;
/// Spares kept beyond what reservations need.
const IDLE_SPARES: usize = 2;
/// Nothing announces that another program has freed space, so a waiting writer looks this often.
const RETRY_GROWTH: Duration = Duration::from_millis(100);
const RETRY_DELETE: Duration = Duration::from_secs(1);

impl State {
    fn fits_without(&self, extra: u64, leave_out: impl Fn(usize) -> bool) -> bool {
        let rooms = self.spare_rooms().enumerate().filter(|&(index, _)| !leave_out(index));
        self.reserved.fit(extra, self.active_room, rooms.map(|(_, room)| room))
    }

    fn count_file(&mut self, place: Place) -> Place {
        self.files += 1;
        self.file_bytes += place.size;
        self.paths.insert(place.path.clone());
        place
    }

    fn files_of_size(&self, size: u64) -> usize {
        let segments = self.segments.values().chain(&self.released);
        let places = segments.map(|segment| &segment.place).chain(&self.spares);
        places.filter(|place| place.size == size && !place.suspect).count()
    }

    /// Whether all that is reserved, and `extra`, fits with a spare left over.
    pub(super) fn is_a_segment_ahead(&self, extra: u64) -> bool {
        !self.spares.is_empty() && self.fits_without(extra, |index| index == 0)
    }

    fn has_many_spares(&self) -> bool {
        self.spares.len() > IDLE_SPARES
            && self.fits_without(self.wanted, |index| index <= IDLE_SPARES)
    }

    /// Whether a file is left from other settings, and the log can do without it.
    fn has_outgrown(&self, place: &Place, options: &Options) -> bool {
        let over_limit = self.file_bytes > options.max_bytes;
        let can_spare_one = self.files - self.trash.len() > MIN_FILES;
        match place.size == options.segment_bytes {
            true => over_limit && can_spare_one,
            false => {
                // Small files must not use up the limit that a full-sized one needs.
                let in_the_way =
                    self.file_bytes + options.segment_bytes > options.max_bytes && can_spare_one;
                over_limit || in_the_way || self.files_of_size(options.segment_bytes) >= MIN_FILES
            }
        }
    }

    /// A spare to delete: outgrown or one too many, and not needed by any reservation.
    pub(super) fn surplus_spare(&self, options: &Options) -> Option<usize> {
        let unwanted = |place| self.has_outgrown(place, options);
        (0..self.spares.len())
            .find(|&index| unwanted(&self.spares[index]) && self.fits_without(0, |i| i == index))
            .or_else(|| self.has_many_spares().then_some(0))
    }

    fn should_grow(&self, options: &Options, wanted: u64) -> bool {
        let resizing = self.spares.iter().any(|spare| spare.size != options.segment_bytes)
            && self.files_of_size(options.segment_bytes) < MIN_FILES;
        self.files < MIN_FILES || resizing || !self.is_a_segment_ahead(wanted)
    }
}

impl Shared {
    /// Does one job, and returns when to come back.
    pub(super) fn allocate_step(&self) -> Option<Instant> {
        let scheduler = &self.options.environment.scheduler;
        let tidied = self.tidy_step();
        // A writer that still waits is woken after this step, and asks again.
        let wanted = std::mem::take(&mut self.state.lock().wanted);
        // If it has given up, the spares that were kept for it must still go.
        let retry = (tidied.is_err() || wanted > 0).then(|| scheduler.after(RETRY_DELETE));
        let tidied = tidied.map_err(|error| (self.observer)(Change::Trouble(error)));
        let changed = tidied == Ok(true) || self.grow_step(wanted);
        let (measured, next_measure) = self.measure_step();
        self.state.lock().announce_room();
        // Waking writers for nothing would spin with one that reserves, which rings the
        // allocator, and then lets go because it lacks something else.
        if wanted > 0 || changed || measured {
            (self.observer)(Change::Room);
        }
        if changed { Some(scheduler.now()) } else { earliest(retry, next_measure) }
    }

    /// Gets the files that every log keeps.
    pub(super) fn claim_files(&self) -> Result<(), Error> {
        while self.tidy_step()? {}
        while self.state.lock().files < MIN_FILES {
            self.grow().map_err(Error::NoRoom)?;
        }
        Ok(())
    }

    /// Recycles or deletes one file. Returns whether there was one.
    pub(super) fn tidy_step(&self) -> Result<bool, Error> {
        let mut state = self.state.lock();
        if let Some(segment) = state.released.front().cloned() {
            let released_below = state.released_below(segment.records().end);
            drop(state);
            self.retire(segment, released_below);
            return Ok(true);
        }
        if let Some(place) = state.surplus_spare(&self.options).and_then(|i| state.spares.remove(i))
        {
            state.trash.push_front(place);
        }
        let Some(place) = state.trash.front().cloned() else { return Ok(false) };
        drop(state);

        let removed = match place.headless {
            true => crate::aside::remove_headless(&self.options, &place.path),
            false => self.options.environment.disk.remove(&place.path),
        };
        let mut state = self.state.lock();
        state.trash.pop_front();
        if let Err(error) = removed {
            state.trash.push_back(place);
            return Err(error);
        }
        state.paths.remove(&place.path);
        state.files -= 1;
        state.file_bytes -= place.size;
        state.stunted = None;
        Ok(true)
    }

    /// Marks a released segment as spare, so that no recovery replays it.
    fn retire(&self, segment: Segment, released_below: u64) {
        let Segment { place, header, end } = segment;
        let header = Header { retired_at: Some(end.record), released_below, ..header };
        let marked =
            (self.options.environment.disk.open(&place.path, Access::Write)).and_then(|file| {
                // A file that someone has cut no longer has the space that a spare promises.
                let whole = file.size()? == place.size;
                if whole {
                    header.write(&file)?;
                    file.sync()?;
                }
                Ok(whole)
            });
        let mut state = self.state.lock();
        state.released.pop_front();
        match marked {
            Ok(true) if !state.has_outgrown(&place, &self.options) => state.spares.push_back(place),
            Ok(_) => state.trash.push_back(place),
            Err(error) => {
                state.trash.push_back(place);
                drop(state);
                (self.observer)(Change::Trouble(error));
            }
        }
    }

    /// Returns whether it added a file.
    fn grow_step(&self, wanted: u64) -> bool {
        let scheduler = &self.options.environment.scheduler;
        {
            let state = self.state.lock();
            let grow = state.should_grow(&self.options, wanted);
            let resting = state.stunted.as_ref().is_some_and(|(_, until)| scheduler.now() < *until);
            if !grow || resting {
                return false;
            }
        }
        let shortage = self.grow().err();
        let mut state = self.state.lock();
        state.stunted = shortage.map(|why| (why, scheduler.after(RETRY_GROWTH)));
        if state.stunted.is_none() {
            return true;
        }
        if wanted > 0 && self.seal_only_file(&mut state) {
            let sealed_below = state.sealed_below;
            drop(state);
            (self.observer)(Change::Sealed { below: sealed_below });
        }
        false
    }

    /// A log that is down to one file and cannot get another has nothing to roll into. Sealing
    /// the file lets it be released and reused once it is drained.
    fn seal_only_file(&self, state: &mut State) -> bool {
        let idle = state.queue.is_empty() && state.reserved.is_empty();
        let stuck = idle && state.files == 1 && state.segments.contains_key(&state.sealed_below);
        match &mut state.writer {
            Some(writer) if stuck && writer.next_sync.is_none() => writer.file = None,
            _ => return false,
        }
        state.active_room = 0;
        state.sealed_below = state.next_file;
        true
    }

    /// Adds a spare in the healthy directory with the most room.
    fn grow(&self) -> Result<(), Shortage> {
        let Options { segment_bytes: size, max_bytes, environment, .. } = &self.options;
        let (essential, avoid_until) = {
            let state = self.state.lock();
            let essential = state.files - state.trash.len() < MIN_FILES;
            if state.file_bytes + size > *max_bytes && state.files >= MIN_FILES {
                return Err(Shortage::ByteLimit { limit: *max_bytes });
            }
            (essential, state.avoid_until.clone())
        };
        let needed = size.saturating_add(if essential { 0 } else { self.options.min_free_bytes });
        let now = environment.scheduler.now();

        let mut directories = self.directories.lock();
        let mut shortage = None;
        let mut candidates = Vec::new();
        for (index, directory) in directories.iter_mut().enumerate() {
            let joined =
                if directory.joined { Ok(()) } else { directory.join(&self.options, self.id) };
            let avoided = avoid_until[index].is_some_and(|until| now < until);
            match joined.and_then(|()| environment.disk.free_bytes(&directory.path)) {
                Ok(free) => candidates.push((avoided, Reverse(free), index)),
                Err(error) => shortage = Some(Shortage::Failed(error.into())),
            }
        }
        let in_use = directories.iter().filter(|directory| directory.joined).count() as u32;
        self.state.lock().directories_in_use = in_use;
        candidates.sort();

        for (_, Reverse(free), index) in candidates {
            let directory = &mut directories[index];
            if let Some((path, error)) = &directory.unfinished
                && self.state.lock().paths.contains(path)
            {
                // Each attempt would leave another file that cannot be deleted.
                shortage = Some(Shortage::Failed(error.clone().into()));
                continue;
            }
            directory.unfinished = None;
            if free < needed {
                shortage.get_or_insert(Shortage::DiskFull {
                    path: directory.path.clone(),
                    free,
                    needed,
                });
                continue;
            }
            let is_known = |path: &PathBuf| self.state.lock().paths.contains(path);
            let created =
                directory.create_spare(&self.options, &self.unused_header(in_use), is_known);
            let place = |path, suspect| Place {
                path,
                size: *size,
                directory: index,
                suspect,
                headless: false,
            };
            let mut state = self.state.lock();
            match created {
                Ok(path) => {
                    let place = state.count_file(place(path, false));
                    state.spares.push_back(place);
                    return Ok(());
                }
                Err((error, remains)) => {
                    state.avoid_until[index] = Some(now + AVOID_FAILED_DIRECTORY);
                    shortage = Some(Shortage::Failed(error.clone().into()));
                    if let Some(path) = remains {
                        directory.unfinished = Some((path.clone(), error));
                        let place = state.count_file(place(path, true));
                        state.trash.push_back(place);
                        self.allocator.ring_by(now + RETRY_DELETE);
                        break;
                    }
                }
            }
        }
        Err(shortage.unwrap_or(Shortage::Growing))
    }

    fn unused_header(&self, directories: u32) -> Header {
        Header {
            log: self.id,
            file: 0,
            salt: 0,
            size: self.options.segment_bytes,
            first_record: 0,
            previous: Position::default(),
            released_below: self.state.lock().released_below(0),
            retired_at: Some(0),
            content_tag: self.options.content_tag,
            directories,
        }
    }
}
