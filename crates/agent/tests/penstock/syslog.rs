//! The syslog sources. `cargo xtask interop syslog` adds `rsyslog`, `logger` and TLS.

use rstest::rstest;
use serde_json::{Value, json};

use crate::support::*;

fn site(kind: &str, keys: &str, more: &str) -> Site {
    let port = if kind == "multiport_syslogtcp" { "ports = 0" } else { "port = 0" };
    let own = format!("type = {kind}; host = 127.0.0.1; {port}; channels = c; {keys}");
    Site::new(&format!("a.sources = s\n{}{more}", under("a.sources.s", &own)))
}

/// Sends over one connection or in one datagram, and gives what is stored.
fn events(kind: &str, keys: &str, input: impl AsRef<[u8]>) -> Vec<Value> {
    let site = site(kind, keys, "");
    let agent = site.start_after("export TZ=EST5");
    if kind == "syslogudp" {
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").expect("a port");
        socket.send_to(input.as_ref(), agent.address("s")).expect("it is sent");
        wait_for("the datagram", || {
            (agent.metric("SOURCE.s", "EventAcceptedCount") > 0).then_some(())
        });
    } else {
        agent.exchange("s", input);
    }
    assert_eq!(agent.stop().0, 0);
    site.events("c")
}

const MODERN: &str = "<165>1 2003-10-11T22:14:15.003Z web.example app - ID47 [x y=\"1\"] text";
const MODERN_BODY: &str = "app - ID47 [x y=\"1\"] text";

#[rstest]
#[case("syslogtcp", MODERN, json!({"Facility": "20", "Severity": "5", "priority": "165", "version": "1", "timestamp": "1065910455003", "host": "web.example"}), MODERN_BODY)]
#[case("multiport_syslogtcp", MODERN, json!({"Facility": "20", "Severity": "5", "Priority": "165", "Version": "1", "timestamp": "1065910455003", "host": "web.example"}), MODERN_BODY)]
#[case("syslogudp", "<8>1 - - a\nb\n", json!({"Facility": "1", "Severity": "0", "priority": "8", "version": "1"}), "a\nb")]
#[case("syslogtcp", "<9>2003-10-11T17:14:15 ::1 a\r\n", json!({"Facility": "1", "Severity": "1", "priority": "9", "timestamp": "1065910455000", "host": "::1"}), "a")]
#[case("syslogtcp", "<13>Oct 11 22:14:15 su[1]: no host", json!({"Facility": "1", "Severity": "5"}), "<13>Oct 11 22:14:15 su[1]: no host")]
#[case("multiport_syslogtcp", "<13>text", json!({"flume.syslog.status": "Invalid"}), "<13>text")]
#[case("syslogtcp", "<>text\0", json!({"Facility": "0", "Severity": "0", "flume.syslog.status": "Invalid"}), "<>text")]
fn each_source_gives_flumes_headers(
    #[case] kind: &str,
    #[case] input: &str,
    #[case] headers: Value,
    #[case] body: &str,
) {
    assert_eq!(events(kind, "", input), [json!({"headers": headers, "body": body})]);
}

#[rstest]
#[case("syslogtcp", 17)]
#[case("multiport_syslogtcp", 12)]
fn a_time_without_a_zone_is_read_as_flume_reads_it(#[case] kind: &str, #[case] utc_hour: i64) {
    let event = &events(kind, "clientIPHeader = ip", "<13>Oct  1 12:00:00 h su: text")[0];
    let millis: i64 = event["headers"]["timestamp"].as_str().unwrap().parse().unwrap();
    assert_eq!(
        (millis / 3_600_000 % 24, &event["body"], &event["headers"]["ip"]),
        (utc_hour, &json!("su: text"), &json!("127.0.0.1"))
    );
}

#[rstest]
#[case("keepFields = all", MODERN, MODERN)]
#[case("keepFields = hostname priority", MODERN, &format!("<165>web.example {MODERN_BODY}"))]
#[case(
    r"format.regex = <(\\d+)>()(\\d+)/(\\w+)/(.*); format.dateFormat = yyyyMMdd",
    "<1>20240305/h/text",
    "text"
)]
#[case("delimiter = NUL", "<1>- h a\nb\0", "a\nb")]
fn keys_shape_the_body(#[case] keys: &str, #[case] input: &str, #[case] body: &str) {
    assert_eq!(
        events("syslogtcp", keys, input).iter().map(|event| &event["body"]).collect::<Vec<_>>(),
        [body]
    );
}

#[test]
fn bad_and_long_messages_are_kept_and_flagged_among_good_ones() {
    let (at_limit, over) = (format!("<1>- h {}", "x".repeat(2493)), "y".repeat(2501));
    let input =
        format!("10 <1>- h a\nb8 <1>- h c<{}>d\n{at_limit}\n{over}\n<1>- h e", "9".repeat(40));
    let shown = |event: &Value| {
        (
            event["body"].as_str().unwrap().len(),
            event["headers"]["flume.syslog.status"].as_str().map(String::from),
        )
    };
    let expected = [
        (3, None),
        (1, None),
        (43, Some("Invalid")),
        (2493, None),
        (2500, Some("Incomplete")),
        (1, Some("Incomplete")),
        (1, None),
    ];
    let expected = expected.map(|(bytes, status)| (bytes, status.map(String::from)));
    assert_eq!(events("syslogtcp", "", input).iter().map(shown).collect::<Vec<_>>(), expected);
    assert_eq!(
        events("syslogudp", "", format!("<1>- h {}", "z".repeat(8192)))
            .iter()
            .map(shown)
            .collect::<Vec<_>>(),
        [(8192, None)]
    );
}

#[test]
fn a_word_too_long_for_a_host_stays_in_the_body() {
    let [host, word] = [255, 256].map(|bytes| "h".repeat(bytes));
    let found = events("syslogtcp", "", format!("<1>- {host} a\n<1>- {word} b\n"));
    let shown = |event: &Value| (event["headers"]["host"].clone(), event["body"].clone());
    assert_eq!(
        found.iter().map(shown).collect::<Vec<_>>(),
        [(json!(host), json!("a")), (Value::Null, json!(format!("<1>- {word} b")))]
    );
}

#[test]
fn tcp_waits_for_a_full_channel() {
    let site = site("syslogtcp", "", &format!("{FILE_SINK}a.channels.c.capacity = 100"));
    site.write("out", "a file in the way of the sink's directory");
    let agent = site.start();
    std::thread::scope(|scope| {
        scope.spawn(|| agent.exchange("s", numbered(0..5000).replace("line", "<1>- h line")));
        wait_for("a backlog", || (agent.metric("SOURCE.s", "BacklogBytes") > 0).then_some(()));
        std::fs::remove_file(site.path("out")).unwrap();
    });
    agent.wait_for_metric("SINK.k", "EventDrainSuccessCount", 5000);
    assert!(site.output() == numbered(0..5000).as_bytes());
}
