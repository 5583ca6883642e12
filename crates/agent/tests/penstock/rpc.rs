//! Avro and Thrift, from a client and between agents.

use std::io::{Read, Write};

use flume_rpc::{Batch, CallEncoder, Client, ClientError, ClientOptions, Layers, Protocol};
use rstest::rstest;

use crate::support::*;

fn collector(kind: &str, more: &str) -> Site {
    Site::new(&format!(
        "a.sources = rpc\na.sources.rpc.type = {kind}\na.sources.rpc.bind = 127.0.0.1\na.sources.rpc.port = 0
         a.sources.rpc.channels = c\n{more}"
    ))
}

fn edge(kind: &str, address: &str, more: &str) -> Site {
    let (host, port) = address.split_once(':').expect("it has a port");
    Site::new(&format!(
        "a.sinks = k\na.sinks.k.type = {kind}\na.sinks.k.channel = c\na.sinks.k.hostname = {host}\na.sinks.k.port = {port}\n{more}"
    ))
}

fn bodies(count: usize) -> [Batch; 1] {
    [std::iter::repeat_n("x", count).collect()]
}

#[rstest]
#[case("avro", "", "")]
#[case("avro", "compression-type = deflate", "a.sinks.k.maxInFlight = 8")]
#[case("thrift", "", "a.sinks.k.reset-connection-interval = 1ms")]
#[case("thrift", "protocol = binary", "")]
fn events_cross_a_hop_whole_and_in_order(
    #[case] kind: &str,
    #[case] both: &str,
    #[case] sink: &str,
) {
    let key =
        |prefix: &str| if both.is_empty() { String::new() } else { format!("{prefix}.{both}\n") };
    let far = collector(kind, &key("a.sources.rpc"));
    let collector = far.start();
    let near = edge(kind, &collector.address("rpc"), &(key("a.sinks.k") + sink));
    let events: String = (0..2000)
        .map(|n| format!("{{\"headers\":{{\"n\":\"{n}\",\"城\":\"\"}},\"bodyBase64\":\"AP8=\"}}\n"))
        .collect();
    near.write("events", &events);
    assert_eq!(near.run("channel load -f a.conf events").status, 0);
    near.start().wait_for_metric("SINK.k", "EventDrainSuccessCount", 2000);
    assert!(far.run("channel dump -f a.conf").out == events);
}

#[rstest]
fn a_full_collector_holds_the_edge_back_and_nothing_is_lost(#[values(1, 4)] in_flight: u32) {
    let small = format!("{FILE_SINK}a.channels.c.capacity = 100\na.channels.c.keep-alive = 1ms");
    let far = collector("avro", &small);
    far.write("out", "a file in the way of the sink's directory");
    let collector = far.start();
    let near = edge(
        "avro",
        &collector.address("rpc"),
        &format!("a.sinks.k.batch-size = 50\na.sinks.k.maxInFlight = {in_flight}"),
    );
    let edge = near.start();
    edge.send_lines(&numbered(0..400));
    edge.wait_for_log("the server answered FAILED");
    std::fs::remove_file(far.path("out")).unwrap();
    edge.wait_for_metric("CHANNEL.c", "ChannelSize", 0);
    collector.wait_for_metric("CHANNEL.c", "ChannelSize", 0);

    let output = String::from_utf8(far.output()).unwrap();
    let distinct: std::collections::BTreeSet<_> = output.lines().collect();
    assert_eq!(Vec::from_iter(distinct), Vec::from_iter(numbered(0..400).lines()));
    assert!(in_flight > 1 || output == numbered(0..400));
}

#[test]
fn a_peer_that_never_answers_is_timed_out_and_a_stop_is_not_held_up() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let site =
        edge("avro", &silent.local_addr().unwrap().to_string(), "a.sinks.k.request-timeout = 1000");
    let agent = site.start();
    agent.send_lines("kept\n");
    agent.wait_for_log("no answer within 1s");
    assert_eq!(agent.stop().0, 0);
    assert_has(&site.run("channel dump -f a.conf").out, &["kept"]);
}

#[rstest]
#[case("avro", Protocol::Avro)]
#[case("thrift", Protocol::ThriftCompact)]
fn full_and_never_fitting_are_told_apart_on_one_connection(
    #[case] kind: &str,
    #[case] protocol: Protocol,
) {
    let site = collector(
        kind,
        "a.channels.c.capacity = 15\na.channels.c.transactionCapacity = 10\na.channels.c.keep-alive = 1ms",
    );
    let agent = site.start();
    let mut options = ClientOptions::default();
    options.protocol = protocol;
    let mut client = Client::connect(agent.address("rpc"), &options).unwrap();
    assert_has(
        &client.append(bodies(11)).unwrap_err().to_string(),
        &["limit of 10 events (transactionCapacity)"],
    );
    client.append(bodies(10)).unwrap();
    assert!(matches!(client.append(bodies(10)), Err(ClientError::Failed)));
    client.append(bodies(5)).unwrap();
    assert_eq!(agent.metric("CHANNEL.c", "ChannelSize"), 15);
}

#[test]
fn pipelined_calls_are_stored_in_order_and_share_syncs() {
    let site = collector("avro", "");
    let agent = site.start();
    let (mut encoder, mut calls) = (CallEncoder::new(Protocol::Avro), Vec::new());
    for number in 0..1000 {
        encoder.encode(&[[number.to_string()].into_iter().collect()], &mut calls);
    }
    let mut stream = agent.connect("rpc");
    stream.write_all(&calls).unwrap();
    stream.read_exact(&mut [0; 4 + 1000 * 23]).unwrap();
    assert!(agent.metric("CHANNEL.c", "SyncCount") < 1000);
    let expected: String =
        (0..1000).map(|n| format!("{{\"headers\":{{}},\"body\":\"{n}\"}}\n")).collect();
    assert!(site.run("channel dump -f a.conf").out == expected);
}

#[test]
fn false_lengths_and_inflating_input_are_cut_off_while_a_good_client_goes_on() {
    let site =
        collector("avro", "a.sources.rpc.compression-type = deflate\na.maxBufferedBytes = 4MiB");
    let agent = site.start();
    let frame = |length: u32, content: usize| {
        [&[1, 1, length].map(u32::to_be_bytes).concat()[..], &vec![0; content]].concat()
    };
    let deflated = |plain: Vec<u8>| Layers::new(Some(1)).seal(plain);
    for (count, input) in (1..).zip([
        deflated(frame(u32::MAX, 0)),
        deflated(frame(60 << 20, 8 << 20)),
        b"GET / HTTP/1.1\r\n".to_vec(),
    ]) {
        assert_eq!(agent.exchange("rpc", input), "");
        assert_eq!(agent.metric("SOURCE.rpc", "EventReadFail"), count);
    }
    let mut options = ClientOptions::default();
    options.deflate = Some(6);
    Client::connect(agent.address("rpc"), &options).unwrap().append(bodies(3)).unwrap();
}
