//! The seam through which all file access goes.

mod disk;
mod os;

use std::ffi::OsString;
use std::fmt::Debug;
use std::io::{self, IoSlice};
use std::path::Path;

#[doc(hidden)]
pub use disk::{Disk, Handle};
pub use os::OsFileSystem;

/// How to open a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Read an existing file.
    Read,
    /// Read and overwrite an existing file.
    Write,
    /// Create a file that must not exist yet, readable by its owner alone.
    Create,
}

/// Holds a lock until it is dropped.
pub type Lock = Box<dyn Debug + Send + Sync>;

/// A file system. Any call may fail with `Interrupted`, and is then repeated.
#[expect(clippy::missing_errors_doc, reason = "every call returns the system's own error")]
pub trait FileSystem: Debug + Send + Sync {
    /// Opens or creates a file.
    fn open(&self, path: &Path, access: Access) -> io::Result<Box<dyn File>>;
    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Creates one directory, whose parent exists.
    fn create_dir(&self, path: &Path) -> io::Result<()>;
    /// The names in a directory, in any order.
    fn list(&self, path: &Path) -> io::Result<Vec<OsString>>;
    /// Makes a directory's entries durable.
    fn sync_dir(&self, path: &Path) -> io::Result<()>;
    /// The bytes that this process may still allocate under a directory.
    fn free_bytes(&self, path: &Path) -> io::Result<u64>;
    /// Locks an existing file or directory, or fails at once with `WouldBlock`.
    fn lock(&self, path: &Path) -> io::Result<Lock>;
}

/// An open file. Reads and writes may be short.
#[expect(clippy::missing_errors_doc, reason = "every call returns the system's own error")]
pub trait File: Debug + Send + Sync {
    /// Reads at an offset; 0 means the end of the file.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    /// Writes the buffers one after another, from an offset.
    fn write_at(&self, buffers: &[IoSlice<'_>], offset: u64) -> io::Result<usize>;
    /// Makes the file's content and size durable. Fails if the file has been deleted, and once
    /// after someone has cut it short.
    fn sync(&self) -> io::Result<()>;
    /// Claims disk space for the first `bytes` bytes, extending the file with zeros.
    fn allocate(&self, bytes: u64) -> io::Result<()>;
    /// The file's size in bytes.
    fn size(&self) -> io::Result<u64>;
}
