//! One component's settings. A key is declared where it is read, so the same line gives its
//! default, its check and its entry in the manual.

use std::collections::BTreeMap;

use super::properties::Property;
use super::{Diagnostic, Place, Severity, Value};

/// A key as the manual shows it.
#[derive(Clone, Debug)]
pub(crate) struct Declared {
    pub name: &'static str,
    pub help: String,
    pub usage: Usage,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Usage {
    Required,
    Default(String),
    NoEffect,
    Refused,
}

/// The settings of one component, without the `agent.kind.name.` prefix.
///
/// Reading never fails: a problem is recorded and a stand-in returned, and a configuration with
/// an error is not run. Read every key every time, because the manual is made by reading them
/// from an empty configuration. A key that is not read is reported as unknown.
#[derive(Debug)]
pub struct Settings {
    /// Such as `a1.sources.r1`.
    prefix: String,
    /// Where to point when a key is absent.
    anchor: Option<Place>,
    values: BTreeMap<String, Property>,
    unread: BTreeMap<String, Place>,
    pub(crate) declared: Vec<Declared>,
    /// The key that sets how many events go in a batch, and its value.
    pub(crate) batch: Option<(&'static str, usize)>,
    diagnostics: Vec<Diagnostic>,
}

/// A key about to be read.
#[derive(Debug)]
#[must_use = "a key is declared by reading it"]
pub struct Key<'s> {
    settings: &'s mut Settings,
    name: &'static str,
    help: String,
}

impl Settings {
    pub(crate) fn new(
        prefix: String,
        anchor: Option<Place>,
        values: BTreeMap<String, Property>,
    ) -> Self {
        let anchor = values.get("type").map(|property| property.place.clone()).or(anchor);
        let unread =
            values.iter().map(|(key, property)| (key.clone(), property.place.clone())).collect();
        Self {
            prefix,
            anchor,
            values,
            unread,
            declared: Vec::new(),
            batch: None,
            diagnostics: Vec::new(),
        }
    }

