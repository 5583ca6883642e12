//! Changing a running agent's configuration, and mending what fails.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use rstest::rstest;

use crate::support::*;
use crate::web::Web;

const MEMORY: &str =
    "a.channels.c.type = memory\na.channels.c.dataDirs =\na.channels.c.checkpointDir =\n";

fn say(mut stream: &TcpStream, line: &str) {
    stream.write_all(line.as_bytes()).expect("it is sent");
    assert_eq!(BufReader::new(stream).lines().next().expect("an answer").expect("text"), "OK");
}

#[rstest]
fn a_sink_that_hangs_or_is_refused_is_replaced_and_all_else_lives_on(
    #[values("", MEMORY)] channel: &str,
    #[values(true, false)] hangs: bool,
) {
    let (silent, web) = (TcpListener::bind("127.0.0.1:0").unwrap(), Web::with_status(|_| 200));
    let port = if hangs { silent.local_addr().unwrap().port() } else { free_port() };
    let bad = web.sink("k", &format!("endpoint = http://127.0.0.1:{port}/; requestTimeout = 1h"));
    let site = Site::new(&format!("{channel}{bad}"));
    let agent = site.start();
    let client = agent.connect("lines");
    say(&client, "before\n");
    wait_for("an attempt", || (agent.metric("SINK.k", "EventDrainAttemptCount") > 0).then_some(()));
    site.configure(&format!("{channel}{}", web.sink("k", "")));
    assert!(agent.reload().ends_with("reloaded, and started sink k"));
    say(&client, "after\n");
    agent.wait_for_metric("CHANNEL.c", "ChannelSize", 0);
    assert_eq!(web.accepted(), ["before", "after"]);
}

#[test]
fn a_bad_file_or_a_taken_port_leaves_the_old_configuration_running() {
    let (port, taken) = (
        format!("a.sources.lines.port = {}\n", free_port()),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let site = Site::new(&format!("{MEMORY}{port}"));
    let agent = site.start();
    agent.send_lines("one\n");
    let clash = format!(
        "a.sources.lines.port = {}\na.channels.c.capacity = 500",
        taken.local_addr().unwrap().port()
    );
    for (change, shown) in [
        ("a.channels.c.capacity = hunter2", "it has an error on line"),
        (&clash, "Address already in use"),
    ] {
        site.configure(&format!("{MEMORY}{port}{change}"));
        assert_has(&agent.reload(), &["not reloaded"]);
        let (status, health) = agent.get("/health");
        assert_has(&health, &["degraded", "the earlier one still runs", shown]);
        assert!(status == 200 && !health.contains("hunter2"));
        agent.send_lines("more\n");
    }
    site.configure(&format!("{MEMORY}{port}{FILE_SINK}"));
    agent.reload();
    agent.wait_for_metric("CHANNEL.c", "ChannelSize", 0);
    assert_eq!(site.output(), b"one\nmore\nmore\n");
    assert_has(&agent.get("/health").1, &["\"ok\""]);
}

#[test]
fn a_memory_channel_keeps_its_events_as_it_is_changed_and_is_not_shrunk_or_removed_with_them() {
    let site = Site::new(MEMORY);
    let agent = site.start();
    agent.send_lines(&numbered(0..50));
    let elsewhere = "a.channels = d\na.channels.d.type = memory\na.sources.lines.channels = d\na.sources.json.channels = d";
    for (change, outcome) in [
        ("a.channels.c.capacity = 10", "cannot take the events"),
        (elsewhere, "50 undelivered events"),
    ] {
        site.configure(&format!("{MEMORY}{change}"));
        assert_has(&agent.reload(), &["not reloaded", outcome]);
    }
    site.configure("");
    assert_has(&agent.reload(), &["started channel c"]);
    drop(agent);
    assert_eq!(site.bodies("c").join("\n") + "\n", numbered(0..50));
}

#[test]
fn removing_a_channel_that_holds_events_is_reported() {
    let site = Site::new("");
    let agent = site.start();
    agent.send_lines("a\nb\n");
    site.configure(MEMORY);
    agent.reload();
    assert_has(&agent.get("/health").1, &["channel c was removed with 2 event(s) in data"]);
    site.configure("");
    agent.reload();
    assert_eq!(agent.metric("CHANNEL.c", "ChannelSize"), 2);
    assert_has(&agent.get("/health").1, &["\"ok\""]);
}

#[test]
fn a_port_refuses_nobody_while_its_source_restarts() {
    let port = free_port();
    let with = |length: u32| {
        format!("a.sources.lines.port = {port}\na.sources.lines.max-line-length = {length}")
    };
    let site = Site::new(&with(500));
    let agent = site.start();
    std::thread::scope(|scope| {
        let reloads = scope.spawn(|| {
            for length in 501..511 {
                site.configure(&with(length));
                assert!(agent.reload().ends_with("started source lines"));
            }
        });
        while !reloads.is_finished() {
            let mut client = TcpStream::connect(("127.0.0.1", port)).unwrap();
            // Waiting for an answer or the close keeps the port's queue short.
            let _ = client
                .write_all(b"x\n")
                .and_then(|()| BufReader::new(client).read_line(&mut String::new()));
        }
    });
}

#[test]
fn a_changed_file_is_noticed_and_the_log_can_be_json() {
    let site = Site::new("a.channels.c.colour = red");
    let agent = site.spawn_with("true", "--poll-interval 1 --log-format json", Stdio::null());
    agent.wait_for_log(": started");
    site.configure(FILE_SINK);
    agent.wait_for_log("sink k");
    let (status, log) = agent.stop();
    let lines: Vec<serde_json::Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|line| line["timestamp"].is_string() && line["message"].is_string()));
    assert_eq!((status, &lines[0]["level"]), (0, &"WARN".into()));
}

#[test]
fn a_tailed_file_goes_on_once_across_a_reload_of_its_source() {
    let tail = |batch: u32| {
        let keys = format!(
            "type = TAILDIR; channels = c; positionFile = p.json; filegroups = g; filegroups.g = ./in/a.log; batchSize = {batch}"
        );
        format!(
            "a.sources = t\n{}{FILE_SINK}a.channels.c.type = hybrid",
            under("a.sources.t", &keys)
        )
    };
    let site = Site::new(&tail(10));
    site.write("in/a.log", numbered(0..100));
    let agent = site.start();
    agent.wait_for_metric("SINK.k", "EventDrainSuccessCount", 100);
    site.configure(&tail(20));
    assert!(agent.reload().ends_with("started source t"));
    site.append("in/a.log", numbered(100..200));
    wait_for("the lines", || (site.output().len() >= numbered(0..200).len()).then_some(()));
    assert_eq!(site.output(), numbered(0..200).as_bytes());
}
