//! Changes to names and small files that survive a power loss.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::lock::lock;

/// Directories whose names this process has synced. Forgetting one only costs a sync.
static SYNCED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
const MAX_SYNCED: usize = 1024;

/// Syncs a file or a directory.
pub(crate) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Syncs the name of a file or directory, or its absence.
pub(crate) fn sync_name(path: &Path) -> io::Result<()> {
    sync(path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new(".")))
}

/// Creates a directory and syncs the whole way to it, since a process that made part of that way
/// may have been killed before its sync.
pub(crate) fn create_directory(dir: &Path) -> io::Result<()> {
    let dir = std::path::absolute(Path::new(".").join(dir))?;
    let steps = dir.ancestors().filter(|step| step.file_name().is_some());
    let steps: Vec<_> = steps.map(|step| (step, step.exists())).collect();
    for (step, _) in steps.iter().filter(|(_, existed)| !existed) {
        lock(&SYNCED).remove(*step);
    }
    fs::create_dir_all(&dir)?;
    for (step, existed) in steps.into_iter().filter(|(step, _)| !lock(&SYNCED).contains(*step)) {
        match sync_name(step) {
            Err(error) if existed && is_not_ours(&error) => {}
            outcome => outcome?,
        }
        let mut synced = lock(&SYNCED);
        if synced.len() == MAX_SYNCED {
            synced.clear();
        }
        synced.insert(step.to_owned());
    }
    Ok(())
}

/// An ancestor that we may not read, or that cannot sync, holds nothing of ours.
fn is_not_ours(error: &io::Error) -> bool {
    use ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem, Unsupported};
    matches!(error.kind(), InvalidInput | PermissionDenied | ReadOnlyFilesystem | Unsupported)
}

/// Gives a file new content, so that a crash leaves either that or the old.
pub(crate) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let temporary = path.with_added_extension("tmp");
    let mut file = File::create(&temporary)?;
    file.write_all(content).and_then(|()| file.sync_data())?;
    fs::rename(&temporary, path)?;
    sync_name(path)
}

/// Takes "not found" for success.
pub(crate) fn unless_absent(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
