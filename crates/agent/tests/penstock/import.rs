//! Importing Flume's file channel. The logs here are written by the test; `cargo xtask interop`
//! imports ones that Flume has written, and so do the fixtures beside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use rstest::rstest;

use crate::support::*;

const IMPORT: &str =
    "channel import -f a.conf --flume-checkpoint flume/checkpoint --flume-data flume/data";

/// A log of version 3 whose fields are all shorter than 128 bytes.
#[derive(Default)]
struct Log(Vec<u8>, i64);

fn delimited(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8], bytes].concat()
}

impl Log {
    /// Returns its offset.
    fn record(&mut self, kind: u8, transaction: i64, body: &[u8]) -> u32 {
        self.1 += 1;
        let header = [
            &[0x0d, kind, 0, 0, 0, 0x11][..],
            &transaction.to_le_bytes(),
            &[0x19],
            &self.1.to_le_bytes(),
        ]
        .concat();
        let (payload, offset) =
            ([delimited(&header), delimited(body), vec![0]].concat(), self.0.len());
        self.0.extend([&[0x7f, 0, 0, 0], &delimited(&payload)[..]].concat());
        offset as u32
    }

    fn put(&mut self, transaction: i64, body: &str) -> u32 {
        let (event, checksum) =
            ([&[0x12], &delimited(body.as_bytes())[..]].concat(), crc32fast::hash(body.as_bytes()));
        self.record(
            1,
            transaction,
            &[&[0x0a], &delimited(&event)[..], &[0x11], &u64::from(checksum).to_le_bytes()]
                .concat(),
        )
    }

    fn take(&mut self, transaction: i64, offset: u32) {
        self.record(
            2,
            transaction,
            &[&[0x0d, 1, 0, 0, 0, 0x15], &offset.to_le_bytes()[..]].concat(),
        );
    }

    fn commit(&mut self, transaction: i64, kind: u8) {
        self.record(4, transaction, &[0x0d, kind, 0, 0, 0]);
    }

    fn save(&self, site: &Site) {
        site.write("flume/data/log-1", [&self.0[..], &[0x80; 500]].concat());
        site.write("flume/data/log-1.meta", delimited(&[0x0d, 3, 0, 0, 0]));
    }
}

/// Leaves `second`, `third` and `first` waiting, in the order of their commits.
fn sample() -> (Site, Log) {
    let (site, mut log) = (Site::new("a.channels.c.maxFileSize = 64KiB"), Log::default());
    let (taken, _) = (log.put(1, "taken"), log.put(2, "first"));
    let second = log.put(1, "second");
    log.put(1, "third");
    log.commit(1, 1);
    log.take(3, taken);
    log.commit(3, 2);
    log.take(4, second);
    log.record(3, 4, &[]);
    log.commit(2, 1);
    log.put(5, "never committed");
    log.save(&site);
    std::fs::create_dir(site.path("flume/checkpoint")).expect("it is made");
    (site, log)
}

const WAITING: [&str; 3] = ["second", "third", "first"];

#[test]
fn an_import_is_made_once_and_leaves_the_originals() {
    let (site, mut log) = sample();
    assert_eq!(site.start().stop().0, 0);
    let originals = site.files("flume/data");
    assert_has(&site.run(IMPORT).out, &["imported 3 events"]);
    assert_has(&site.run(IMPORT).out, &["nothing was changed"]);
    assert_eq!(
        (site.bodies("c"), site.files("flume/data")),
        (WAITING.map(String::from).to_vec(), originals)
    );
    log.commit(5, 1);
    log.save(&site);
    assert_has(&site.run(IMPORT).err, &["have changed since"]);
}

#[test]
fn an_import_that_version_1_recorded_is_not_made_again() {
    let (site, _) = sample();
    site.write("data/imported.json", include_str!("golden/v1/imported.json"));
    assert_has(&site.run(IMPORT).out, &["these 3 events were imported at 2026-12-25T12:00:00Z"]);
}

#[test]
fn a_channel_in_use_or_with_events_and_a_running_flume_are_refused() {
    let (site, _) = sample();
    let lock = site.append("flume/data/in_use.lock", "");
    assert_has(&site.run(IMPORT).err, &["stop Flume first"]);
    drop(lock);
    let agent = site.start();
    agent.send_lines("own\n");
    assert_has(&site.run(IMPORT).err, &["stop the running agent"]);
    drop(agent);
    assert_has(&site.run(IMPORT).err, &["1 events wait in the channel"]);
    assert_eq!(site.bodies("c"), ["own"]);
    site.configure("a.channels.c.dataDirs = flume/data");
    assert_has(&site.run("check -f a.conf").out, &["penstock channel import"]);
}

