//! JSON over HTTP.

use std::io::Write;

use crate::support::*;

fn events(count: usize) -> String {
    format!("[{}]", vec![r#"{"body": "x"}"#; count].join(","))
}

#[test]
fn headers_and_bodies_are_stored_in_the_requests_charset() {
    let site = Site::new("");
    let agent = site.start();
    assert_eq!(
        agent.post(r#"[{"headers": {"z": "1", "a": 2.50}, "body": "é\n"}, {}]"#),
        (200, String::new())
    );
    let wide: Vec<u8> =
        "\u{feff}[{\"body\": \"é\"}]".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(
        agent
            .request("json", "GET /any", "content-type: application/json; charset=UTF-16\r\n", wide)
            .0,
        200
    );
    assert_eq!(
        site.run("channel dump -f a.conf").out.lines().collect::<Vec<_>>(),
        [
            r#"{"headers":{"z":"1","a":"2.50"},"body":"é\n"}"#,
            r#"{"headers":{},"body":""}"#,
            r#"{"headers":{},"bodyBase64":"/v8A6Q=="}"#
        ]
    );
}

#[test]
fn what_is_refused_is_refused_whole_and_with_its_reason() {
    let site = Site::new("a.channels.c.transactionCapacity = 100\na.channels.c.maxFileSize = 1MiB");
    let agent = site.start();
    let big = |bytes| format!(r#"{{"body": "{}"}}"#, "x".repeat(bytes));
    for (body, status, reason) in [
        (br#"[{"body": "good"}, {"body": [1]}]"#.to_vec(), 400, "line 1, column 29"),
        (b"[{\"body\": \"\xe9\"}]".to_vec(), 400, "not valid UTF-8 at byte 11"),
        (events(101).into(), 413, "101 events exceeds the limit of 100 (transactionCapacity)"),
        (format!("[{0},{0}]", big(600_000)).into(), 413, "1200010 bytes exceeds the limit of"),
        (format!("[{}]", big((16 << 20) + 1)).into(), 413, "limit of 16777216 for an event"),
    ] {
        let answer = agent.post(body);
        assert_has(&answer.1, &[reason]);
        assert_eq!(answer.0, status);
    }
    assert_eq!(
        agent.request("json", "POST /", "content-type: text/plain; charset=gbk\r\n", "[]").0,
        415
    );
    assert_eq!(
        ["TRACE /", "PUT /"].map(|start| agent.request("json", start, "", "").0),
        [403, 405]
    );
    let claimed = agent.exchange("json", "POST / HTTP/1.1\r\ncontent-length: 67108865\r\n\r\n");
    assert_has(&claimed, &["413", "limit of 67108864 bytes"]);
    assert_eq!(agent.metric("CHANNEL.c", "ChannelSize"), 0);
}

#[test]
fn a_full_required_channel_refuses_for_all_and_an_optional_one_just_misses() {
    let site = Site::new(
        "a.channels = c small tiny
         a.channels.c.keep-alive = 20ms
         a.channels.small.type = memory
         a.channels.small.capacity = 10
         a.channels.small.keep-alive = 20ms
         a.channels.tiny.type = memory
         a.channels.tiny.capacity = 5
         a.channels.tiny.keep-alive = 1h
         a.sources.json.channels = c small tiny
         a.sources.json.selector.optional = tiny",
    );
    let agent = site.start();
    assert_eq!([agent.post(events(4)).0, agent.post(events(4)).0], [200, 200]);
    let refusal = "channel small: the channel is full: it is at its capacity of 10 events\n";
    assert_eq!(agent.post(events(4)), (503, refusal.to_owned()));
    assert_eq!(
        ["c", "small", "tiny"].map(|name| agent.metric(&format!("CHANNEL.{name}"), "ChannelSize")),
        [8, 8, 4]
    );
    assert_eq!(agent.metric("SOURCE.json", "OptionalChannelMissCount"), 4);
}

#[test]
fn clients_that_stall_do_not_hold_up_a_stop() {
    let site = Site::new("a.shutdownTimeout = 1h");
    let agent = site.start();
    let mut stalled = [agent.connect("json"), agent.connect("json"), agent.connect("lines")];
    stalled[0].write_all(b"POST / HTTP/1.1\r\ncontent-length: 100\r\n\r\n[").unwrap();
    stalled[2].write_all(b"half a li").unwrap();
    agent.wait_for_metric("SOURCE.json", "OpenConnectionCount", 2);
    assert_eq!(agent.stop().0, 0);
    assert_eq!(site.run("channel dump -f a.conf").out, "");
}

#[test]
fn a_request_that_waits_for_room_is_answered_at_a_stop() {
    let site = Site::new("a.channels.c.capacity = 1\na.channels.c.keep-alive = 1h");
    let agent = site.start();
    assert_eq!(agent.post(events(1)).0, 200);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| agent.post(events(1)).0);
        agent.wait_for_metric("SOURCE.json", "EventReceivedCount", 2);
        agent.signal(rustix::process::Signal::TERM);
        assert_eq!(waiting.join().unwrap(), 503);
    });
}
