//! A game server's way to its agents: bounded retries, and failover between hosts.
//!
//!     cargo run --package flume-rpc --example game_server -- HOST:PORT...

use std::time::Duration;

use flume_rpc::{Batch, BatchBuilder, Client, ClientError, ClientOptions};

const ROUNDS: u32 = 3;

struct Shipper {
    /// The one in use comes first.
    hosts: Vec<String>,
    client: Option<Client>,
}

impl Shipper {
    /// After an error the batch may have been stored all the same, so a retry can repeat it.
    fn send(&mut self, batch: &Batch) -> Result<(), ClientError> {
        let mut outcome = Ok(());
        for round in 0..ROUNDS {
            std::thread::sleep(Duration::from_millis(50) * round);
            for _ in 0..self.hosts.len() {
                outcome = self.try_once(batch);
                // A refusal is about the batch, so no other host would take it either.
                if matches!(outcome, Ok(()) | Err(ClientError::Refused(_))) {
                    return outcome;
                }
                self.client = None;
                self.hosts.rotate_left(1);
            }
        }
        outcome
    }

    fn try_once(&mut self, batch: &Batch) -> Result<(), ClientError> {
        let mut options = ClientOptions::default();
        (options.connect_timeout, options.request_timeout) =
            (Duration::from_secs(1), Duration::from_secs(5));
        let client =
            self.client.take().map_or_else(|| Client::connect(&self.hosts[0], &options), Ok)?;
        self.client.insert(client).append(std::slice::from_ref(batch))
    }
}

fn purchase() -> Batch {
    let mut batch = BatchBuilder::default();
    batch.push([("player", "42")], b"bought a sword");
    batch.finish()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let hosts: Vec<_> = std::env::args().skip(1).collect();
    if hosts.is_empty() {
        return Err("name the avro sources to send to, as HOST:PORT".into());
    }
    Ok(Shipper { hosts, client: None }.send(&purchase())?)
}

#[test]
fn it_passes_over_a_full_host_and_gives_up_when_all_are() {
    use std::io::{Read, Write};

    use flume_rpc::{Answer, CallDecoder, Limits, Protocol};

    let (stored, calls) = std::sync::mpsc::channel();
    let host = |answer: Answer| {
        let (listener, stored) =
            (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), stored.clone());
        let address = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (mut decoder, mut byte) =
                    (CallDecoder::new(Protocol::Avro, Limits::default()), [0]);
                while stream.read_exact(&mut byte).is_ok() {
                    let Some(call) = decoder.decode(&mut &byte[..]).unwrap() else { continue };
                    let mut reply = Vec::new();
                    call.reply.encode(&answer, &mut reply);
                    stored.send((answer.clone(), call.events.unwrap())).unwrap();
                    stream.write_all(&reply).unwrap();
                }
            }
        });
        address
    };
    let hosts = vec![host(Answer::Failed), host(Answer::Ok)];
    Shipper { hosts, client: None }.send(&purchase()).unwrap();
    assert_eq!(
        calls.try_iter().collect::<Vec<_>>(),
        [(Answer::Failed, purchase()), (Answer::Ok, purchase())]
    );
    let outcome = Shipper { hosts: vec![host(Answer::Failed)], client: None }.send(&purchase());
    assert!(
        matches!(outcome, Err(ClientError::Failed)) && calls.try_iter().count() == ROUNDS as usize
    );
}
