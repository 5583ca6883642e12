//! Running a plan: starting its parts, measuring them, and stopping them.

mod metrics;
mod monitor;
mod stop;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
pub(crate) use metrics::Counter;
pub(crate) use monitor::Monitoring;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tx::Channel;

use self::metrics::{Metrics, Tiers};
use crate::channel::{ChannelPlan, Storage};
use crate::config::{Limits, Plan, SinkPlan, SourcePlan};
use crate::net::Budget;
use crate::sink::{DeadLetter, Place, Pump, Seat, SinkCounters};
use crate::source::{Clients, Outlet};
use crate::{Intake, Running};

/// Descriptors kept from clients, for channels, sinks, monitoring and refusals.
const OWN_DESCRIPTORS: u64 = 256;

pub(crate) struct Agent {
    stopping: CancellationToken,
    sources: TaskTracker,
    channels: Vec<(String, Arc<dyn Channel>, Vec<Pump>)>,
}

/// Recovers every channel. It can be interrupted at any point.
pub(crate) fn open_channels(plan: &Plan) -> anyhow::Result<Vec<Arc<dyn Channel>>> {
    let open = |plan: &ChannelPlan| {
        let channel = plan.open()?;
        if let Some(file) = plan.file() {
            tracing::info!("channel {}: {} events wait", plan.name, channel.stats().depth);
            let needed = file.min_free_bytes.saturating_add(file.segment_bytes);
            if file
                .data_dirs
                .iter()
                .all(|dir| fs2::available_space(dir).is_ok_and(|free| free < needed))
            {
                tracing::warn!(
                    "channel {}: cannot grow, as its disk is down to minimumRequiredSpace; it reuses the files it has",
                    plan.name
                );
            }
        }
        Ok(channel)
    };
    plan.channels.iter().map(open).collect()
}

impl Agent {
    /// No event moves until every port is bound. Call it within a `tokio` runtime.
    pub(crate) fn start(
        plan: Plan,
        channels: Vec<Arc<dyn Channel>>,
        monitoring: Option<Monitoring>,
    ) -> anyhow::Result<Self> {
        let (stopping, clients) = (CancellationToken::new(), clients(plan.limits));
        let mut metrics = Metrics {
            start_unix_millis: jiff::Timestamp::now().as_millisecond(),
            ..Metrics::default()
        };
        let mut started = Vec::new();
        for SourcePlan { name, source, route, channels: wired, .. } in &plan.sources {
            let outlet = |(place, &index): (usize, &usize)| {
                let ChannelPlan { name, keep_alive, replay_limit, .. } = &plan.channels[index];
                Outlet {
                    name: name.clone(),
                    channel: Arc::clone(&channels[index]),
                    keep_alive: *keep_alive,
                    replay_limit: *replay_limit,
                    required: route.selector.may_require(place),
                }
            };
            let intake = Intake::new(
                name,
                Arc::clone(route),
                wired.iter().enumerate().map(outlet).collect(),
                clients.clone(),
                stopping.clone(),
            );
            let running = source
                .start(intake.clone())
                .with_context(|| format!("cannot start source {name}"))?;
            metrics.sources.push(intake.clone());
            started.push((intake, running));
        }
        let monitor = monitoring
            .map(|monitoring| monitoring.bind())
            .transpose()
            .context("cannot start monitoring")?;

        let mut agent = Self { stopping, sources: TaskTracker::new(), channels: Vec::new() };
        for (ChannelPlan { name, storage, .. }, channel) in plan.channels.iter().zip(&channels) {
            let tiers = match storage {
                Storage::Memory(_) => Tiers::Memory,
                #[cfg(feature = "kafka")]
                Storage::Kafka(_) => Tiers::Memory,
                Storage::File(_) => Tiers::Disk,
                Storage::Hybrid(_) => Tiers::Both,
            };
            metrics.channels.push((name.clone(), Arc::clone(channel), tiers));
            agent.channels.push((name.clone(), Arc::clone(channel), Vec::new()));
        }
        let mut seats = seats(&plan);
        for SinkPlan { name, setup, channel, dead_letter } in plan.sinks {
            let counters =
                Arc::new(SinkCounters { figures: setup.figures.clone(), ..Default::default() });
            let place = Place {
                channel: Arc::clone(&channels[channel]),
                lease_timeout: plan.channels[channel].lease_timeout(),
                seat: seats.remove(&name).unwrap_or_default(),
                dead_letter: dead_letter.map(|index| DeadLetter {
                    name: plan.channels[index].name.clone(),
                    channel: Arc::clone(&channels[index]),
                }),
            };
            let pump = Pump::start(&name, setup, place, Arc::clone(&counters));
            agent.channels[channel]
                .2
                .push(pump.with_context(|| format!("cannot start sink {name}"))?);
            metrics.sinks.push((name, counters));
        }
        for (intake, running) in started {
            agent.sources.spawn(supervise(intake, running));
        }
        if let Some(listener) = monitor {
            tokio::spawn(monitor::serve(listener, Arc::new(metrics)));
        }
        Ok(agent)
    }
}

/// The seats of the sinks that are in groups. Only sinks of one channel sit together.
fn seats(plan: &Plan) -> BTreeMap<String, Seat> {
    let mut seats = BTreeMap::new();
    for group in &plan.groups {
        for channel in 0..plan.channels.len() {
            let takes = |name: &&String| {
                plan.sinks.iter().any(|sink| sink.name == **name && sink.channel == channel)
            };
            let names: Vec<_> = group.sinks.iter().filter(takes).cloned().collect();
            let own = group.seats(names.len());
            seats.extend(names.into_iter().zip(own));
        }
    }
    seats
}

async fn supervise(intake: Intake, running: Running) {
    if let Err(error) = tokio::spawn(running).await.unwrap_or_else(|panic| Err(panic.into())) {
        intake.counters().failures.add(1);
        tracing::error!("source {}: has stopped: {error:#}", intake.name());
    }
}

/// Clients must never take the descriptors that a channel needs to roll.
fn clients(limits: Limits) -> Clients {
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    let _ = setrlimit(Resource::Nofile, descriptors);
    let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let room = allowed - OWN_DESCRIPTORS.min(allowed / 2);
    let max_connections = (limits.connections as u64).min(room) as usize;
    if max_connections < limits.connections {
        tracing::warn!(
            "maxConnections is lowered to {max_connections}, as the process may open only {allowed} files"
        );
    }
    Clients {
        max_connections,
        connections: Arc::new(Semaphore::new(max_connections)),
        budget: Budget::new(limits.buffered_bytes),
        timeout: limits.client_timeout,
    }
}
