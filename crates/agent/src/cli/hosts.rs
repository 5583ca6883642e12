//! The hosts of `avro-client`, with the keys of Flume's SDK for failover and load balancing.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use flume_rpc::{Batch, Client, ClientError, ClientOptions, Protocol};

use crate::net::rpc::{self, Wire};
use crate::{Millis, Settings};

/// How long a server may go on answering that its channel is full.
const FULL_PATIENCE: Duration = Duration::from_secs(60);
const FULL_PAUSE: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    Sticky,
    RoundRobin,
    Random,
}

struct Host {
    address: (String, u16),
    options: ClientOptions,
    client: Option<Client>,
    failures: u32,
    rests_until: Instant,
}

pub(super) struct Hosts {
    hosts: Vec<Host>,
    order: Order,
    current: usize,
    attempts: usize,
    max_rest: Duration,
    pub batch_size: usize,
}

fn listed(settings: &mut Settings) -> Vec<(String, u16)> {
    let names: Vec<String> = settings.key("hosts", "").required();
    let given = settings.under::<String>("hosts.", "");
    let address = |name: &String| {
        let parts = given.get(name).and_then(|text| text.rsplit_once(':'));
        let address = parts.and_then(|(host, port)| Some((host.to_owned(), port.parse().ok()?)));
        if address.is_none() {
            settings.error(
                &format!("hosts.{name}"),
                "is missing or bad",
                "write it as `host:port`",
            );
        }
        address
    };
    names.iter().filter_map(address).collect()
}

impl Hosts {
    pub(super) fn configure(settings: &mut Settings, only: Option<(String, u16)>) -> Self {
        // A channel with Flume's defaults takes no more in a transaction.
        let batch_size = settings.key("batch-size", "").batch_size(100);
        let mut addresses = only.map_or_else(|| listed(settings), |address| vec![address]);
        let (is_thrift, uses_all, balances) = settings.key("client.type", "").one_of(&[
            ("default", (false, false, false)),
            ("default_failover", (false, true, false)),
            ("default_loadbalance", (false, true, true)),
            ("thrift", (true, false, false)),
        ]);
        if !uses_all && addresses.len() > 1 {
            let help = "set `client.type = default_failover` to use the others";
            settings.warn("hosts", "has several, and only the first is used", help);
            addresses.truncate(1);
        }
        let order = settings
            .key("host-selector", "")
            .one_of(&[("round_robin", Order::RoundRobin), ("random", Order::Random)]);
        let attempts = settings.key("max-attempts", "").count(addresses.len().max(1) as u64);
        let backs_off: bool = settings.key("backoff", "").or("false");
        let Millis(max_rest) = settings.key("maxBackoff", "").or("30000");
        if !balances {
            for key in ["host-selector", "backoff", "maxBackoff"] {
                settings.note(key, "it applies only to `default_loadbalance`");
            }
        }
        let options = rpc::client_options(
            settings,
            if is_thrift { Wire::thrift } else { Wire::avro },
            "localhost",
        );
        if options.protocol != Protocol::Avro {
            settings.no_effect("maxConnections", "One connection is used.");
        }
        let host = |address: (String, u16)| {
            let mut options = options.clone();
            if let (Some(tls), Some(name)) = (&mut options.tls, rpc::server_name(&address.0)) {
                tls.server = name;
            }
            Host { address, options, client: None, failures: 0, rests_until: Instant::now() }
        };
        Self {
            hosts: addresses.into_iter().map(host).collect(),
            order: if balances { order } else { Order::Sticky },
            current: 0,
            attempts: attempts.try_into().unwrap_or(usize::MAX),
            max_rest: if backs_off && balances { max_rest } else { Duration::ZERO },
            batch_size,
        }
    }

    /// Sends a batch to one of the hosts.
    pub(super) fn append(&mut self, batch: Batch) -> Result<()> {
        let (batch, start, count) = ([batch], Instant::now(), self.hosts.len());
        if self.order == Order::Random {
            self.current = fastrand::usize(..count);
        }
        let mut failures = 0;
        loop {
            let mut places = (0..count).map(|step| (self.current + step) % count);
            let place = places.find(|&place| self.hosts[place].rests_until <= Instant::now());
            let place = place.unwrap_or(self.current % count);
            let outcome = self.hosts[place].append(&batch, self.max_rest);
            self.current = place + usize::from(outcome.is_err() || self.order == Order::RoundRobin);
            match outcome {
                Ok(()) => return Ok(()),
                Err(ClientError::Failed) if start.elapsed() < FULL_PATIENCE => {
                    std::thread::sleep(FULL_PAUSE)
                }
                Err(error) => {
                    failures += 1;
                    if failures >= self.attempts {
                        let (host, port) = &self.hosts[place].address;
                        return Err(anyhow!("{host}:{port}: {error}"));
                    }
                }
            }
        }
    }
}

impl Host {
    fn append(&mut self, batch: &[Batch], max_rest: Duration) -> Result<(), ClientError> {
        let address = (self.address.0.trim_matches(['[', ']']), self.address.1);
        let client = self.client.take().map_or_else(|| Client::connect(address, &self.options), Ok);
        match client.and_then(|mut client| client.append(batch).map(|()| client)) {
            Ok(client) => {
                (self.client, self.failures) = (Some(client), 0);
                Ok(())
            }
            Err(error) => {
                self.failures += 1;
                let rest = Duration::from_secs(1 << self.failures.min(16));
                self.rests_until = Instant::now() + rest.min(max_rest);
                Err(error)
            }
        }
    }
}
