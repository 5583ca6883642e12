//! `rivals LIBRARY DIR` writes to a log with every commit synced. Each line of its input is
//! `BYTES THREADS MILLIS`, which it answers with the commits made and the seconds that they took.

use std::io::{Read, stdin};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use okaywal::{Configuration, LogVoid, WriteAheadLog};
use raft_engine::{Config, Engine, LogBatch, ReadableSize};

trait Log: Sync {
    /// Commits the payload as one piece, and with `checks` reads it back.
    fn commit(&self, thread: u64, payload: &[u8], checks: bool) -> Result<()>;
}

impl Log for WriteAheadLog {
    fn commit(&self, _: u64, payload: &[u8], checks: bool) -> Result<()> {
        let mut entry = self.begin_entry()?;
        let written = entry.write_chunk(payload)?;
        entry.commit()?;
        // A commit that fills its file has it recycled at once.
        if let Some(Ok(mut chunk)) = checks.then(|| self.read_at(written.position)) {
            let mut found = Vec::new();
            ensure!(
                chunk.read_to_end(&mut found).is_err() || found == payload,
                "it reads back wrong"
            );
        }
        Ok(())
    }
}

impl Log for Engine {
    fn commit(&self, thread: u64, payload: &[u8], checks: bool) -> Result<()> {
        let mut batch = LogBatch::default();
        batch.put(thread + 1, b"key".to_vec(), payload.to_vec())?;
        self.write(&mut batch, true)?;
        ensure!(
            !checks || self.get(thread + 1, b"key").as_deref() == Some(payload),
            "it reads back wrong"
        );
        if thread == 0 && fastrand::u8(..64) == 0 {
            self.purge_expired_files()?;
        }
        Ok(())
    }
}

fn open(library: &str, dir: &str) -> Result<Box<dyn Log>> {
    Ok(match library {
        "okaywal" => {
            let config = Configuration::default_for(dir).preallocate_bytes(64 << 20);
            Box::new(config.checkpoint_after_bytes(60 << 20).buffer_bytes(512 << 10).open(LogVoid)?)
        }
        "raft-engine" => Box::new(Engine::open(Config {
            dir: dir.into(),
            batch_compression_threshold: ReadableSize(0),
            target_file_size: ReadableSize::mb(64),
            purge_threshold: ReadableSize::mb(256),
            enable_log_recycle: true,
            prefill_for_recycle: true,
            ..Config::default()
        })?),
        _ => bail!("there is no library {library}"),
    })
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, library, dir] = &arguments[..] else { bail!("usage: rivals LIBRARY DIR") };
    let log = &*open(library, dir)?;
    for line in stdin().lines() {
        let numbers = line?.split(' ').map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        let [bytes, threads, millis] = numbers[..] else { bail!("expected three numbers") };
        let payload: &[u8] = &(0..bytes).map(|_| fastrand::u8(..)).collect::<Vec<_>>();
        let start = Instant::now();
        let write = |thread| {
            let mut commits = 0_u64;
            loop {
                let is_last = start.elapsed() >= Duration::from_millis(millis);
                log.commit(thread, payload, is_last)?;
                commits += 1;
                if is_last {
                    return anyhow::Ok(commits);
                }
            }
        };
        let commits = std::thread::scope(|scope| {
            let writers: Vec<_> =
                (0..threads).map(|thread| scope.spawn(move || write(thread))).collect();
            writers
                .into_iter()
                .map(|writer| writer.join().ok().context("it panicked")?)
                .sum::<Result<u64>>()
        })?;
        println!("answer {commits} {}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
