//! What start scripts pass to `flume-ng`, so that they work with the command's name changed.

use std::ffi::OsString;

use crate::config::{Diagnostic, Severity};

#[derive(Debug, clap::Args)]
pub(super) struct Flags {
    #[arg(short = 'c', long, hide = true)]
    conf: Option<OsString>,
    #[arg(short = 'C', long, hide = true)]
    classpath: Option<OsString>,
    #[arg(long, hide = true)]
    plugins_path: Option<OsString>,
    #[arg(short = 'i', long, hide = true)]
    poll_interval: Option<OsString>,
    /// Obeyed, since a file is read only at the start.
    #[arg(long, hide = true)]
    no_reload_conf: bool,
    #[arg(long = JVM_OPTION, hide = true)]
    jvm_options: Vec<String>,
}

const JVM_OPTION: &str = "jvm-option";

/// Gives an option for the JVM, such as `-Xmx2g`, a form that the parser takes.
pub(super) fn respell(argument: OsString) -> OsString {
    let is_for_jvm = |text: &&str| {
        ["-X", "-agentlib", "-agentpath", "-javaagent"].iter().any(|start| text.starts_with(start))
    };
    let respelt = argument.to_str().filter(is_for_jvm).map(|text| format!("--{JVM_OPTION}={text}"));
    respelt.map_or(argument, OsString::from)
}

impl Flags {
    pub(super) fn notes(&self) -> impl Iterator<Item = Diagnostic> {
        let flags = [
            (
                &self.conf,
                "--conf",
                "flume-env.sh is not read; give any -Dflume.monitoring settings on the command line",
            ),
            (&self.classpath, "--classpath", "Penstock runs no Java"),
            (&self.plugins_path, "--plugins-path", "Penstock runs no Java"),
            (&self.poll_interval, "--poll-interval", "a changed configuration needs a restart"),
        ];
        let given = flags
            .into_iter()
            .filter(|(value, ..)| value.is_some())
            .map(|(_, flag, why)| (flag, why));
        // What follows `=` may be a secret.
        let jvm = self
            .jvm_options
            .iter()
            .filter_map(|option| Some((option.split('=').next()?, "Penstock runs no Java")));
        given.chain(jvm).map(|(flag, why)| {
            Diagnostic::new(Severity::Note, format!("`{flag}` has no effect")).help(why)
        })
    }
}
