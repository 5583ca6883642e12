//! The command line.

mod agent;
mod avro_client;
mod channel;
mod check;
mod flume_ng;
mod hosts;
mod send;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

use crate::{Registry, config};

/// Ships events from sources to sinks through durable channels, configured as Apache Flume is.
#[derive(Debug, Parser)]
#[command(name = "penstock", version)]
enum Command {
    /// Run an agent until SIGTERM or SIGINT
    #[command(alias = "node")]
    Agent(agent::Args),
    /// Send lines to an avro or thrift source
    AvroClient(avro_client::Args),
    /// List every problem in a configuration
    Check(check::Args),
    /// Inspect, verify, export or mend a channel's files
    #[command(subcommand)]
    Channel(channel::Verb),
    /// Print the built-in configuration, as a starting point
    Example,
    /// Print every configuration key, with its default and meaning
    Manual,
    /// Send lines to a netcat source, and wait until each is acknowledged
    Send(send::Args),
    /// Print the version
    Version {
        #[command(flatten)]
        java: flume_ng::Java,
    },
}

/// An error, and the exit status for it.
struct Failure(anyhow::Error, u8);

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(error, 1)
    }
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn say(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

fn print(text: &str) -> Result<ExitCode, Failure> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(anyhow::anyhow!("cannot write the output: {error}").into())
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// Runs the `penstock` command line with these components. Return its result from `main`.
pub fn main(registry: &Registry) -> ExitCode {
    let command = Command::parse_from(std::env::args_os().map(flume_ng::respell));
    if let Err(error) = crate::log::start() {
        let _ = writeln!(std::io::stderr(), "error: cannot start the log's thread: {error}");
        return ExitCode::FAILURE;
    }
    let outcome = match &command {
        Command::Agent(args) => agent::run(args, registry),
        Command::AvroClient(args) => avro_client::run(args),
        Command::Check(args) => check::run(args, registry),
        Command::Channel(verb) => channel::run(verb, registry),
        Command::Example => print(config::BUILT_IN),
        Command::Manual => print(&config::manual(registry)),
        Command::Version { .. } => print(concat!("penstock ", env!("CARGO_PKG_VERSION"), "\n")),
        Command::Send(args) => send::run(args),
    };
    outcome.unwrap_or_else(|Failure(error, status)| {
        let _ =
            writeln!(std::io::stderr(), "error: {}", crate::text::printable(&format!("{error:#}")));
        status.into()
    })
}
