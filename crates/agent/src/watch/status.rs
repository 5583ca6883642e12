//! The agent at one moment, as `/status`, the page and `penstock status` show it.

use serde::{Deserialize, Serialize};
use tx::Stats;

use super::trend::Level;
use super::{Board, ChannelView, Parts, SinkView, SourceView, health};
use crate::channel::Storage;

/// Rates are means over this many seconds, and forecasts over the longer time.
const RATE_SECONDS: u64 = 10;
const FORECAST_SECONDS: u64 = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Ok,
    /// Something needs a look, and events still flow.
    Degraded,
    /// Events wait, or are not taken in.
    Failing,
}

impl State {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Degraded => "degraded",
            Self::Failing => "failing",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Finding {
    pub state: State,
    /// Such as `sink k1`.
    pub component: String,
    /// RFC 3339, if it is known.
    pub since: Option<String>,
    pub problem: String,
    pub advice: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Health {
    pub state: State,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Source {
    pub name: String,
    pub r#type: String,
    pub channels: Vec<String>,
    pub accepted: u64,
    pub per_second: f64,
    pub unread_bytes: Option<u64>,
    pub unread_events: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Channel {
    pub name: String,
    pub r#type: String,
    pub depth: u64,
    pub capacity: Option<u64>,
    pub memory_events: u64,
    pub disk_events: u64,
    pub bytes: u64,
    pub oldest_age_seconds: f64,
    pub in_per_second: f64,
    pub out_per_second: f64,
    /// The share of recent time in which some source waited for room.
    pub backpressure: f64,
    pub full_in_seconds: Option<f64>,
    pub inflight_takes: u64,
    pub lost: u64,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Sink {
    pub name: String,
    pub r#type: String,
    pub channel: String,
    pub dead_letter: Option<String>,
    pub delivered: u64,
    pub per_second: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub agent: String,
    pub version: String,
    pub health: Health,
    pub sources: Vec<Source>,
    pub channels: Vec<Channel>,
    pub sinks: Vec<Sink>,
}

impl Status {
    /// May read from the disk, for an age.
    pub(super) fn of(board: &Board, parts: &Parts) -> Self {
        let channels: Vec<_> = parts.channels.iter().map(|view| channel(view)).collect();
        Self {
            agent: parts.agent.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            health: health::diagnose(board, parts, &channels),
            sources: parts.sources.iter().map(|view| source(view)).collect(),
            channels,
            sinks: parts.sinks.iter().map(|view| sink(view)).collect(),
        }
    }

    /// The worst that is known of a component.
    pub(super) fn state_of(&self, role: &str, name: &str) -> State {
        let component = format!("{role} {name}");
        let own = self.health.findings.iter().filter(|finding| finding.component == component);
        own.map(|finding| finding.state).max().unwrap_or(State::Ok)
    }
}

impl Source {
    /// What it has yet to read, if it knows.
    pub(crate) fn unread(&self) -> Option<String> {
        let events =
            self.unread_events.map(|events| format!("{} events", crate::text::count(events)));
        events.or(self.unread_bytes.map(crate::text::bytes))
    }
}

fn source(view: &SourceView) -> Source {
    let (accepted, figures) =
        (view.intake.counters().events_accepted.get(), view.intake.figures().all());
    Source {
        name: view.label.name.clone(),
        r#type: view.label.kind.clone(),
        channels: view.channels.clone(),
        accepted,
        per_second: view.accepted.rate(RATE_SECONDS, accepted, |count| count),
        unread_bytes: figures.get("BacklogBytes").copied(),
        unread_events: figures.get("BacklogEvents").copied(),
    }
}

fn channel(view: &ChannelView) -> Channel {
    let stats = view.channel.stats();
    let now = Level::from(&stats);
    let rate = |figure| view.levels.rate(RATE_SECONDS, now, figure);
    Channel {
        name: view.label.name.clone(),
        r#type: view.label.kind.clone(),
        depth: stats.depth,
        capacity: Some(stats.capacity).filter(|&capacity| capacity < u64::MAX),
        memory_events: stats.memory_events,
        disk_events: stats.disk_events,
        bytes: now.bytes,
        oldest_age_seconds: stats.oldest_age.unwrap_or_default().as_secs_f64(),
        in_per_second: rate(|level| level.put),
        out_per_second: rate(|level| level.taken),
        backpressure: rate(|level| level.backpressure_millis) / 1000.0,
        full_in_seconds: forecast(view, &stats),
        inflight_takes: stats.inflight_takes,
        lost: stats.lost,
    }
}

/// When it reaches the first of its bounds, if it goes on growing as it does.
fn forecast(view: &ChannelView, stats: &Stats) -> Option<f64> {
    let now = Level::from(stats);
    let byte_limit = match (&view.plan.storage, view.plan.file()) {
        (Storage::Memory(options), _) => options.byte_capacity,
        (_, Some(file)) => {
            let free = view.channel.free_disk_bytes().unwrap_or(u64::MAX);
            file.max_disk_bytes
                .min(free.saturating_sub(file.min_free_bytes).saturating_add(stats.disk_bytes))
        }
        _ => u64::MAX,
    };
    let until = |limit: u64, figure: fn(Level) -> u64| {
        let growth = view.levels.rate(FORECAST_SECONDS, now, figure);
        (limit < u64::MAX && growth > 0.0)
            .then(|| limit.saturating_sub(figure(now)) as f64 / growth)
    };
    let by_events = until(stats.capacity, |level| level.memory_events + level.disk_events);
    by_events.into_iter().chain(until(byte_limit, |level| level.bytes)).reduce(f64::min)
}

fn sink(view: &SinkView) -> Sink {
    let delivered = view.counters.delivered.get();
    Sink {
        name: view.label.name.clone(),
        r#type: view.label.kind.clone(),
        channel: view.channel.clone(),
        dead_letter: view.dead_letter.clone(),
        delivered,
        per_second: view.delivered.rate(RATE_SECONDS, delivered, |count| count),
    }
}
