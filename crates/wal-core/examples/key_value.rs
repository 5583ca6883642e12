//! A key-value store whose only file is the log, tested by cutting the power at every step.
//!
//!     cargo run --package wal-core --example key_value --features sim

use std::collections::BTreeMap;

use wal_core::sim::Simulation;
use wal_core::{Entry, Log, Options};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

struct Store {
    log: Log,
    values: BTreeMap<String, String>,
}

impl Store {
    fn open(options: &Options) -> Result<Self> {
        let (log, mut values) = (Log::recover(options, None)?.resume()?, BTreeMap::new());
        for segment in log.segments() {
            for entry in log.read(&segment, segment.start())? {
                let Entry::Frame(frame) = entry? else { return Err("the log is damaged".into()) };
                for record in &frame.records {
                    let (key, value) =
                        str::from_utf8(record)?.split_once('=').ok_or("a bad record")?;
                    values.insert(key.to_owned(), value.to_owned());
                }
            }
        }
        Ok(Self { log, values })
    }

    /// Sets all of the pairs or none, and returns once that is durable.
    fn set(&mut self, pairs: &[(&str, String)]) -> Result<()> {
        self.log
            .append(pairs.iter().map(|(key, value)| format!("{key}={value}")).collect())?
            .wait()?;
        self.values.extend(pairs.iter().map(|(key, value)| (key.to_string(), value.clone())));
        // Once everything is written afresh, the older segments can be reused.
        let sealed = self.log.sealed();
        if !sealed.is_empty() {
            self.log
                .append(self.values.iter().map(|(key, value)| format!("{key}={value}")).collect())?
                .wait()?;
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
