use std::ffi::OsString;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, IoSlice};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::{Access, File, FileSystem, Lock};

/// The operating system's file system.
#[derive(Clone, Copy, Debug, Default)]
pub struct OsFileSystem;

impl FileSystem for OsFileSystem {
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn File>> {
        let file = OpenOptions::new()
            .read(true)
            .write(access != Access::Read)
            .create_new(access == Access::Create)
            .mode(0o600)
            .open(path)?;
        Ok(Box::new(OsFile(file)))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn create_dir(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().mode(0o755).create(path)
    }

    fn list(&self, path: &Path) -> io::Result<Vec<OsString>> {
        fs::read_dir(path)?.map(|entry| Ok(entry?.file_name())).collect()
    }

    fn sync_dir(&self, path: &Path) -> io::Result<()> {
        fs::File::open(path)?.sync_all()
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        fs2::available_space(path)
    }

    // Locking the directory itself needs no new inode, so it works on a full disk.
    fn lock(&self, path: &Path) -> io::Result<Lock> {
        let file = fs::File::open(path)?;
        fs2::FileExt::try_lock_exclusive(&file)?;
        Ok(Box::new(OsLock(file)))
    }
}

#[derive(Debug)]
struct OsLock(fs::File);

impl Drop for OsLock {
    // Closing is not enough: a child between fork and exec shares the descriptor.
    fn drop(&mut self) {
        let _ = fs2::FileExt::unlock(&self.0);
    }
}

#[derive(Debug)]
struct OsFile(fs::File);

impl OsFile {
    fn extend_with_zeros(&self, bytes: u64) -> io::Result<()> {
        let zeros = vec![0; 1 << 20];
        let mut offset = self.size()?;
        while offset < bytes {
            let length = (bytes - offset).min(zeros.len() as u64);
            self.0.write_all_at(&zeros[..length as usize], offset)?;
            offset += length;
        }
        Ok(())
    }

    // Asking for times as well would make the next write update them, at a cost to its sync.
    fn links(&self) -> io::Result<u64> {
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{AtFlags, StatxFlags, statx};
            if let Ok(status) = statx(&self.0, "", AtFlags::EMPTY_PATH, StatxFlags::NLINK) {
                return Ok(status.stx_nlink.into());
            }
        }
        Ok(self.0.metadata()?.nlink())
    }
}

impl File for OsFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.0.read_at(buffer, offset)
    }

    fn write_at(&self, buffers: &[IoSlice<'_>], offset: u64) -> io::Result<usize> {
        Ok(rustix::io::pwritev(&self.0, buffers, offset)?)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()?;
        // Syncing a file that someone deleted succeeds, and saves nothing.
        match self.links()? {
            0 => Err(io::Error::new(io::ErrorKind::NotFound, "the file was deleted while in use")),
            _ => Ok(()),
        }
    }

    fn allocate(&self, bytes: u64) -> io::Result<()> {
        match rustix::fs::fallocate(&self.0, FallocateFlags::empty(), 0, bytes) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => self.extend_with_zeros(bytes),
            result => Ok(result?),
        }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.len())
    }
}
