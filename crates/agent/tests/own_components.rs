//! Another team's components. This program is both their agent and the test that runs it.

#[path = "../examples/custom.rs"]
mod custom;

use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use agent::{Delivery, Intake, Kind, Running, Sink, SinkSetup, Source};
use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// An error, then a panic, and then all is well.
fn stumble(tries: &AtomicU32) -> Result<()> {
    match tries.fetch_add(1, SeqCst) {
        0 => bail!("the first try fails"),
        1 => panic!("the second try panics"),
        _ => Ok(()),
    }
}

struct Shaky;

impl Source for Shaky {
    fn start(&self, intake: Intake) -> Result<Running> {
        static TRIES: AtomicU32 = AtomicU32::new(0);
        Ok(Box::pin(async move {
            stumble(&TRIES)?;
            Ok(intake.put(["at last"].into_iter().collect()).await?.acknowledged().await?)
        }))
    }
}

impl Sink for Shaky {
    fn send(&mut self, delivery: Delivery) -> Result<()> {
        static TRIES: AtomicU32 = AtomicU32::new(0);
        static FORGOTTEN: AtomicU32 = AtomicU32::new(0);
        if FORGOTTEN.fetch_add(1, SeqCst) < 2 {
            return Ok(());
        }
        stumble(&TRIES)?;
        delivery.events().for_each(|event| println!("{}", event.body().escape_ascii()));
        delivery.delivered();
        Ok(())
    }
}

const SHAKY: &str = "a.sources = r\na.channels = c\na.sinks = k\na.channels.c.type = memory\n\
    a.sources.r.type = shaky\na.sources.r.channels = c\na.sinks.k.type = shaky\na.sinks.k.channel = c\n";

/// Runs an agent until it has printed these lines, and gives its log.
fn expect(program: &str, configuration: &str, lines: &[&str]) -> Result<String> {
    let dir = tempfile::tempdir()?;
    std::fs::write(dir.path().join("a.conf"), configuration)?;
    let mut command = Command::new("timeout");
    command.arg("120").arg(std::env::current_exe()?).args(["agent", "-f", "a.conf"]);
    command.env("OWN_AGENT", program).current_dir(&dir);
    let mut agent = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(agent.stdout.take().context("no pipe")?).lines();
    let printed = output.by_ref().take(lines.len()).collect::<Result<Vec<_>, _>>()?;
    kill_process(Pid::from_child(&agent), Signal::TERM)?;
    let log = String::from_utf8(agent.wait_with_output()?.stderr)?;
    ensure!(printed == lines, "it printed {printed:?}\n{log}");
    Ok(log)
}

fn test() -> Result<()> {
    expect("custom", include_str!("../examples/custom.properties"), &["7 beat", "8 beat"])?;
    let log = expect("shaky", SHAKY, &["at last"])?;
    for part in [
        "source r: has stopped: the first try fails",
        "source r: has stopped: it panicked",
        "sink k: it did not deliver its batch, and gave no error",
    ] {
        ensure!(log.contains(part), "the log lacks `{part}`:\n{log}");
    }
    Ok(())
}

fn main() -> Result<ExitCode> {
    Ok(match std::env::var("OWN_AGENT").as_deref() {
        Ok("custom") => custom::main(),
        Ok(_) => agent::main(
            &custom::registry()
                .with_source(Kind::new("shaky", "Stumbles.", |_| Shaky))
                .with_sink(Kind::new("shaky", "Stumbles.", |_| SinkSetup::new(|| Ok(Shaky)))),
        ),
        Err(_) => test().map(|()| ExitCode::SUCCESS)?,
    })
}
