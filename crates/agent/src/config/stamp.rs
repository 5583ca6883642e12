//! Telling whether a new plan changes a component.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::{Limits, Plan, Settings, SinkPlan, SourcePlan};

/// What a component was made from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stamp {
    /// Its `type`, without a Java package.
    pub kind: String,
    digest: u64,
}

impl Stamp {
    /// Call it once the settings have been read.
    pub(crate) fn of(settings: &Settings) -> Self {
        let kind = settings.text("type").and_then(|kind| kind.rsplit('.').next());
        Self { kind: kind.unwrap_or_default().to_owned(), digest: settings.digest() }
    }
}

fn digest(all: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    all.hash(&mut hasher);
    hasher.finish()
}

impl Limits {
    pub(crate) fn for_clients(self) -> (usize, u64, Duration) {
        (self.connections, self.buffered_bytes, self.client_timeout)
    }
}

impl Plan {
    /// Changes whenever the source has to restart.
    pub(crate) fn source_key(&self, source: &SourcePlan) -> u64 {
        let channels: Vec<_> =
            source.channels.iter().map(|&index| &self.channels[index].stamp).collect();
        digest((&source.name, &source.stamp, channels, self.limits.for_clients()))
    }

    /// Changes whenever the sink has to restart. The sinks of a group restart together.
    pub(crate) fn sink_key(&self, sink: &SinkPlan) -> u64 {
        let group = self.groups.iter().find(|group| group.sinks.contains(&sink.name));
        let is_fellow = |other: &&SinkPlan| {
            other.name == sink.name || group.is_some_and(|own| own.sinks.contains(&other.name))
        };
        let stamps = |own: &SinkPlan| {
            let channel = |index: usize| &self.channels[index].stamp;
            digest((&own.stamp, channel(own.channel), own.dead_letter.map(channel)))
        };
        digest((
            &sink.name,
            group,
            self.sinks.iter().filter(is_fellow).map(stamps).collect::<Vec<_>>(),
        ))
    }
}
