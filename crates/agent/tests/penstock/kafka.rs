//! The Kafka components' settings. `cargo xtask interop kafka` runs them against a broker.

use rstest::rstest;

use crate::support::*;

fn check(changes: &str) -> Outcome {
    let base = "sources = s; sinks = k
        sources.s.type = org.apache.flume.source.kafka.KafkaSource; sources.s.channels = c
        sources.s.kafka.bootstrap.servers = 127.0.0.1:1; sources.s.kafka.topics = in; sources.s.setTopicHeader = false
        sinks.k.type = org.apache.flume.sink.kafka.KafkaSink; sinks.k.channel = c; sinks.k.brokerList = 127.0.0.1:1";
    let site = Site::new(&under("a", &format!("{base}; {changes}")));
    let lines = std::fs::read_to_string(site.path("a.conf")).expect("it was written");
    let is_used =
        |line: &&str| !line.starts_with("a.sources.lines") && !line.starts_with("a.sources.json");
    site.write("a.conf", lines.lines().filter(is_used).collect::<Vec<_>>().join("\n"));
    site.run("check -f a.conf")
}

#[rstest]
#[case("sinks.k.kafka.producer.max.request.size = 5000000; sinks.k.kafka.producer.linger.ms = 5")]
#[case(
    "sources.s.kafka.consumer.partition.assignment.strategy = org.apache.kafka.clients.consumer.RoundRobinAssignor"
)]
#[case("sources.s.kafka.consumer.max.poll.interval.ms = 10000")]
#[case("sources.s.setTopicHeader = true; sinks.k.allowTopicOverride = false")]
#[case(
    "sources.s.setTopicHeader = true; sources.s.interceptors = i; sources.s.interceptors.i.type = remove_header; sources.s.interceptors.i.withName = topic"
)]
fn javas_settings_pass(#[case] changes: &str) {
    assert_has(&check(changes).out, &["errors: 0, warnings: 0, notes: 0"]);
}

#[rstest]
#[case("sources.s.setTopicHeader = true", "go back to the topic that they came from", 0)]
#[case(
    "sinks.k.kafka.producer.partitioner.class = x.Own",
    "partitioner.class` has no equivalent",
    0
)]
#[case("sources.s.kafka.consumer.max.poll.records = 5", "max.poll.records` has no effect", 0)]
#[case("sinks.k.requiredAcks = 0", "that no broker has seen", 0)]
#[case(
    "sinks.k.requiredAcks = 1; sinks.k.kafka.producer.enable.idempotence = true",
    "do not go together",
    1
)]
#[case("sinks.k.kafka.producer.linger.ms = soon", "linger.ms` has a bad value", 1)]
#[case("sinks.k.kafka.producer.security.protocol = SASL_PLAINTEXT", "no Kerberos", 1)]
#[case(
    "sinks.k.kafka.producer.security.protocol = SSL; sinks.k.kafka.producer.ssl.truststore.location = no.jks",
    "no.jks",
    1
)]
#[case(
    r#"sinks.k.kafka.producer.security.protocol = SASL_SSL; sinks.k.kafka.producer.sasl.mechanism = PLAIN
       sinks.k.kafka.producer.sasl.jaas.config = x required password="hunter2""#,
    "has no username",
    1
)]
fn what_is_not_obeyed_is_named(#[case] changes: &str, #[case] message: &str, #[case] status: i32) {
    let checked = check(changes);
    assert_has(&checked.out, &[message]);
    assert!(checked.status == status && !checked.out.contains("hunter2"));
}

#[test]
fn brokers_that_never_answer_do_not_hold_up_a_stop() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let servers =
        format!("type = kafka; kafka.bootstrap.servers = {}", silent.local_addr().unwrap());
    let site = Site::new(&format!(
        "a.sources = lines s\na.sinks = k\na.shutdownTimeout = 10s\n{}{}",
        under("a.sources.s", &format!("{servers}; channels = c; kafka.topics = in")),
        under("a.sinks.k", &format!("{servers}; channel = c")),
    ));
    let agent = site.start();
    agent.send_lines("kept\n");
    agent.wait_for_metric("SINK.k", "EventDrainAttemptCount", 1);
    assert_eq!((agent.stop().0, site.bodies("c")), (0, vec!["kept".to_owned()]));
}
