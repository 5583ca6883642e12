//! `cargo xtask interop`: events go from Penstock through a real Flume agent to Penstock, over
//! each protocol, and must arrive unchanged.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::agent::{self, Agent, wait_until};
use crate::java::{Project, Server, free_ports};

/// Each route's name, its type, a key for all four ends, and one for Penstock's sink alone.
const ROUTES: [(&str, &str, &str, &str); 5] = [
    ("avro", "avro", "", ""),
    ("deflate", "avro", "compression-type = deflate", ""),
    ("pipelined", "avro", "", "maxInFlight = 8"),
    ("compact", "thrift", "", ""),
    ("binary", "thrift", "protocol = binary", ""),
];
const EVENTS: usize = 2000;

/// A configuration with one of these kinds of component for each route.
fn configuration(kinds: &[&str], keys: impl Fn(usize, &str) -> Vec<String>) -> String {
    let mut text = String::new();
    for kind in kinds {
        let _ = writeln!(text, "a.{kind} = {}", ROUTES.map(|route| route.0).join(" "));
        for (index, (name, ..)) in ROUTES.iter().enumerate() {
            for key in keys(index, kind).iter().filter(|key| !key.is_empty()) {
                let _ = writeln!(text, "a.{kind}.{name}.{key}");
            }
        }
    }
    text
}

fn rpc_keys(route: usize, kind: &str, port: u16) -> Vec<String> {
    let (name, protocol, shared, _) = ROUTES[route];
    let (host, channel) =
        if kind == "sources" { ("bind", "channels") } else { ("hostname", "channel") };
    vec![
        format!("type = {protocol}"),
        format!("{host} = 127.0.0.1"),
        format!("port = {port}"),
        format!("{channel} = {name}"),
        shared.into(),
    ]
}

fn channel_keys(dir: &Path, route: usize) -> Vec<String> {
    let dir = dir.join(ROUTES[route].0).display().to_string();
    vec![
        "type = file".into(),
        format!("checkpointDir = {dir}"),
        format!("dataDirs = {dir}"),
        "maxFileSize = 20MiB".into(),
    ]
}

fn event(number: usize) -> Value {
    let headers =
        json!({"number": number.to_string(), "城市": "", "long": "v".repeat(number % 300)});
    match number % 3 {
        0 => json!({"headers": {}, "body": format!("{number}{}", "é".repeat(number * 7 % 9000))}),
        1 => json!({"headers": headers, "body": ""}),
        _ => json!({"headers": headers, "bodyBase64": "AAEKf4D/"}),
    }
}

fn channel_tool(config: &Path, channel: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(agent::binary()?);
    let output = command
        .arg("channel")
        .args(arguments)
        .args(["--channel", channel, "-f"])
        .arg(config)
        .output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn start(config: &Path) -> Result<Agent> {
    let mut agent = Agent::spawn(&[], config, &config.with_extension("log"))?;
    agent.wait_started().map(|()| agent)
}

fn relay(dir: &Path, flume: &Project, collector: &Agent) -> Result<(Server, Vec<u16>)> {
    let address =
        |route: &(&str, _, _, _)| Ok(collector.address(&format!("source {}", route.0))?.port());
    let onward = ROUTES.iter().map(address).collect::<Result<Vec<_>>>()?;
    let ports = free_ports(ROUTES.len())?;
    let text = configuration(&["sources", "channels", "sinks"], |route, kind| match kind {
        "channels" => {
            vec!["type = memory".into(), "capacity = 10000".into(), "keep-alive = 1".into()]
        }
        "sources" => rpc_keys(route, kind, ports[route]),
        _ => rpc_keys(route, kind, onward[route]),
    });
    fs::write(dir.join("flume.conf"), text)?;
    let mut java = flume.java();
    java.args(["-Xmx512m", "org.apache.flume.node.Application", "-n", "a", "-f", "flume.conf"]);
    Ok((Server::start(java.current_dir(dir), &dir.join("flume.out"))?, ports))
}

pub(crate) fn run() -> Result<()> {
    let scratch = agent::scratch()?;
    let dir = scratch.path();
    let project = Project::build("flume")?;
    let (far, near, input) =
        (dir.join("collector.conf"), dir.join("edge.conf"), dir.join("events"));
    let keys = |route, kind: &str| {
        if kind == "channels" {
            channel_keys(&dir.join("collector"), route)
        } else {
            rpc_keys(route, kind, 0)
        }
    };
    fs::write(&far, configuration(&["sources", "channels"], keys))?;
    let collector = start(&far)?;
    let (mut flume, ports) = relay(dir, &project, &collector)?;

    let keys = |route, kind: &str| match kind {
        "channels" => channel_keys(&dir.join("edge"), route),
        _ => [rpc_keys(route, kind, ports[route]), vec![ROUTES[route].3.into()]].concat(),
    };
    fs::write(&near, configuration(&["channels", "sinks"], keys))?;
    let sent: Vec<Value> = (0..EVENTS).map(event).collect();
    fs::write(&input, sent.iter().map(|event| format!("{event}\n")).collect::<String>())?;
    for (name, ..) in ROUTES {
        channel_tool(&near, name, &["load", &input.to_string_lossy()])?;
    }
    let edge = start(&near)?;

    for (name, _, _, own_key) in ROUTES {
        let depth = |agent: &Agent| agent.metrics()?.get(&format!("CHANNEL.{name}"), "ChannelSize");
        wait_until(&format!("{name} has carried every event"), || {
            ensure!(
                flume.0.try_wait()?.is_none(),
                "Flume ended: {}",
                fs::read_to_string(dir.join("flume.out"))?
            );
            Ok(depth(&edge)? == 0 && depth(&collector)? >= EVENTS as u64)
        })
        .with_context(|| edge.log().unwrap_or_default() + &collector.log().unwrap_or_default())?;
        let lines = channel_tool(&far, name, &["dump"])?;
        let (mut arrived, mut expected) = (
            lines.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?,
            sent.clone(),
        );
        if !own_key.is_empty() {
            // Flume stores pipelined calls in any order.
            [&mut arrived, &mut expected]
                .into_iter()
                .for_each(|events| events.sort_by_cached_key(Value::to_string));
        }
        ensure!(
            arrived == expected,
            "{name}: the {} events that arrived are not the {EVENTS} that were sent",
            arrived.len()
        );
        println!("{name}: {EVENTS} events passed through Flume 1.11 unchanged");
    }
    Ok(())
}
