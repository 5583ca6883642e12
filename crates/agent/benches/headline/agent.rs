//! The binary: how fast it comes back with a backlog, and how fast one event passes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tx::{Channel, FileChannel, FileOptions};

use crate::{BATCH, BODY_BYTES, Events, PATIENCE, scratch, spread};

const CONFIG: &str = "a.sources = r\na.channels = c\na.sources.r.type = netcat\na.sources.r.channels = c
a.sources.r.bind = 127.0.0.1\na.sources.r.port = 0\na.channels.c.checkpointDir = data\na.channels.c.dataDirs = data\n";
const SINK: &str = "a.sinks = k\na.sinks.k.type = file_roll\na.sinks.k.channel = c\na.sinks.k.sink.directory = out\n";

/// Killed with SIGKILL when dropped.
struct Agent {
    child: Child,
    log: Lines<BufReader<ChildStderr>>,
}

impl Agent {
    fn spawn(dir: &Path) -> anyhow::Result<Self> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_penstock"));
        let mut child = command
            .args(["agent", "-f", "a.conf"])
            .current_dir(dir)
            .stderr(Stdio::piped())
            .spawn()?;
        Ok(Self {
            log: BufReader::new(child.stderr.take().context("it has no log")?).lines(),
            child,
        })
    }

    /// What follows these words in its log.
    fn says(&mut self, words: &str) -> anyhow::Result<String> {
        let found = self.log.find_map(|line| Some(line.ok()?.split_once(words)?.1.to_owned()));
        found.with_context(|| format!("the agent never said {words:?}"))
    }

    fn connect(&mut self) -> anyhow::Result<TcpStream> {
        let stream = TcpStream::connect(self.says("listening on ")?)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(stream)
    }

    fn peak_mebibytes(&self) -> anyhow::Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let peak = status.split_once("VmHWM:").and_then(|(_, rest)| rest.split_whitespace().next());
        Ok(peak.context("the kernel gives no peak")?.parse::<f64>()? / 1024.0)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn send(stream: &mut TcpStream) -> std::io::Result<()> {
    stream.write_all(&[&[b'x'; BODY_BYTES][..], b"\n"].concat())
}

fn expect_ok(stream: &mut TcpStream) -> anyhow::Result<()> {
    let mut reply = [0; 3];
    stream.read_exact(&mut reply)?;
    ensure!(&reply == b"OK\n", "the line was refused");
    Ok(())
}

fn drop_from_cache(dir: &Path) -> anyhow::Result<()> {
    for entry in dir.read_dir()? {
        let file = File::open(entry?.path())?;
        file.sync_data()?;
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
    }
    Ok(())
}

pub(crate) fn restart(full: bool) -> anyhow::Result<()> {
    let (backlogs, rounds) =
        if full { (&[1_000_000, 10_000_000][..], 7) } else { (&[2000][..], 1) };
    let (dir, mut events, mut waiting) = (scratch()?, Events::new(), 0);
    fs::write(dir.path().join("a.conf"), format!("{CONFIG}a.channels.c.type = hybrid"))?;
    let mut options = FileOptions::new(dir.path().join("data"));
    options.capacity = u64::MAX;
    for &backlog in backlogs {
        let channel = FileChannel::open(&options)?;
        while waiting < backlog {
            channel.put(events.batch(), PATIENCE)?;
            waiting += BATCH;
        }
        channel.close()?;
        for cache in ["warm", "cold"] {
            let (mut times, mut peaks) = (Vec::new(), Vec::new());
            for _ in 0..=rounds {
                if cache == "cold" {
                    drop_from_cache(&options.checkpoint_dir)?;
                }
                let start = Instant::now();
                let mut agent = Agent::spawn(dir.path())?;
                ensure!(
                    agent.says("channel c: ")? == format!("{waiting} events wait"),
                    "the backlog changed"
                );
                let mut stream = agent.connect()?;
                send(&mut stream)?;
                expect_ok(&mut stream)?;
                times.push(start.elapsed().as_secs_f64() * 1e3);
                peaks.push(agent.peak_mebibytes()?);
                waiting += 1;
            }
            // The first start may have followed a clean stop; the others follow a kill.
            let (times, peaks) = (spread(times.split_off(1), 0), spread(peaks.split_off(1), 1));
            println!(
                "restart with {backlog} events, {cache} cache: first put in {times} ms, {peaks} MiB"
            );
        }
    }
    Ok(())
}

pub(crate) fn latency(full: bool) -> anyhow::Result<()> {
    let (probes, idle) = if full { (101, Duration::from_millis(100)) } else { (2, Duration::ZERO) };
    for kind in ["hybrid", "file"] {
        let dir = scratch()?;
        fs::write(dir.path().join("a.conf"), format!("{CONFIG}{SINK}a.channels.c.type = {kind}"))?;
        let mut agent = Agent::spawn(dir.path())?;
        let mut stream = agent.connect()?;
        let written = || -> u64 {
            let files = dir.path().join("out").read_dir().into_iter().flatten().flatten();
            files.filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum()
        };
        let mut times = Vec::new();
        for probe in 1..=probes {
            std::thread::sleep(idle);
            let start = Instant::now();
            send(&mut stream)?;
            expect_ok(&mut stream)?;
            while written() < probe * (BODY_BYTES as u64 + 1) {
                ensure!(start.elapsed() < PATIENCE, "the line never reached the sink");
                std::thread::yield_now();
            }
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
        println!(
            "one line through an idle {kind} channel, answered and in the sink's file: {} ms",
            spread(times, 2)
        );
    }
    Ok(())
}
