//! Compression and encryption of a channel's files.

use std::os::unix::fs::PermissionsExt;

use rstest::rstest;

use crate::support::*;

const SMALL: &str = "a.channels.c.maxFileSize = 64KiB\n";

fn keys(site: &Site, active: &str, listed: &[&str]) -> String {
    let mut keys = format!("activeKey = {active}; keyProvider.keys = {}", listed.join(" "));
    for name in listed {
        site.write(name, format!("{}\r\n", name.repeat(32)));
        keys += &format!("; keyProvider.keys.{name}.file = {name}");
    }
    under("a.channels.c.encryption", &keys)
}

fn is_on_disk(site: &Site, text: &str) -> bool {
    site.files("data")
        .iter()
        .any(|(_, bytes)| memchr::memmem::find(bytes, text.as_bytes()).is_some())
}

#[test]
fn a_backlog_outlasts_every_change_of_compression_and_key() {
    let site = Site::new("");
    let lives = [("none", ""), ("lz4", "a1"), ("zstd", "b2"), ("none", "a1"), ("zstd", "")];
    for (life, (compression, key)) in (0..).zip(lives) {
        site.configure(&format!(
            "{SMALL}a.channels.c.compression = {compression}\n{}",
            keys(&site, key, &["a1", "b2"])
        ));
        site.start().send_lines(&numbered(life * 500..life * 500 + 500));
    }
    assert!(
        is_on_disk(&site, numbered(7..8).trim()) && !is_on_disk(&site, numbered(1507..1508).trim())
    );
    assert!(
        site.files("data")
            .iter()
            .all(|(path, _)| path.metadata().unwrap().permissions().mode() & 0o077 == 0)
    );
    site.configure(&format!("{SMALL}{FILE_SINK}{}", keys(&site, "", &["a1", "b2"])));
    site.start().wait_for_metric("CHANNEL.c", "ChannelSize", 0);
    assert_eq!(site.output(), numbered(0..2500).as_bytes());
}

#[rstest]
fn compression_lets_more_fit_under_a_byte_limit(#[values("lz4", "zstd")] compression: &str) {
    let site = Site::new(&format!(
        "a.channels.c.diskByteCapacity = 1MiB\na.channels.c.compression = {compression}"
    ));
    site.start().send_lines(&numbered(0..10_000));
    assert_eq!(site.bodies("c").len(), 10_000);
}

#[test]
fn a_missing_or_wrong_key_stops_the_channel_and_is_not_damage() {
    let site = Site::new("");
    site.configure(&keys(&site, "a1", &["a1"]));
    site.start().send_lines("paid\n");
    for changes in [String::new(), keys(&site, "b2", &["b2"])] {
        site.configure(&changes);
        for (command, status) in
            [("agent", 1), ("channel verify", 2), ("channel repair --apply", 2)]
        {
            let outcome = site.run(&format!("{command} -f a.conf"));
            assert_has(&outcome.err, &["with a key that was not given", "nothing is lost"]);
            assert_eq!(outcome.status, status);
        }
    }
    site.configure(&keys(&site, "b2", &["a1", "b2"]));
    assert_eq!(site.bodies("c"), ["paid"]);
}

#[test]
fn a_key_that_is_missed_later_holds_its_events_until_a_reload_brings_it() {
    let site = Site::new("");
    site.start().send_lines("clear\n");
    site.configure(&keys(&site, "a1", &["a1"]));
    site.start().send_lines("secret\n");
    site.configure(FILE_SINK);
    let agent = site.start();
    assert_eq!(agent.wait_for_health("a key that was not given").0, 503);
    site.configure(&format!("{FILE_SINK}{}", keys(&site, "a1", &["a1"])));
    agent.reload();
    agent.wait_for_metric("CHANNEL.c", "ChannelSize", 0);
    assert_eq!(
        (site.output(), agent.metric("CHANNEL.c", "EventLostCount")),
        (b"clear\nsecret\n".to_vec(), 0)
    );
}

#[rstest]
#[case(
    "activeKey = k; cipherProvider = AESCTRNOPADDING; keyProvider = JCEKSFILE",
    "openssl rand -hex 32"
)]
#[case("keyProvider.keyStoreFile = flume.keystore", "will not run unencrypted")]
#[case("keyProvider = FILE", "is required with a key or cipher provider")]
#[case("activekey = k", "is not a key of the channel")]
#[case("activeKey = k; keyProvider.keys = k", "which has no file")]
#[case("activeKey = k; keyProvider.keys = k; keyProvider.keys.k.file = a.conf", "64 hex digits")]
#[case("activeKey = k; keyProvider.keys = k; keyProvider.keys.k.file = absent", "cannot be read")]
fn doubtful_encryption_settings_never_run(#[case] keys: &str, #[case] expected: &str) {
    let site = Site::new(&under("a.channels.c.encryption", keys));
    let outcome = site.run("agent -f a.conf");
    assert_has(&outcome.err, &[expected]);
    assert!(outcome.status == 1 && !site.path("data").exists());
}
