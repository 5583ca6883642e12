//! `penstock avro-client`.

use serde_json::json;

use crate::support::*;

fn collector(kind: &str) -> (Site, Agent) {
    let keys = format!("type = {kind}; bind = 127.0.0.1; port = 0; channels = c");
    let site = Site::new(&format!("a.sources = rpc\n{}", under("a.sources.rpc", &keys)));
    let agent = site.start();
    (site, agent)
}

#[test]
fn a_file_and_standard_input_are_sent_line_by_line_with_the_headers() {
    let (site, agent) = collector("avro");
    site.write("log", "a\r\nb\rc\n\nlast");
    site.write("headers", "# note\ncity = 北京");
    let command = format!("avro-client --conf conf -H 127.0.0.1 -p {} -Xmx1g", agent.port("rpc"));
    assert_has(&site.run(&format!("{command} -F log -headerFile headers")).out, &["5 events"]);
    assert_eq!(site.events("c")[0], json!({"headers": {"city": "北京"}, "body": "a"}));
    assert_eq!(site.run_after("exec < log", &command).status, 0);
    assert_eq!(site.bodies("c"), ["a", "b", "c", "", "last"].repeat(2));
}

#[test]
fn a_directory_is_sent_once_past_a_host_that_is_down() {
    let (site, agent) = collector("avro");
    // It accepts and closes, so the port cannot be another test's.
    let down = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let hosts = format!(
        "hosts = x y\nhosts.x = {}\nhosts.y = {}",
        down.local_addr().unwrap(),
        agent.address("rpc")
    );
    std::thread::spawn(move || down.incoming().for_each(drop));
    site.write("rpc", format!("client.type = default_failover\nbatch-size = 7\n{hosts}"));
    site.write("in/1", numbered(0..30));
    site.write("in/.hidden", "no");
    for sent in ["30 events", "0 events"] {
        assert!(site.run("avro-client -P rpc --dirname in").out.starts_with(sent));
    }
    assert!(site.path("in/1.COMPLETED").exists());
    assert_eq!(site.bodies("c"), Vec::from_iter(numbered(0..30).lines()));
}

#[test]
fn a_failure_is_an_error_and_leaves_the_file_its_name() {
    let (site, agent) = collector("thrift");
    site.write("in/1", "kept\n");
    let failed =
        site.run(&format!("avro-client -H 127.0.0.1 -p {} --dirname in", agent.port("rpc")));
    assert_has(&failed.err, &["after 0 acknowledged events", "in/1"]);
    assert!(failed.status == 1 && site.path("in/1").exists());

    site.write(
        "rpc",
        format!("client.type = thrift\nhosts = h\nhosts.h = {}", agent.address("rpc")),
    );
    assert_eq!(site.run("avro-client -P rpc --dirname in").status, 0);
    assert_eq!(site.bodies("c"), ["kept"]);
}
