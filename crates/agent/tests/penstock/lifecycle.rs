//! Starting, stopping, being killed, and being watched.

use rstest::rstest;
use rustix::fs::{XattrFlags, setxattr};
use rustix::process::Signal;

use crate::support::*;

#[rstest]
fn acknowledged_lines_survive_a_kill_and_the_first_scrape_is_right(
    #[values("file", "hybrid")] kind: &str,
) {
    let channel = format!("a.channels.c.type = {kind}\na.channels.c.maxFileSize = 256KiB\n");
    let site = Site::new(&channel);
    site.start().send_lines(&numbered(0..5000));

    let agent = site.start();
    let metrics = agent.metrics();
    assert_eq!(
        (&metrics["CHANNEL.c"]["ChannelSize"], &metrics["CHANNEL.c"]["EventLostCount"]),
        (&"5000".into(), &"0".into())
    );
    assert_eq!(metrics["CHANNEL.c"]["OverflowSize"].as_str(), (kind == "hybrid").then_some("5000"));
    assert!(
        agent.metric("CHANNEL.c", "OldestEventAgeMillis") > 0
            && agent.metric("CHANNEL.c", "DiskBytes") > 1 << 20
    );
    assert_has(&site.run("agent -f a.conf").err, &["is in use by another channel or process"]);
    drop(agent);

    site.configure(&format!("{channel}{FILE_SINK}a.sources ="));
    site.start().wait_for_metric("SINK.k", "EventDrainSuccessCount", 5000);
    assert_eq!(site.output(), numbered(0..5000).as_bytes());
}

#[test]
fn a_backlog_far_above_memory_in_more_files_than_descriptors_drains() {
    let channel = "a.channels.c.type = hybrid\na.channels.c.byteCapacity = 64KiB\na.channels.c.maxFileSize = 16KiB\n";
    let site = Site::new(channel);
    site.start().send_lines(&numbered(0..5000));
    assert!(site.files("data").len() > 128);

    site.configure(&format!("{channel}{FILE_SINK}"));
    site.start_after("ulimit -n 64").wait_for_metric("SINK.k", "EventDrainSuccessCount", 5000);
    assert_eq!(site.output(), numbered(0..5000).as_bytes());
}

#[test]
fn a_stop_saves_what_was_acknowledged_from_memory() {
    let site = Site::new(
        "a.channels.c.type = hybrid\na.channels.c.ack = memory\na.channels.c.spillAfter = 1h
         a.channels.c.dataDirs =\na.channels.c.checkpointDir =",
    );
    let agent = site.start();
    agent.send_lines(&numbered(0..50));
    assert_eq!(
        (agent.metric("CHANNEL.c", "MemorySize"), agent.metric("CHANNEL.c", "SyncCount")),
        (50, 0)
    );
    agent.signal(Signal::HUP);
    agent.wait_for_log("reloaded, and started nothing");
    assert_eq!(agent.stop().0, 0);
    assert!(site.path("home/.penstock/a/c/checkpoint/queue.checkpoint").exists());
    assert_eq!(site.start().metric("CHANNEL.c", "ChannelSize"), 50);
}

const BLOCKED_MEMORY: &str =
    "a.channels.c.type = memory\na.channels.c.dataDirs =\na.channels.c.checkpointDir =\n";

fn blocked(timeout: &str) -> (Site, Agent) {
    let site = Site::new(&format!("{FILE_SINK}{BLOCKED_MEMORY}a.shutdownTimeout = {timeout}"));
    site.write("out", "a file in the way of the sink's directory");
    let agent = site.start();
    agent.send_lines(&numbered(0..7));
    (site, agent)
}

#[test]
fn a_stop_drains_a_memory_channel() {
    let (site, agent) = blocked("1h");
    agent.signal(Signal::INT);
    agent.wait_for_log("stopping");
    std::fs::remove_file(site.path("out")).unwrap();
    agent.wait_for_log("agent a: stopped");
    assert_eq!(site.output(), numbered(0..7).as_bytes());
}

#[test]
fn a_stop_that_cannot_drain_counts_its_loss_and_fails() {
    let (_site, agent) = blocked("15s");
    let (status, log) = agent.stop();
    assert_has(&log, &["channel c: lost events: 7 undelivered events are only in memory"]);
    assert_eq!(status, 1);
}

#[test]
fn a_second_signal_stops_at_once() {
    let (_site, agent) = blocked("1h");
    agent.signal(Signal::INT);
    agent.wait_for_log("stopping");
    let (status, log) = agent.stop();
    assert_has(&log, &["stopped at once"]);
    assert_eq!(status, 1);
}

#[test]
fn a_signal_that_is_delivered_twice_counts_once() {
    let (site, agent) = blocked("1h");
    (0..1000).for_each(|_| agent.signal(Signal::TERM));
    agent.wait_for_log("stopping");
    std::fs::remove_file(site.path("out")).unwrap();
    agent.wait_for_log("agent a: stopped");
    assert_eq!(site.output(), numbered(0..7).as_bytes());
}

#[test]
fn a_port_in_use_stops_the_start() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let site = Site::new(&format!("a.sources.json.port = {}", taken.local_addr().unwrap().port()));
    let started = site.run("agent -f a.conf");
    assert_has(&started.err, &["cannot start source json: cannot listen on 127.0.0.1:"]);
    assert_eq!(started.status, 1);
}

