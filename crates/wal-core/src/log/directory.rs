//! One data directory: joining it to the log, and creating files in it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::format::{Header, Name, member_name, segment_name};
use crate::fs::{Access, Lock};
use crate::{Error, LogId, Options};

#[derive(Debug)]
pub(crate) struct Directory {
    pub(super) path: PathBuf,
    lock: Option<Lock>,
    pub(super) joined: bool,
}

impl Directory {
    pub(crate) fn new(path: PathBuf, lock: Option<Lock>) -> Self {
        Self { path, lock, joined: false }
    }

    /// Creates, locks and marks the directory as needed, and syncs its entries. The marker
    /// tells a directory that has been emptied of segments from one that is not mounted.
    pub(crate) fn join(&mut self, options: &Options, log: LogId) -> Result<(), Error> {
        let disk = &options.environment.disk;
        let marker = self.path.join(member_name(log));
        if disk.open_if_present(&marker, Access::Read)?.is_none() {
            disk.ensure_dir(&self.path)?;
            if self.lock.is_none() {
                self.lock = disk.lock(&self.path)?;
                // It was absent when the log was surveyed; another log may have come since.
                let names = disk.list(&self.path)?.unwrap_or_default();
                if names.iter().any(|name| Name::parse(name).is_some()) {
                    return Err(Error::Locked { path: self.path.clone() });
                }
            }
            disk.open(&marker, Access::Create)?;
        }
        disk.sync_dir(&self.path)?;
        self.joined = true;
        Ok(())
    }

    /// The lowest segment name not in use.
    pub(super) fn vacant_path(&self, options: &Options) -> Result<PathBuf, Error> {
        let names = options.environment.disk.list(&self.path)?.unwrap_or_default();
        let taken: BTreeSet<u32> = (names.iter().filter_map(|name| Name::parse(name)))
            .filter_map(|name| if let Name::Segment(place) = name { Some(place) } else { None })
            .collect();
        let place = (1..u32::MAX).find(|place| !taken.contains(place)).unwrap_or(u32::MAX);
        Ok(self.path.join(segment_name(place)))
    }

    /// Creates a durable spare, leaving nothing behind if that fails.
    pub(super) fn create_spare(
        &self,
        options: &Options,
        header: &Header,
    ) -> Result<PathBuf, Error> {
        let disk = &options.environment.disk;
        let path = self.vacant_path(options)?;
        let file = disk.open(&path, Access::Create)?;
        let created = (file.allocate(header.size))
            .and_then(|()| header.write(&file))
            .and_then(|()| file.sync())
            .and_then(|()| disk.sync_dir(&self.path));
        if created.is_err() {
            // If this fails too, the next opening clears the file away.
            let _ = disk.remove(&path);
        }
        created.map(|()| path)
    }
}
