//! `cargo xtask tidy`: the workspace's own rules.

mod api;
mod docs;
mod names;
mod packages;
mod record;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Adds what is new in the public API and among the names to their records.
    #[arg(long)]
    record: bool,
}

/// The API is read from what `cargo doc --workspace --no-deps --all-features` has made.
pub(crate) fn run(arguments: &Arguments) -> anyhow::Result<()> {
    packages::check_layers()?;
    packages::check_licences()?;
    docs::check_links()?;
    docs::check_commands()?;
    docs::check_settings()?;
    names::check(arguments.record)?;
    api::check(arguments.record)
}