#[rstest]
#[case::in_a_body(0, "its checksum is wrong")]
#[case::in_the_framing(32, "are damaged")]
fn damage_imports_nothing_unless_it_is_to_be_skipped(
    #[case] before_body: usize,
    #[case] expected: &str,
) {
    let (site, mut log) = sample();
    let at = memchr::memmem::find(&log.0, b"third").unwrap() - before_body;
    log.0[at] ^= 0x55;
    log.save(&site);
    assert_has(&site.run(IMPORT).err, &[expected, "log-1", "--skip-damaged"]);
    assert_eq!(site.path("data").read_dir().unwrap().count(), 0);
    assert_has(
        &site.run(&format!("{IMPORT} --skip-damaged")).out,
        &["imported 2 events, and skipped 1"],
    );
    assert_eq!(site.bodies("c"), ["second", "first"]);
}

/// The import is killed at each call that changes a file or a directory in turn.
#[rstest]
fn an_interrupted_import_neither_loses_nor_doubles(
    #[values("fsync", "rename", "unlink")] call: &str,
) {
    if !Command::new("strace")
        .args(["-o", "/dev/null", "true"])
        .status()
        .is_ok_and(|status| status.success())
    {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "strace cannot run");
        return say_skipped("strace cannot run");
    }
    for nth in 1.. {
        let (site, _) = sample();
        site.write("none", "");
        assert_eq!(site.run("channel load -f a.conf none").status, 0);
        let inject = format!(
            r#"exec strace -f -o /dev/null -e inject=/^{call}:signal=KILL:when={nth} "$0" "$@""#
        );
        if site.run_after(&inject, IMPORT).status == 0 {
            assert!(nth > 2);
            break;
        }
        let found = site.bodies("c");
        assert!(found.is_empty() || found == WAITING, "{found:?} after {call} {nth}");
        assert_eq!(
            (site.run(IMPORT).status, site.bodies("c")),
            (0, WAITING.map(String::from).to_vec())
        );
    }
}

fn fixtures() -> Option<PathBuf> {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/fixtures");
    dir.canonicalize()
        .inspect_err(|_| say_skipped("Flume's own files are not beside the checkout"))
        .ok()
}

#[rstest]
fn version_3_gives_what_flume_delivered(
    #[values("clean", "killed")] stop: &str,
    #[values("true", "rm -r flume/checkpoint/*")] edit: &str,
) {
    let Some(dir) = fixtures().map(|dir| dir.join(format!("flume-1.11/file-channel-{stop}")))
    else {
        return;
    };
    let site = Site::new("");
    let imported = site.run_after(
        &format!("mkdir flume && tar -C flume -xf {}/channel.tar.gz && {edit}", dir.display()),
        IMPORT,
    );
    assert_eq!(imported.err.contains("logs are read alone"), edit != "true", "{}", imported.err);
    let plain = |event: serde_json::Value| {
        let encoded =
            event["body_base64"].as_str().or(event["bodyBase64"].as_str()).map(String::from);
        (
            event["headers"].clone(),
            encoded.or(event["body"].as_str().map(|body| BASE64_STANDARD.encode(body))),
        )
    };
    let expected = std::fs::read_to_string(dir.join("expected.jsonl")).unwrap();
    let expected = expected.lines().map(|line| plain(serde_json::from_str(line).unwrap()));
    assert!(site.events("c").into_iter().map(plain).eq(expected));
}

#[rstest]
#[case("v2", (2684..2692).map(|n| n.to_string()).collect())]
#[case("v2-pre-FLUME-1432", (0..50).map(|n| format!("rollback-{n}-0")).collect())]
fn version_2_in_three_directories(#[case] name: &str, #[case] expected: Vec<String>) {
    let Some(start) = fixtures()
        .map(|dir| format!("{}/flume-repo/file-channel/fileformat-{name}", dir.display()))
    else {
        return;
    };
    let site = Site::new("");
    let unpack = format!(
        "mkdir k 1 2 3 && zcat {start}-checkpoint.gz > k/checkpoint && for n in 1 2 3; do zcat {start}-log-$n.gz > $n/log-$n; done"
    );
    let imported =
        site.run_after(&unpack, "channel import -f a.conf --flume-checkpoint k --flume-data 1,2,3");
    assert_eq!((&*imported.err, site.bodies("c")), ("", expected));
}
