//! Penstock's automation, run as `cargo xtask`.

mod agent;
mod ci;
mod faults;

use std::process::ExitCode;

use clap::Parser;

#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Runs every check: formatting, lints, docs, tests and faults.
    Ci,
    /// Injects faults into every kind of channel, and checks its promises.
    Faults(faults::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Ci => ci::run(),
        Task::Faults(arguments) => faults::run(&arguments),
    };
    // Without a backtrace, which would bury the command that replays a failure.
    outcome
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
