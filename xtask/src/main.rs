//! Penstock's automation, run as `cargo xtask`.

mod agent;
mod ci;
mod faults;
mod interop;

use std::process::ExitCode;

use clap::Parser;

#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Runs every check: formatting, lints, docs, tests, faults and interop.
    Ci,
    /// Injects faults into every kind of channel, and checks its promises.
    Faults(faults::Arguments),
    /// Relays events through a real Flume agent, which Maven fetches.
    Interop,
}

/// Whether a check that cannot run fails, instead of being named as skipped.
fn in_ci() -> bool {
    std::env::var("CI").is_ok_and(|value| value == "true")
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Interop => interop::run(),
        Task::Ci => ci::run(),
        Task::Faults(arguments) => faults::run(&arguments),
    };
    // Without a backtrace, which would bury the command that replays a failure.
    outcome
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
