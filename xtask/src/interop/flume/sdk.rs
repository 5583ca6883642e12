//! A Java program that sends through Flume's SDK.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{ChildStdin, ChildStdout, Stdio};

use anyhow::{Context, Result, bail};

use crate::java::{Project, Server};

pub(super) struct Sdk {
    input: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
    _process: Server,
}

impl Sdk {
    /// `properties` has `;` between them.
    pub(super) fn start(project: &Project, port: u16, properties: &str) -> Result<Self> {
        let mut java = project.java();
        java.args(["Sdk", "hosts = h", &format!("hosts.h = 127.0.0.1:{port}")])
            .args(properties.split(';'));
        let mut child =
            java.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        Ok(Self { input, answers: BufReader::new(output).lines(), _process: Server(child) })
    }

    /// Makes one call, and gives `OK` or the exception.
    pub(super) fn call(&mut self, bodies: &[String]) -> Result<String> {
        self.input.write_all(format!("{}\n", bodies.join(" ")).as_bytes())?;
        for line in &mut self.answers {
            if let Some(answer) = line?.strip_prefix("answer ") {
                return Ok(answer.to_owned());
            }
        }
        bail!("the SDK's program ended")
    }
}