    /// Declares a key, with a sentence or two for the manual.
    pub fn key(&mut self, name: &'static str, help: impl Into<String>) -> Key<'_> {
        Key { settings: self, name, help: help.into() }
    }

    /// Accepts a key that has no job here, with a note. A name that ends in a dot is a prefix.
    pub fn no_effect(&mut self, name: &'static str, reason: &str) {
        for key in self.dismiss(name, reason, Usage::NoEffect) {
            self.note(&key, reason);
        }
    }

    /// Refuses a key unless it is `false`. A name that ends in a dot is a prefix.
    pub fn refuse(&mut self, name: &'static str, reason: &str) {
        for key in self.dismiss(name, reason, Usage::Refused) {
            if self.text(&key).is_some_and(|text| !text.eq_ignore_ascii_case("false")) {
                let message = format!("`{}` is not supported", self.full_name(&key));
                self.report(&key, Diagnostic::error(message).help(reason));
            }
        }
    }

    /// Records an error about a key that has been read, with what to do about it.
    pub fn error(&mut self, key: &str, problem: impl AsRef<str>, help: impl Into<String>) {
        let message = format!("`{}` {}", self.full_name(key), problem.as_ref());
        self.report(key, Diagnostic::error(message).help(help));
    }

    /// Records a warning about a key that has been read, with what to do about it.
    pub fn warn(&mut self, key: &str, problem: impl AsRef<str>, help: impl Into<String>) {
        let message = format!("`{}` {}", self.full_name(key), problem.as_ref());
        self.report(key, Diagnostic::warning(message).help(help));
    }

    /// Notes that a key, if it is set, has no effect beside the other settings.
    pub fn note(&mut self, key: &str, reason: &str) {
        if self.is_set(key) {
            let message = format!("`{}` has no effect", self.full_name(key));
            self.report(key, Diagnostic::new(Severity::Note, message).help(reason));
        }
    }

    /// Whether the configuration gives this key.
    pub fn is_set(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    pub(crate) fn text(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(|property| property.value.as_str())
    }

    pub(crate) fn place(&self, key: &str) -> Option<&Place> {
        self.values.get(key).map(|property| &property.place)
    }

    pub(crate) fn full_name(&self, key: &str) -> String {
        format!("{}.{key}", self.prefix)
    }

    pub(crate) fn report(&mut self, key: &str, diagnostic: Diagnostic) {
        self.diagnostics.push(match (self.place(key), &self.anchor) {
            (Some(place), _) => diagnostic.at_value(place),
            (None, Some(anchor)) => diagnostic.at_key(anchor),
            (None, None) => diagnostic,
        });
    }

    fn dismiss(&mut self, name: &'static str, reason: &str, usage: Usage) -> Vec<String> {
        self.declared.push(Declared { name, help: reason.to_owned(), usage });
        let matches = |key: &String| key == name || (name.ends_with('.') && key.starts_with(name));
        self.unread.extract_if(.., |key, _| matches(key)).map(|(key, _)| key).collect()
    }

    /// For a component whose keys cannot be known, because its type is not.
    pub(crate) fn excuse_unread(&mut self) {
        self.unread.clear();
    }

    pub(crate) fn finish(mut self) -> Vec<Diagnostic> {
        for (key, place) in &self.unread {
            let known = self.declared.iter().map(|declared| declared.name);
            let unknown =
                Diagnostic::warning(format!("unknown key `{}`", self.full_name(key))).at_key(place);
            self.diagnostics.push(unknown.suggest(
                key,
                known,
                "remove it; `penstock manual` lists every key",
            ));
        }
        self.diagnostics
    }
}

impl<'s> Key<'s> {
    /// Reads a key that must be given.
    pub fn required<T: Value>(self) -> T {
        let name = self.name;
        let (value, settings) = self.read(Usage::Required, T::parse);
        if !settings.is_set(name) {
            let help = format!("add `{} = ...`", settings.full_name(name));
            settings.error(name, "is required", help);
        }
        value.unwrap_or_default()
    }

    /// Reads a key whose default is this text.
    ///
    /// # Panics
    /// If the default is not a valid value.
    pub fn or<T: Value>(self, default: &'static str) -> T {
        let (value, _) = self.read(Usage::Default(format!("`{default}`")), T::parse);
        value.unwrap_or_else(|| T::parse(default).expect("a key's default is valid"))
    }

    /// Reads a key that may be left out; `unset` tells the manual what that means.
    pub fn optional<T: Value>(self, unset: &str) -> Option<T> {
        self.read(Usage::Default(unset.to_owned()), T::parse).0
    }

    /// Reads one of some words, in any case. The first is the default.
    ///
    /// # Panics
    /// If there are no choices.
    pub fn one_of<T: Clone>(self, choices: &[(&str, T)]) -> T {
        let parse = |text: &str| {
            let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
            // Java class names are accepted beside the words, and not advertised.
            let words =
                choices.iter().filter(|(word, _)| !word.contains('.') || choices.len() == 1);
            let expected = || {
                words.map(|(word, _)| format!("`{word}`")).collect::<Vec<_>>().join(" or ")
                    + "; this version has no other"
            };
            chosen.map(|(_, value)| value.clone()).ok_or_else(expected)
        };
        let (default, fallback) = &choices[0];
        self.read(Usage::Default(format!("`{default}`")), parse)
            .0
            .unwrap_or_else(|| fallback.clone())
    }

    /// Reads a count above zero.
    pub fn count(self, default: u64) -> u64 {
        let parse = |text: &str| {
            text.parse().ok().filter(|&n| n > 0).ok_or("a whole number above zero".into())
        };
        self.read(Usage::Default(format!("`{default}`")), parse).0.unwrap_or(default)
    }

    /// Reads the number of events in a batch, which `check` compares with the channel's limit.
    pub fn batch_size(self, default: u64) -> usize {
        let Self { settings, name, help } = self;
        let events = settings.key(name, help).count(default).try_into().unwrap_or(usize::MAX);
        settings.batch = Some((name, events));
        events
    }

    fn read<T>(
        self,
        usage: Usage,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> (Option<T>, &'s mut Settings) {
        let Self { settings, name, help } = self;
        settings.declared.push(Declared { name, help, usage });
        settings.unread.remove(name);
        let Some(text) = settings.text(name).map(str::to_owned) else { return (None, settings) };
        let comment = "a comment needs a line of its own; here `#` is part of the value";
        let has_comment = text.contains(" #") || text.contains("\t#");
        let value = match parse(&text) {
            _ if text.contains("${") => {
                settings.error(
                    name,
                    "uses `${...}`, which is not supported",
                    "write the value itself",
                );
                None
            }
            Ok(value) => {
                if has_comment {
                    settings.warn(name, "seems to end in a comment", comment);
                }
                Some(value)
            }
            Err(expected) => {
                let help =
                    if has_comment { comment.to_owned() } else { format!("expected {expected}") };
                settings.error(name, "has a bad value", help);
                None
            }
        };
        (value, settings)
    }
}
