//! Penstock's automation, run as `cargo xtask`.

mod agent;
mod ci;
mod faults;

use clap::Parser;

#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Runs every check: formatting, lints, docs, tests and faults.
    Ci,
    /// Injects faults into every kind of channel, and checks its promises.
    Faults(faults::Arguments),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Ci => ci::run(),
        Task::Faults(arguments) => faults::run(&arguments),
    }
}
