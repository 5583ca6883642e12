//! The kinds of channel, scaled down so that a short run rolls, recycles and spills.

use std::time::Duration;

use hybrid::{Ack, Drain, HybridChannel, HybridOptions};
use tx::{Channel, Durability, FileChannel, MemoryChannel, MemoryOptions, StorageError};

use crate::faults::oracle::Contract;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::faults) enum Kind {
    Memory,
    File,
    FileInterval,
    Hybrid,
    AckMemory,
    LiveFirst,
    NoMemory,
}

impl Kind {
    pub(in crate::faults) const ALL: [Self; 7] = {
        use Kind::*;
        [Memory, File, FileInterval, Hybrid, AckMemory, LiveFirst, NoMemory]
    };
    pub(super) const ON_DISK: &[Self] = Self::ALL.split_at(1).1;

    pub(in crate::faults) fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::File => "file",
            Self::FileInterval => "file-interval",
            Self::Hybrid => "hybrid",
            Self::AckMemory => "hybrid-ack-memory",
            Self::LiveFirst => "hybrid-live-first",
            Self::NoMemory => "hybrid-no-memory",
        }
    }

    pub(super) fn is_hybrid(self) -> bool {
        !matches!(self, Self::Memory | Self::File | Self::FileInterval)
    }

    /// The other kinds take what they need from a hybrid's options.
    pub(super) fn options(self) -> HybridOptions {
        let mut options = HybridOptions::new("/a/data");
        options.file.checkpoint_dir = "/a/checkpoint".into();
        options.file.segment_bytes = 16 << 10;
        options.file.lease_timeout = Duration::from_secs(10);
        options.memory_capacity = if self.is_hybrid() && self != Self::NoMemory { 12 } else { 0 };
        match self {
            Self::FileInterval => {
                options.file.durability = Durability::Interval(Duration::from_millis(500));
            }
            Self::AckMemory => options.ack = Ack::Memory,
            Self::LiveFirst => options.drain = Drain::LiveFirst { threshold: 2, backlog_share: 20 },
            _ => {}
        }
        options
    }

    pub(super) fn open(self, options: &HybridOptions) -> Result<Box<dyn Channel>, StorageError> {
        Ok(match self {
            Self::Memory => {
                let (file, mut memory) = (&options.file, MemoryOptions::default());
                (memory.capacity, memory.byte_capacity) = (file.capacity, options.byte_capacity);
                memory.lease_timeout = file.lease_timeout;
                memory.environment = file.environment.clone();
                Box::new(MemoryChannel::new(&memory)?)
            }
            Self::File | Self::FileInterval => Box::new(FileChannel::open(&options.file)?),
            _ => Box::new(HybridChannel::open(options)?),
        })
    }

    pub(super) fn contract(self, options: &HybridOptions) -> Contract {
        let unsynced_puts = match options.file.durability {
            Durability::Interval(interval) => Some(interval),
            _ => None,
        };
        let in_memory = match self {
            Self::Memory => Some(Duration::MAX),
            Self::AckMemory => Some(options.spill_after),
            _ => None,
        };
        let commits = Some(options.file.ack_sync_interval);
        Contract {
            hops_repeat: false,
            in_memory,
            unsynced_puts,
            unsynced_commits: commits.filter(|time| !time.is_zero() && self != Self::Memory),
            delivers_early: self != Self::File || unsynced_puts.is_some(),
            unordered: self == Self::LiveFirst,
            sink_holds: 0,
        }
    }
}
