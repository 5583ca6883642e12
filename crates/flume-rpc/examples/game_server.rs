//! A game server's way to its agents. The game never waits: a thread sends, with bounded retries
//! and failover between hosts.
//!
//!     cargo run --package flume-rpc --example game_server -- HOST:PORT...

use std::sync::mpsc::sync_channel;
use std::time::Duration;

use flume_rpc::{Batch, BatchBuilder, FailoverClient, FailoverOptions};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn purchase(player: u32) -> Batch {
    let mut batch = BatchBuilder::default();
    batch.push([("player", player.to_string())], b"bought a sword");
    batch.finish()
}

fn play(hosts: impl IntoIterator<Item = String>) -> Result<()> {
    let mut options = FailoverOptions::default();
    options.max_attempts = Some(6);
    options.client.connect_timeout = Duration::from_secs(1);
    options.client.request_timeout = Duration::from_secs(5);
    let mut client = FailoverClient::new(hosts, &options)?;

    // What waits here is lost in a crash. A `tx::FileChannel` in its place would keep it.
    let (events, waiting) = sync_channel(10_000);
    let sender = std::thread::spawn(move || {
        waiting.iter().try_for_each(|first| {
            client.append(Vec::from_iter([first].into_iter().chain(waiting.try_iter().take(99))))
        })
    });
    (0..250).try_for_each(|player| events.try_send(purchase(player)))?;
    drop(events);
    Ok(sender.join().expect("it does not panic")?)
}

fn main() -> Result<()> {
    play(std::env::args().skip(1))
}

#[test]
fn every_purchase_passes_a_full_host() -> Result<()> {
    use std::io::{Read, Write};

    use flume_rpc::{Answer, CallDecoder, Limits, Protocol};

    let host = |answer: Answer| -> Result<_> {
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        let address = listener.local_addr()?.to_string();
        let server = std::thread::spawn(move || {
            let (mut stream, mut events) = (listener.accept().ok()?.0, 0);
            let (mut decoder, mut byte) =
                (CallDecoder::new(Protocol::Avro, Limits::default()), [0]);
            while stream.read_exact(&mut byte).is_ok() {
                let Some(call) = decoder.decode(&mut &byte[..]).ok()? else { continue };
                let mut reply = Vec::new();
                call.reply.encode(&answer, &mut reply);
                events += call.events.ok()?.len();
                stream.write_all(&reply).ok()?;
            }
            Some(events)
        });
        Ok((address, server))
    };
    let (full, working) = (host(Answer::Failed)?, host(Answer::Ok)?);
    play([full.0, working.0])?;
    assert_eq!(working.1.join().ok().flatten(), Some(250));
    Ok(())
}
