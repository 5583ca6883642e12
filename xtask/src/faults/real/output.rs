//! Reads what `file_roll` wrote, in order, and each line once.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::faults::oracle::Oracle;

#[derive(Debug, Default)]
pub(super) struct Output {
    /// How far each file has been read.
    read: BTreeMap<PathBuf, u64>,
}

/// The sink's files, oldest first.
fn files(dir: &Path) -> Result<Vec<PathBuf>> {
    let mut files = BTreeMap::new();
    for entry in dir.is_dir().then(|| fs::read_dir(dir)).transpose()?.into_iter().flatten() {
        let path = entry?.path();
        let place = || {
            let (start, number) = path.file_name()?.to_str()?.split_once('-')?;
            Some((start.parse::<u64>().ok()?, number.parse::<u64>().ok()?))
        };
        files.insert(place().with_context(|| format!("{} is a stray", path.display()))?, path);
    }
    Ok(files.into_values().collect())
}

impl Output {
    /// Tells the oracle of all new whole lines. The sink must be idle or dead, since it takes
    /// back a write that fails.
    pub(super) fn collect(&mut self, dir: &Path, oracle: &Oracle) -> Result<()> {
        for path in files(dir)? {
            let read = self.read.entry(path.clone()).or_default();
            if fs::metadata(&path)?.len() != *read {
                let bytes = fs::read(&path)?;
                let new = bytes.get(*read as usize..);
                let new = new.with_context(|| format!("{} lost whole lines", path.display()))?;
                if let Some(end) = memchr::memrchr(b'\n', new) {
                    oracle.delivered(new[..end].split(|&byte| byte == b'\n'));
                    *read += end as u64 + 1;
                }
            }
        }
        Ok(())
    }

    /// Deletes all files but the newest, which may be open. They must have been collected.
    pub(super) fn discard(&mut self, dir: &Path) -> Result<()> {
        self.check_whole()?;
        for path in files(dir)?.iter().rev().skip(1) {
            self.read.remove(path);
            fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Fails if a file ends in half a line, or has lost a line that was counted as delivered.
    pub(super) fn check_whole(&self) -> Result<()> {
        for (path, &read) in &self.read {
            let length = fs::metadata(path).map_or(0, |file| file.len());
            ensure!(length == read, "{} has {length} bytes, and {read} of lines", path.display());
        }
        Ok(())
    }
}
