//! The `http` sink.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rstest::rstest;

use crate::support::*;
use crate::web::Web;

#[test]
fn each_body_is_posted_once_over_one_connection() {
    let web = Web::with_status(|_| 202);
    let url = web.url.replace("//", "//me:p%40ss@");
    let site = Site::new(&web.sink("k", &format!("endpoint = {url}; headers.X-Team = pay")));
    let agent = site.start();
    agent.send_lines("one\n\nthree\n");
    agent.wait_for_metric("CHANNEL.c", "ChannelSize", 0);
    assert_eq!(web.accepted(), ["one", "", "three"]);
    let last = &web.requests()[2];
    assert_has(
        &last.head,
        &["POST /in?k=v ", "x-team: pay", "content-type: text/plain", "Basic bWU6cEBzcw=="],
    );
    assert_eq!(last.connection, 0);
}

#[rstest]
fn an_event_that_is_refused_between_two_others_is_sent_again(
    #[values(302, 401, 429, 500)] status: u16,
) {
    let refusals = AtomicU32::new(0);
    let web = Web::with_status(move |body| {
        if body == "b" && refusals.fetch_add(1, SeqCst) < 3 { status } else { 200 }
    });
    let site = Site::new(&web.sink("k", ""));
    let agent = site.start();
    agent.send_lines("a\nb\nc\n");
    agent.wait_for_metric("CHANNEL.c", "ChannelSize", 0);
    assert_eq!(web.accepted(), ["a", "b", "c"]);
    assert_has(&agent.log(), &[&format!("answered {status}"), "the reason"]);
}

#[test]
fn a_rejected_batch_is_split_and_only_the_event_at_fault_stays() {
    let web = Web::with_status(|body| if body.contains("huge") { 413 } else { 200 });
    let site = Site::new(&web.sink("k", "batchSize = 100"));
    let agent = site.start();
    agent.post(r#"[{"body": "a"}, {"body": "b"}, {"body": "huge"}, {"body": "c"}, {"body": "d"}]"#);
    agent.wait_for_metric("CHANNEL.c", "ChannelSize", 1);
    agent.wait_for_log("answered 413");
    assert_eq!(web.accepted(), ["a\nb\n", "c\nd\n"]);
    assert_eq!((agent.stop().0, site.bodies("c")), (0, vec!["huge".to_owned()]));
}

#[rstest]
#[case("rollback.4XX = false")]
#[case("rollback.4XX = true; rollback.404 = false")]
#[case("defaultRollback = false")]
fn a_status_can_give_events_up(#[case] keys: &str) {
    let web = Web::with_status(|body| if body == "a" { 404 } else { 200 });
    let site = Site::new(&web.sink("k", keys));
    let agent = site.start();
    agent.send_lines("a\nb\n");
    agent.wait_for_metric("CHANNEL.c", "ChannelSize", 0);
    assert_eq!((web.requests().len(), agent.metric("SINK.k", "EventDiscardedCount")), (2, 1));
}

#[test]
fn a_server_that_never_answers_is_timed_out_and_no_secret_is_logged() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://me:hunter2@{}/?token=hunter2", silent.local_addr().unwrap());
    let keys = format!("type = http; channel = c; requestTimeout = 100; endpoint = {endpoint}");
    let site = Site::new(&format!("a.sinks = k\n{}", under("a.sinks.k", &keys)));
    let agent = site.start();
    agent.send_lines("kept\n");
    agent.wait_for_log("no answer within 100ms");
    let (status, log) = agent.stop();
    assert!(status == 0 && !log.contains("hunter2"));
    assert_eq!(site.bodies("c"), ["kept"]);
}

#[test]
fn rejected_events_go_to_the_dead_letter_channel_while_it_has_room() {
    let web = Web::with_status(|body| if body.contains("bad") { 422 } else { 200 });
    let dead = under(
        "a.channels.d",
        "type = hybrid; checkpointDir = d; dataDirs = d; spillAfter = 1h; memoryCapacity = 1; overflowCapacity = 1",
    );
    let site = Site::new(&format!(
        "a.channels = c d\n{dead}{}",
        web.sink("k", "deadLetter = d; batchSize = 10")
    ));
    let agent = site.start();
    agent.send_lines("a\nbad 1\nbad 2\nbad 3\nb\n");
    agent.wait_for_metric("CHANNEL.c", "ChannelSize", 1);
    drop(agent);
    assert_eq!(web.accepted().concat(), "a\nb\n");
    assert_eq!(
        (site.bodies("d"), site.bodies("c")),
        (vec!["bad 1".to_owned(), "bad 2".into()], vec!["bad 3".to_owned()])
    );
    let headers = &site.events("d")[0]["headers"];
    assert_has(headers["deadLetter.reason"].as_str().unwrap(), &["422", "the reason"]);
    assert!(headers["deadLetter.sink"] == "k" && headers["deadLetter.time"].is_string());
}
