//! From a properties file to a plan: `properties`, then `layout`, then `plan`.

mod diagnostic;
mod layout;
mod manual;
mod plan;
mod properties;
mod settings;
mod value;

use std::collections::BTreeMap;

pub(crate) use diagnostic::{Diagnostic, Place, Severity};
pub(crate) use layout::Document;
pub(crate) use manual::manual;
pub(crate) use plan::{Limits, Plan, SinkPlan, SourcePlan};
pub use settings::{Key, Settings};
pub use value::{ByteSize, Millis, Value};

use crate::Registry;

/// The configuration that runs when none is given.
pub(crate) const BUILT_IN: &str = include_str!("built-in.properties");

/// What checking some agents found.
pub(crate) struct Checked {
    pub plans: Vec<Plan>,
    pub diagnostics: Vec<Diagnostic>,
}

impl Checked {
    /// Plans the named agent, or every agent.
    pub(crate) fn new(document: &Document, name: Option<&str>, registry: &Registry) -> Self {
        let mut diagnostics = document.diagnostics.clone();
        let all = document.agent_names();
        let mut plans = Vec::new();
        for name in name.map_or(all.clone(), |name| vec![name]) {
            match document.agent(name) {
                Some(layout) => plans.push(plan::plan(layout, registry, &mut diagnostics)),
                None if all.is_empty() => {}
                None => diagnostics.push(
                    Diagnostic::error(format!("there is no agent named `{name}`"))
                        .help(format!("the configuration has: {}", all.join(", "))),
                ),
            }
        }
        if all.is_empty() {
            let help = "an agent lists its components, as in `a1.channels = c1`; `penstock example` prints one";
            diagnostics.push(Diagnostic::error("the configuration has no agent").help(help));
        }
        diagnostics.sort_by_key(Diagnostic::position);
        Self { plans, diagnostics }
    }

    /// Turns warnings into errors.
    pub(crate) fn make_strict(&mut self) {
        for diagnostic in self.diagnostics.iter_mut().filter(|d| d.severity == Severity::Warning) {
            diagnostic.severity = Severity::Error;
        }
    }

    pub(crate) fn count(&self, severity: Severity) -> usize {
        self.diagnostics.iter().filter(|diagnostic| diagnostic.severity == severity).count()
    }

    /// Reads `-Dkey=value` arguments under a prefix as a component's settings.
    pub(crate) fn read_defines<T>(
        &mut self,
        defines: &[String],
        prefix: &str,
        read: fn(&mut Settings) -> T,
    ) -> T {
        let mut values = BTreeMap::new();
        for (define, number) in defines.iter().zip(1..) {
            let (key, value) = define.split_once('=').unwrap_or((define, ""));
            let place = Place::new("-D".into(), number, define, key, value);
            match key.strip_prefix(prefix).and_then(|key| key.strip_prefix('.')) {
                Some(own) => {
                    let property = properties::Property {
                        key: key.to_owned(),
                        value: value.to_owned(),
                        place,
                    };
                    values.insert(own.to_owned(), property);
                }
                None => {
                    let note = Diagnostic::new(Severity::Note, format!("`-D{key}` has no effect"));
                    self.diagnostics.push(note.help(format!("only `-D{prefix}.*` is read")));
                }
            }
        }
        let mut settings = Settings::new(prefix.to_owned(), None, values);
        let value = read(&mut settings);
        self.diagnostics.extend(settings.finish());
        value
    }
}
