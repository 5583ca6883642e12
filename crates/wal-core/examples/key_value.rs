//! A key-value store whose only file is the log, tested by cutting the power at every step.
//!
//!     cargo run --package wal-core --example key_value --features sim

use std::collections::BTreeMap;

use wal_core::sim::Simulation;
use wal_core::{Error, Log, Options};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The record that starts a copy of the whole store.
const SNAPSHOT: &str = "snapshot";

struct Store {
    log: Log,
    values: BTreeMap<String, String>,
}

impl Store {
    fn open(options: &Options) -> Result<Self> {
        let log = Log::recover(options, None)?.resume()?;
        let (mut values, mut loss) = (BTreeMap::new(), None);
        for frame in log.replay(0) {
            if let Err(Error::Damaged(_) | Error::Missing(_)) = frame {
                loss = frame.err();
                continue;
            }
            for record in &frame?.records {
                match str::from_utf8(record)?.split_once('=') {
                    Some((key, value)) => drop(values.insert(key.to_owned(), value.to_owned())),
                    // What was lost before a snapshot does not matter.
                    None => (values, loss) = (BTreeMap::new(), None),
                }
            }
        }
        loss.map_or(Ok(Self { log, values }), |loss| Err(loss.into()))
    }

    /// Sets all of the pairs or none, and returns once that is durable.
    fn set(&mut self, pairs: &[(&str, String)]) -> Result<()> {
        let records = pairs.iter().map(|(key, value)| format!("{key}={value}"));
        self.log.append(records.collect())?.wait()?;
        self.values.extend(pairs.iter().map(|(key, value)| (key.to_string(), value.clone())));

        let sealed = self.log.sealed();
        if !sealed.is_empty() {
            let all = self.values.iter().map(|(key, value)| format!("{key}={value}"));
            self.log.append([SNAPSHOT.to_owned()].into_iter().chain(all).collect())?.wait()?;
            sealed.into_iter().for_each(|file| assert!(self.log.release(file)));
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    for step in 0.. {
        let (sim, mut options) = (Simulation::new(step), Options::new("/store"));
        (options.segment_bytes, options.environment) =
            (Options::MIN_SEGMENT_BYTES, sim.environment());
        sim.disk().cut_power_at(step);
        let mut paid = 0;
        let work = Store::open(&options).and_then(|mut store| {
            (1..=40).try_for_each(|amount| {
                let padded = |amount: i32| format!("{amount:0300}");
                store
                    .set(&[("from", padded(-amount)), ("to", padded(amount))])
                    .map(|()| paid = amount)
            })
        });
        if !sim.disk().is_down() {
            println!("every transfer was whole, and none was lost, in {step} power cuts");
            return work;
        }
        sim.disk().restart();

        let store = Store::open(&options)?;
        let [from, to] = ["from", "to"]
            .map(|key| store.values.get(key).map_or(Ok(0), |text| text.parse::<i32>()));
        assert!(from? + to.clone()? == 0 && to? >= paid, "the power was cut at step {step}");
    }
    Ok(())
}

#[test]
fn it_runs() -> Result<()> {
    main()
}
