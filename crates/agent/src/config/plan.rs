//! Turns one agent's keys into what the runner needs, checking how the parts fit together.

use std::collections::BTreeMap;
use std::time::Duration;

use super::kinds::configure;
use super::layout::Layout;
use super::{ByteSize, Diagnostic, Settings};
use crate::channel::{self, ChannelPlan};
use crate::registry::Registry;
use crate::{SinkSetup, Source};

pub(crate) struct Plan {
    pub name: String,
    pub limits: Limits,
    pub channels: Vec<ChannelPlan>,
    pub sources: Vec<SourcePlan>,
    pub sinks: Vec<SinkPlan>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub shutdown_timeout: Duration,
    pub connections: usize,
    pub buffered_bytes: u64,
}

pub(crate) struct SourcePlan {
    pub name: String,
    pub source: Box<dyn Source>,
    /// Indexes into the plan's channels, each with whether it is required.
    pub channels: Vec<(usize, bool)>,
}

pub(crate) struct SinkPlan {
    pub name: String,
    pub setup: SinkSetup,
    pub channel: usize,
}

pub(super) struct AgentKeys {
    sources: Vec<String>,
    channels: Vec<String>,
    sinks: Vec<String>,
    limits: Limits,
}

pub(super) fn agent_keys(settings: &mut Settings) -> AgentKeys {
    let mut list = |key, what| {
        let help = format!("The names of the agent's {what}, with spaces between them.");
        settings.key(key, help).optional::<Vec<String>>("none").unwrap_or_default()
    };
    let (sources, channels, sinks) =
        (list("sources", "sources"), list("channels", "channels"), list("sinks", "sinks"));
    let shutdown_timeout: Duration = settings
        .key("shutdownTimeout", "How long a stop may take, whatever the sinks are doing.")
        .or("30s");
    if shutdown_timeout.is_zero() {
        settings.error(
            "shutdownTimeout",
            "leaves no time to save anything",
            "give it a second or more",
        );
    }
    let connections = settings
        .key(
            "maxConnections",
            "The most client connections, over all sources. Further ones are refused.",
        )
        .count(4096);
    let ByteSize(buffered_bytes) = settings
        .key("maxBufferedBytes", "The most memory held for all clients' unfinished lines, requests and calls together. A request or call counts twice, for its decoding.")
        .or("256MiB");
    if buffered_bytes < 1 << 20 {
        settings.error("maxBufferedBytes", "is too small", "give it 1MiB or more");
    }
    for key in ["sinkgroups", "sinkgroups."] {
        settings.refuse(key, "This version has no sink groups.");
    }
    let limits =
        Limits { shutdown_timeout, connections: connections.min(1 << 24) as usize, buffered_bytes };
    AgentKeys { sources, channels, sinks, limits }
}

/// A source's channels, and the optional ones among them.
pub(super) fn source_keys(settings: &mut Settings) -> (Vec<String>, Vec<String>) {
    let channels = settings
        .key("channels", "The channels that get its events, with spaces between them.")
        .required();
    settings
        .key("selector.type", "Every channel gets every event. Room is reserved in all required channels before any gets the batch.")
        .one_of(&[("replicating", ()), ("org.apache.flume.channel.ReplicatingChannelSelector", ())]);
    let optional = settings
        .key(
            "selector.optional",
            "Those of its channels that are never waited for. What they miss is counted.",
        )
        .optional("none");
    for key in ["selector.header", "selector.default", "selector.mapping.", "selector.policy"] {
        settings.refuse(key, "This version has only the replicating selector.");
    }
    for key in ["interceptors", "interceptors."] {
        settings.refuse(key, "This version has no interceptors.");
    }
    (channels, optional.unwrap_or_default())
}

pub(super) fn sink_keys(settings: &mut Settings) -> String {
    settings.key("channel", "The one channel that it takes from.").required()
}

struct Wiring<'a> {
    agent: &'a str,
    names: &'a [String],
    channels: &'a [ChannelPlan],
}

