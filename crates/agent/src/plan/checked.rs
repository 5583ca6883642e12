//! Plans with their problems, as `check`, a start and a reload all need them.

use super::{Plan, build};
use crate::config::{Diagnostic, Document, Severity};
use crate::{Registry, Settings};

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
                Some(layout) => plans.push(build::plan(layout, registry, &mut diagnostics)),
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
        let mut settings = document.defines.under(prefix);
        let value = read(&mut settings);
        self.diagnostics.extend(settings.finish());
        self.diagnostics.extend(document.defines.notes());
        value
    }
}