#[test]
fn generated_batches_are_split_to_fit_the_channel() {
    let site = Site::new(&format!(
        "{FILE_SINK}a.sources = s\na.sources.s.type = seq\na.sources.s.channels = c\na.sources.s.totalEvents = 2500
         a.sources.s.batchSize = 1000\na.sinks.k.sink.batchSize = 1000\na.channels.c.transactionCapacity = 100"
    ));
    site.start().wait_for_metric("SINK.k", "EventDrainSuccessCount", 2500);
    assert_eq!(
        site.output(),
        (0..2500).map(|number| format!("{number}\n")).collect::<String>().as_bytes()
    );
}

#[test]
fn the_logger_shows_stress_events_as_flume_does() {
    let site = Site::new(
        "a.sources = s\na.sources.s.type = org.apache.flume.source.StressSource\na.sources.s.channels = c d
         a.sources.s.size = 2\na.sources.s.batchSize = 2\na.sources.s.maxTotalEvents = 3
         a.channels = c d\na.channels.d.type = memory
         a.sinks = k n\na.sinks.k.type = logger\na.sinks.k.channel = c\na.sinks.n.type = null\na.sinks.n.channel = d",
    );
    let agent = site.start();
    ["SINK.k", "SINK.n"]
        .into_iter()
        .for_each(|sink| agent.wait_for_metric(sink, "EventDrainSuccessCount", 3));
    let line = format!("Event: {{ headers:{{}} body: {:48}.. }}", "7F 7F");
    assert_eq!(agent.stop().1.matches(&line).count(), 3);
}

#[test]
fn files_roll_and_none_is_empty() {
    let site = Site::new(&format!(
        "{FILE_SINK}a.sinks.k.sink.rollInterval = 1ms\na.sinks.k.sink.pathManager.prefix = app-\na.sinks.k.sink.pathManager.extension = log"
    ));
    let agent = site.start();
    let mut sent = 0;
    wait_for("three files", || {
        agent.send_lines("x\n");
        sent += 1;
        agent.wait_for_metric("SINK.k", "EventDrainSuccessCount", sent);
        (site.files("out/logs").len() == 3).then_some(())
    });
    assert_eq!(agent.stop().0, 0);
    for (number, (path, content)) in (1..).zip(site.files("out/logs")) {
        assert_has(&path.to_string_lossy(), &["/app-1", &format!("-{number}.log")]);
        assert!(!content.is_empty());
    }
}

#[test]
fn half_a_line_left_by_a_kill_is_cut_and_other_files_are_left_alone() {
    let site = Site::new(FILE_SINK);
    site.write("out/logs/0-someone-elses", "no newline");
    if setxattr(site.path("a.conf"), "user.probe", b"", XattrFlags::empty()).is_err() {
        assert!(
            std::env::var_os("CI").is_none(),
            "the scratch directory has no extended attributes"
        );
        return say_skipped("no extended attributes here");
    }
    let agent = site.start();
    agent.send_lines("whole\n");
    agent.wait_for_metric("SINK.k", "EventDrainSuccessCount", 1);
    drop(agent);
    std::fs::write(&site.files("out/logs")[1].0, "whole\nha").unwrap();

    site.start().wait_for_log("cut an unfinished line of 2 bytes");
    assert_eq!(site.output(), b"no newlinewhole\n");
}

#[test]
fn metrics_have_flumes_shape() {
    let site = Site::new("a.channels.c.capacity = 8");
    let agent = site.start();
    agent.send_lines("x\n");
    let metrics = agent.metrics();
    assert_eq!(
        metrics.as_object().unwrap().keys().collect::<Vec<_>>(),
        ["CHANNEL.c", "SOURCE.json", "SOURCE.lines"]
    );
    for (name, value) in [
        ("Type", "CHANNEL"),
        ("StopTime", "0"),
        ("ChannelFillPercentage", "12.5"),
        ("EventPutSuccessCount", "1"),
    ] {
        assert_eq!(metrics["CHANNEL.c"][name], value);
    }
    let status = |start| agent.request("monitoring", start, "", "").0;
    assert_eq!(["GET /METRICS", "GET /", "GET /x", "OPTIONS /"].map(status), [200, 200, 404, 403]);
}

#[test]
fn a_log_that_nobody_reads_does_not_hold_up_a_stop() {
    let site = Site::new(
        "a.shutdownTimeout = 15s\na.sinks = k\na.sinks.k.type = logger\na.sinks.k.channel = c",
    );
    site.write("events", "{\"body\": \"x\"}\n".repeat(5000));
    assert_eq!(site.run("channel load -f a.conf events").status, 0);
    // The pipe stays open, and nothing ever reads it.
    let agent = site.spawn("mkfifo pipe && exec 2<>pipe");
    let depth = || site.run("channel dump -f a.conf").out.lines().count();
    wait_for("the sink to start", || (depth() < 5000).then_some(()));
    assert_eq!(agent.stop().0, 0);
    assert!(depth() > 2500, "events that were not written count as delivered");
}

#[test]
fn a_file_that_was_cut_under_the_sink_gets_no_hole() {
    let site = Site::new(&format!("{FILE_SINK}a.sinks.k.sink.rollInterval = 0"));
    let agent = site.start();
    agent.send_lines("before\n");
    agent.wait_for_metric("SINK.k", "EventDrainSuccessCount", 1);
    std::fs::write(&site.files("out/logs")[0].0, "").unwrap();
    agent.send_lines("after\n");
    agent.wait_for_metric("SINK.k", "EventDrainSuccessCount", 2);
    assert_eq!(site.output(), b"after\n");
}