impl Wiring<'_> {
    /// Finds a channel, and compares the component's batch size with its limit.
    fn connect(&self, settings: &mut Settings, key: &str, name: &str) -> Option<usize> {
        let agent = self.agent;
        if !self.names.iter().any(|listed| listed == name) {
            let error = Diagnostic::error(format!("`{name}` is not one of `{agent}.channels`"));
            let names = self.names.iter().map(String::as_str);
            settings.report(
                key,
                error.suggest(name, names, "list it there, or name a channel that is"),
            );
        }
        let index = self.channels.iter().position(|channel| channel.name == name)?;
        let limit = self.channels[index].max_batch().events;
        if let Some((key, events)) = settings.batch.filter(|(_, events)| *events > limit) {
            let problem = format!(
                "is {events}, above `{agent}.channels.{name}.transactionCapacity`, which is {limit}"
            );
            settings.warn(
                key,
                problem,
                format!("batches will have at most {limit} events; change either setting"),
            );
        }
        Some(index)
    }

    fn source(
        &self,
        name: String,
        settings: &mut Settings,
        registry: &Registry,
    ) -> Option<SourcePlan> {
        let (names, optional) = source_keys(settings);
        let source = configure(settings, "source", &registry.sources);
        for stray in optional.iter().filter(|stray| !names.contains(stray)) {
            let problem = format!("names `{stray}`, which is not one of this source's channels");
            settings.error(
                "selector.optional",
                problem,
                format!("add it to `{}`", settings.full_name("channels")),
            );
        }
        let connect = |name: &String| {
            Some((self.connect(settings, "channels", name)?, !optional.contains(name)))
        };
        let channels: Vec<_> = names.iter().filter_map(connect).collect();
        if !channels.is_empty() && channels.iter().all(|(_, required)| !required) {
            let help = "clients are told yes even when no channel has room; make one required";
            settings.warn("selector.optional", "makes every channel optional", help);
        }
        Some(SourcePlan { name, source: source?, channels })
    }

    fn sink(&self, name: String, settings: &mut Settings, registry: &Registry) -> Option<SinkPlan> {
        let channel = sink_keys(settings);
        let setup = configure(settings, "sink", &registry.sinks);
        let channel =
            (!channel.is_empty()).then(|| self.connect(settings, "channel", &channel))??;
        Some(SinkPlan { name, setup: setup?, channel })
    }
}

/// The plan is whole only if no diagnostic is an error.
pub(crate) fn plan(
    mut layout: Layout,
    registry: &Registry,
    diagnostics: &mut Vec<Diagnostic>,
) -> Plan {
    let keys = agent_keys(&mut layout.own);
    let agent = layout.name.clone();
    if !layout.own.is_set("channels") {
        layout.own.error("channels", "is required", format!("add `{agent}.channels = c1`"));
    }
    let mut channels = Vec::new();
    for name in &keys.channels {
        let mut settings = layout.component("channels", name);
        if let Some(setup) = configure(&mut settings, "channel", &channel::kinds()) {
            let plan = ChannelPlan::new(&agent, name, setup, &mut settings, &channels);
            channels.push(plan);
        }
        diagnostics.extend(settings.finish());
    }

    let wiring = Wiring { agent: &agent, names: &keys.channels, channels: &channels };
    let (mut sources, mut sinks, mut ports) = (Vec::new(), Vec::new(), BTreeMap::new());
    for name in keys.sources {
        let mut settings = layout.component("sources", &name);
        if let Some(port) = settings.text("port").filter(|port| *port != "0") {
            let address = (settings.text("bind").unwrap_or("0.0.0.0").to_owned(), port.to_owned());
            if let Some(other) = ports.insert(address, name.clone()) {
                settings.error(
                    "port",
                    format!("is also the port of source {other}"),
                    "give each source its own",
                );
            }
        }
        sources.extend(wiring.source(name, &mut settings, registry));
        diagnostics.extend(settings.finish());
    }
    for name in keys.sinks {
        let mut settings = layout.component("sinks", &name);
        sinks.extend(wiring.sink(name, &mut settings, registry));
        diagnostics.extend(settings.finish());
    }
    diagnostics.extend(layout.finish());
    Plan { name: agent, limits: keys.limits, channels, sources, sinks }
}
