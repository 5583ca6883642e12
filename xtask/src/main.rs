//! Penstock's automation, run as `cargo xtask`.

mod faults;

use clap::Parser;

#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Injects faults into every kind of channel, and checks its promises.
    Faults(faults::Arguments),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Faults(arguments) => faults::run(&arguments),
    }
}
