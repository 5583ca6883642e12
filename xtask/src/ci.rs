//! `cargo xtask ci`: every check, the quickest first.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, ensure};

/// A check's name, the cargo subcommand that it needs installed if any, and its arguments.
const CHECKS: &[(&str, Option<&str>, &str)] = &[
    ("rustfmt", Some("fmt"), "fmt --all --check"),
    ("rivals' rustfmt", Some("fmt"), "fmt --check --manifest-path xtask/rivals/Cargo.toml"),
    ("clippy", Some("clippy"), "clippy --locked --workspace --all-targets -- --deny warnings"),
    (
        "no Kafka",
        Some("clippy"),
        "clippy --locked --package agent --no-default-features -- --deny warnings",
    ),
    ("rustdoc", None, "doc --locked --workspace --no-deps --all-features"),
    // With all targets, each benchmark runs once too.
    ("tests", None, "test --locked --workspace --all-targets --no-fail-fast"),
    ("doc tests", None, "test --locked --workspace --doc"),
    ("faults", None, "xtask faults"),
    ("interop", None, "xtask interop"),
    ("benchmark", None, "xtask bench --check"),
];

fn cargo() -> Command {
    let mut cargo = crate::agent::cargo();
    cargo.env("RUSTDOCFLAGS", "--deny warnings");
    cargo
}

pub(crate) fn run() -> anyhow::Result<()> {
    let in_ci = crate::in_ci();
    let mut skipped = Vec::new();
    for &(name, needs, arguments) in CHECKS {
        let is_installed = |tool| {
            cargo().args([tool, "--version"]).output().is_ok_and(|output| output.status.success())
        };
        if !needs.is_none_or(is_installed) {
            ensure!(!in_ci, "{name} is not installed");
            skipped.push(name);
            continue;
        }
        println!("== {name}: cargo {arguments}");
        let start = Instant::now();
        let status = cargo().args(arguments.split(' ')).status().context("cannot run cargo")?;
        ensure!(status.success(), "{name} failed");
        println!("== {name} passed in {:.0?}", start.elapsed());
    }
    skipped.iter().for_each(|name| println!("== {name} was skipped: it is not installed"));
    Ok(())
}
