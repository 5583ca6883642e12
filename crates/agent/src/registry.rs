//! The types of component that a configuration can name.

use crate::{Interceptor, Settings, SinkSetup, Source, route, sink, source};

/// A type of component: its names, and how to read its settings.
#[derive(Debug)]
pub struct Kind<T> {
    pub(crate) name: &'static str,
    pub(crate) aliases: &'static [&'static str],
    pub(crate) summary: &'static str,
    pub(crate) configure: fn(&mut Settings) -> T,
}

impl<T> Kind<T> {
    /// `summary` goes in the manual. `configure` only reads settings: `check` calls it too, so
    /// it must change nothing and open no socket.
    pub fn new(
        name: &'static str,
        summary: &'static str,
        configure: fn(&mut Settings) -> T,
    ) -> Self {
        Self { name, aliases: &[], summary, configure }
    }

    /// Gives it other names, such as a Java class's.
    #[must_use]
    pub fn also_named(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    pub(crate) fn is_named(&self, name: &str) -> bool {
        self.aliases.iter().chain([&self.name]).any(|own| own.eq_ignore_ascii_case(name))
    }
}

/// The sources, interceptors and sinks that an agent knows. The default has Penstock's own.
pub struct Registry {
    pub(crate) sources: Vec<Kind<Box<dyn Source>>>,
    pub(crate) interceptors: Vec<Kind<Box<dyn Interceptor>>>,
    pub(crate) sinks: Vec<Kind<SinkSetup>>,
}

impl Default for Registry {
    fn default() -> Self {
        Self { sources: source::kinds(), interceptors: route::kinds(), sinks: sink::kinds() }
    }
}

impl Registry {
    /// Adds a type of source, in place of any with its name.
    #[must_use]
    pub fn with_source(mut self, kind: Kind<Box<dyn Source>>) -> Self {
        self.sources.retain(|other| !other.is_named(kind.name));
        self.sources.push(kind);
        self
    }

    /// Adds a type of interceptor, in place of any with its name.
    #[must_use]
    pub fn with_interceptor(mut self, kind: Kind<Box<dyn Interceptor>>) -> Self {
        self.interceptors.retain(|other| !other.is_named(kind.name));
        self.interceptors.push(kind);
        self
    }

    /// Adds a type of sink, in place of any with its name.
    #[must_use]
    pub fn with_sink(mut self, kind: Kind<SinkSetup>) -> Self {
        self.sinks.retain(|other| !other.is_named(kind.name));
        self.sinks.push(kind);
        self
    }
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sources = self.sources.iter().map(|kind| kind.name);
        f.debug_list().entries(sources).entries(self.sinks.iter().map(|kind| kind.name)).finish()
    }
}
