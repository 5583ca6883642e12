//! Counters, and Flume's `/metrics` JSON, in which every value is a string.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tx::{Channel, Stats};

use crate::Intake;
use crate::sink::SinkCounters;

#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tiers {
    Memory,
    Disk,
    Both,
}

/// Everything that is measured, by name.
#[derive(Debug, Default)]
pub(super) struct Metrics {
    pub start_unix_millis: i64,
    pub sources: Vec<Intake>,
    pub channels: Vec<(String, Arc<dyn Channel>, Tiers)>,
    pub sinks: Vec<(String, Arc<SinkCounters>)>,
}

type Values = BTreeMap<&'static str, String>;

fn values(counts: impl IntoIterator<Item = (&'static str, u64)>) -> Values {
    counts.into_iter().map(|(name, count)| (name, count.to_string())).collect()
}

impl Metrics {
    /// May read from the disk, for an age.
    pub(super) fn to_json(&self) -> String {
        let sources = self.sources.iter().map(|intake| ("SOURCE", intake.name(), source(intake)));
        let channels = self
            .channels
            .iter()
            .map(|(name, c, tiers)| ("CHANNEL", name.as_str(), channel(&c.stats(), *tiers)));
        let sinks =
            self.sinks.iter().map(|(name, counters)| ("SINK", name.as_str(), sink(counters)));
        let entry = |(kind, name, mut values): (&str, &str, Values)| {
            values.extend([
                ("Type", kind.to_owned()),
                ("StartTime", self.start_unix_millis.to_string()),
                ("StopTime", "0".into()),
            ]);
            (format!("{kind}.{name}"), serde_json::Value::from_iter(values))
        };
        serde_json::Value::from_iter(sources.chain(channels).chain(sinks).map(entry)).to_string()
    }
}

fn source(intake: &Intake) -> Values {
    let counters = intake.counters();
    let closed = counters.connections_closed.get();
    values(
        [
            ("EventReceivedCount", counters.events_received.get()),
            ("EventAcceptedCount", counters.events_accepted.get()),
            ("AppendReceivedCount", counters.calls_received[1].get()),
            ("AppendAcceptedCount", counters.calls_accepted[1].get()),
            ("AppendBatchReceivedCount", counters.calls_received[0].get()),
            ("AppendBatchAcceptedCount", counters.calls_accepted[0].get()),
            ("OpenConnectionCount", counters.connections_opened.get().saturating_sub(closed)),
            ("EventReadFail", counters.bad_inputs.get()),
            ("ChannelWriteFail", counters.refusals.get()),
            ("GenericProcessingFail", counters.failures.get()),
            ("OptionalChannelMissCount", counters.optional_misses.get()),
            ("EventFilteredCount", counters.filtered.get()),
            ("EventUnroutedCount", counters.unrouted.get()),
            ("InterceptorFailCount", counters.interceptor_failures.get()),
        ]
        .into_iter()
        .chain(intake.figures().all()),
    )
}

fn channel(stats: &Stats, tiers: Tiers) -> Values {
    let mut all = values([
        ("ChannelSize", stats.depth),
        ("ChannelCapacity", stats.capacity),
        ("EventPutAttemptCount", stats.put_attempts),
        ("EventPutSuccessCount", stats.put),
        ("EventTakeAttemptCount", stats.take_attempts),
        ("EventTakeSuccessCount", stats.taken),
        ("OldestEventAgeMillis", stats.oldest_age.map_or(0, |age| age.as_millis() as u64)),
        ("EventLostCount", stats.lost),
        ("DiskBytes", stats.disk_bytes),
    ]);
    all.insert(
        "ChannelFillPercentage",
        java_double(100.0 * stats.depth as f64 / stats.capacity as f64),
    );
    if tiers != Tiers::Memory {
        // A channel that cannot open stops the agent, so one that is measured is open.
        all.insert("Open", true.to_string());
        all.extend(values([
            ("Closed", 0),
            ("EventPutErrorCount", stats.write_errors),
            ("EventTakeErrorCount", stats.read_errors),
            ("CheckpointWriteErrorCount", stats.checkpoint_errors),
            ("SyncCount", stats.syncs),
        ]));
    }
    if tiers == Tiers::Both {
        all.extend(values([
            ("MemorySize", stats.memory_events),
            ("OverflowSize", stats.disk_events),
        ]));
    }
    all
}

fn sink(counters: &SinkCounters) -> Values {
    values(
        [
            ("ConnectionCreatedCount", counters.started.get()),
            ("ConnectionClosedCount", counters.ended.get()),
            ("ConnectionFailedCount", counters.errors.get()),
            // A sink is woken by events, so it never takes an empty batch.
            ("BatchEmptyCount", 0),
            ("BatchUnderflowCount", counters.short_batches.get()),
            ("BatchCompleteCount", counters.full_batches.get()),
            ("EventDrainAttemptCount", counters.attempted.get()),
            ("EventDrainSuccessCount", counters.delivered.get()),
            ("EventRejectedCount", counters.rejected.get()),
            ("EventDeadLetterCount", counters.dead_letters.get()),
            ("EventWriteFail", counters.write_failures.get()),
            ("ChannelReadFail", counters.read_failures.get()),
        ]
        .into_iter()
        .chain(counters.figures.all()),
    )
}

/// As Java prints a `double`.
fn java_double(value: f64) -> String {
    if value == 0.0 || (1e-3..1e7).contains(&value) {
        return format!("{value:?}");
    }
    let text = format!("{value:E}");
    if text.contains('.') { text } else { text.replace('E', ".0E") }
}

#[test]
fn percentages_are_written_as_java_writes_them() {
    assert_eq!(
        [0.0, 12.5, 100.0, 1e-4, 2.5e-6].map(java_double),
        ["0.0", "12.5", "100.0", "1.0E-4", "2.5E-6"]
    );
}
