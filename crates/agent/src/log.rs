//! The agent's log, on standard error. A line is written before its caller goes on, unless the
//! reader has stalled: then lines wait in a bounded queue, and the agent keeps running.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context;

use crate::config::Severity;
use crate::lock::lock;

const STALL: Duration = Duration::from_secs(1);
const MAX_QUEUED_LINES: usize = 4096;

struct Queue {
    /// The first stays until it has been written.
    lines: VecDeque<Vec<u8>>,
    written: u64,
    dropped: u64,
    stalled: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { lines: VecDeque::new(), written: 0, dropped: 0, stalled: false });
static CHANGED: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    lock(&QUEUE)
}

fn wait_while(condition: impl FnMut(&mut Queue) -> bool) -> MutexGuard<'static, Queue> {
    CHANGED.wait_while(queue(), condition).unwrap_or_else(PoisonError::into_inner)
}

struct Line;

impl Write for Line {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        if queue.lines.len() == MAX_QUEUED_LINES {
            queue.dropped += 1;
            return Ok(line.len());
        }
        queue.lines.push_back(line.to_vec());
        CHANGED.notify_all();
        let own = queue.written + queue.lines.len() as u64;
        let waited =
            CHANGED.wait_timeout_while(queue, STALL, |queue| !queue.stalled && queue.written < own);
        let (mut queue, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
        queue.stalled |= outcome.timed_out();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_lines() {
    loop {
        let line = std::mem::take(&mut wait_while(|queue| queue.lines.is_empty()).lines[0]);
        // A log on a full disk must not stop the agent either.
        let _ = io::stderr().write_all(&line);
        let mut queue = queue();
        queue.lines.pop_front();
        queue.written += 1;
        if let dropped @ 1.. = std::mem::take(&mut queue.dropped) {
            let message =
                format!("{dropped} log lines were dropped while the log was not being read");
            let json = serde_json::json!({"timestamp": jiff::Timestamp::now().to_string(), "level": "WARN", "message": message});
            let line = if IS_JSON.load(Relaxed) { json.to_string() } else { message };
            queue.lines.push_back((line + "\n").into());
        }
        queue.stalled &= !queue.lines.is_empty();
        CHANGED.notify_all();
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Text,
    /// One object on each line, with `timestamp`, `level` and `message`
    Json,
}

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// Starts the log, unless the program has set up its own.
pub(crate) fn start(format: Format) -> anyhow::Result<()> {
    std::thread::Builder::new()
        .name("log".into())
        .spawn(write_lines)
        .context("cannot start the log's thread")?;
    let log = tracing_subscriber::fmt().with_writer(|| Line).with_target(false);
    let _ = match format {
        Format::Text => log.try_init(),
        Format::Json => log.json().flatten_event(true).try_init(),
    };
    if format == Format::Json {
        IS_JSON.store(true, Relaxed);
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    }
    Ok(())
}

/// Writes text that is laid out for people as it is, unless every line must be JSON.
pub(crate) fn tell(severity: Severity, text: &str) {
    match severity {
        _ if !IS_JSON.load(Relaxed) => drop(writeln!(io::stderr(), "{text}")),
        Severity::Error => tracing::error!("{}", text.trim_end()),
        Severity::Warning => tracing::warn!("{}", text.trim_end()),
        Severity::Note => tracing::info!("{}", text.trim_end()),
    }
}

/// Waits, for however long, until all that has been logged is written.
pub(crate) fn wait_until_written() {
    let queue = queue();
    let end = queue.written + queue.lines.len() as u64;
    drop(queue);
    drop(wait_while(|queue| queue.written < end));
}
