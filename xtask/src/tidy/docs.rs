//! The pages' links lead somewhere, and their commands are ones that the binary takes.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use crate::agent::{binary, workspace};
use crate::java::output;

fn pages() -> Result<Vec<(PathBuf, String)>> {
    let list = |dir| {
        fs::read_dir(workspace().join(dir))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    };
    let paths = list("docs")
        .chain(list("crates").map(|dir| dir.join("README.md")))
        .chain([workspace().join("README.md")]);
    let read = |path: PathBuf| {
        Ok((path.clone(), fs::read_to_string(&path).with_context(|| path.display().to_string())?))
    };
    paths.filter(|path| path.extension().is_some_and(|own| own == "md")).map(read).collect()
}

pub(super) fn check_links() -> Result<()> {
    let link = Regex::new(r"\]\(([\w./-]*)#?([\w-]*)\)")?;
    let anchor = |heading: &str| {
        heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-")
            .replace([':', ',', '`'], "")
    };
    for (page, text) in pages()? {
        for (whole, [file, wanted]) in link.captures_iter(&text).map(|found| found.extract()) {
            let path = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = |text: String| {
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            let leads_somewhere = path.exists()
                && (wanted.is_empty() || fs::read_to_string(path).is_ok_and(has_anchor));
            ensure!(leads_somewhere, "{}: {whole} leads nowhere", page.display());
        }
    }
    Ok(())
}

/// Each verb must exist, and each flag be in its help.
pub(super) fn check_commands() -> Result<()> {
    let command =
        Regex::new(r"(?m)(?:^    |`)(penstock|cargo xtask) ((?:channel )?[a-z][a-z-]*)([^`#\n]*)")?;
    for (page, text) in pages()? {
        for (whole, [program, verb, rest]) in
            command.captures_iter(&text).map(|found| found.extract())
        {
            let program =
                if program == "penstock" { binary()?.to_owned() } else { std::env::current_exe()? };
            let place = || format!("{}: {whole}", page.display());
            let help = output(Command::new(program).args(verb.split(' ')).arg("--help"))
                .with_context(place)?;
            for flag in
                rest.split([' ', '[', ']']).filter(|word| word.len() > 1 && word.starts_with('-'))
            {
                ensure!(
                    help.split([' ', ',', '\n']).any(|own| own == flag),
                    "{}: it has no {flag}",
                    place()
                );
            }
        }
    }
    Ok(())
}
