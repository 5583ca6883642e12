//! From a properties file to a plan: `properties`, then `layout`, then `plan`.

mod defines;
mod diagnostic;
mod filter;
mod flat;
pub(crate) mod kinds;
mod layout;
mod manual;
mod origin;
mod plan;
mod properties;
mod settings;
mod stamp;
mod substitute;
mod topics;
mod value;

use defines::Defines;
pub(crate) use diagnostic::{Diagnostic, Place, Severity};
pub(crate) use flat::Flat;
pub(crate) use layout::Document;
pub(crate) use manual::manual;
pub(crate) use origin::Origin;
pub(crate) use plan::{Limits, Plan, SinkPlan, SourcePlan};
pub use settings::{Key, Settings};
pub(crate) use stamp::Stamp;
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
            match document.agent(name, &mut diagnostics) {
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

    /// Reads the `-D` arguments under a prefix as a component's settings, and then notes every
    /// argument that nothing has read.
    pub(crate) fn read_defines<T>(
        &mut self,
        document: &Document,
        prefix: &str,
        read: impl FnOnce(&mut Settings) -> T,
    ) -> T {
        let mut settings = Settings::new(prefix.to_owned(), None, document.defines.under(prefix));
        let value = read(&mut settings);
        self.diagnostics.extend(settings.finish());
        self.diagnostics.extend(document.defines.notes());
        value
    }
}
