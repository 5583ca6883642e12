//! `penstock agent`.

use std::process::ExitCode;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use super::{Failure, check, flume_ng, say};
use crate::Registry;
use crate::config::{Checked, Document};
use crate::run::{self, Agent, Monitoring};

const MAX_NETWORK_THREADS: usize = 8;

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    configuration: flume_ng::Configuration,
    /// The agent to run, if the file has several
    #[arg(short, long)]
    name: Option<String>,
    /// Refuse to start on a warning
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    java: flume_ng::Java,
}

pub(super) fn run(args: &Args, registry: &Registry) -> Result<ExitCode, Failure> {
    let origins = args.configuration.origins()?;
    let document = Document::read(&origins)?.with_defines(&args.java.defines);
    let mut checked =
        Checked::new(&document, check::only_agent(&document, args.name.as_deref())?, registry);
    let monitoring = checked.read_defines(&document, "flume.monitoring", Monitoring::configure);
    checked.diagnostics.extend(args.java.notes().chain(args.configuration.notes()));
    let plan = check::accept(checked, args.strict)?;
    if args.java.dryrun {
        check::describe(&plan);
        return Ok(ExitCode::SUCCESS);
    }
    let (name, timeout) = (plan.name.clone(), plan.limits.shutdown_timeout);

    // Until the handlers are in place a signal kills the process, which recovery allows.
    let channels = run::open_channels(&plan)?;
    let threads =
        std::thread::available_parallelism().map_or(1, usize::from).min(MAX_NETWORK_THREADS);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build();
    let runtime = runtime.context("cannot start the runtime")?;
    let outcome = runtime.block_on(async {
        let mut signals = Signals::new().context("cannot handle signals")?;
        let agent = Agent::start(plan, channels, monitoring)?;
        tracing::info!("agent {name}: started");
        if origins.is_empty() {
            introduce();
        }
        signals.stop().await;
        tracing::info!("agent {name}: stopping, within {timeout:?}; a second signal stops it at once");
        let clean = tokio::select! {
            clean = agent.stop(timeout) => clean,
            () = signals.stop() => {
                tracing::error!("agent {name}: stopped at once; events that were only in memory are lost");
                // Not even destructors may run: they would wait for the disk.
                std::process::exit(1);
            }
        };
        tracing::info!("agent {name}: stopped");
        Ok(if clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    });
    runtime.shutdown_background();
    outcome
}

fn introduce() {
    let program = std::env::current_exe().unwrap_or_else(|_| "penstock".into());
    let here = std::env::current_dir().unwrap_or_default();
    let program = program
        .strip_prefix(here)
        .map_or(program.clone(), |near| std::path::Path::new(".").join(near));
    let mut program = program.display().to_string();
    if !program.chars().all(|c| c.is_alphanumeric() || "./_-".contains(c)) {
        program = format!("'{}'", program.replace('\'', r"'\''"));
    }
    say(format_args!(
        "\nPenstock is running. Send it a log file:\n\n    {program} send 127.0.0.1:44444 < app.log\n\n\
         The lines land in ./penstock-data/out. `penstock example` prints this configuration.\n"
    ));
}

struct Signals([tokio::signal::unix::Signal; 3]);

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    async fn stop(&mut self) {
        let [terminate, interrupt, hangup] = &mut self.0;
        loop {
            tokio::select! {
                _ = terminate.recv() => return,
                _ = interrupt.recv() => return,
                _ = hangup.recv() => tracing::warn!("SIGHUP is ignored: a changed configuration needs a restart"),
            }
        }
    }
}
