//! The whole agent, with a source, an interceptor and a sink of your own.
//!
//!     cargo run --example custom -- agent -f crates/agent/examples/custom.properties

use std::io::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use agent::{
    Delivery, Draft, Intake, Interceptor, Kind, Registry, Running, Sink, SinkSetup, Source,
    Verdict, anyhow,
};

/// Puts `beat` at an interval.
struct Heartbeat(Duration);

impl Source for Heartbeat {
    fn start(&self, intake: Intake) -> anyhow::Result<Running> {
        let interval = self.0;
        Ok(Box::pin(async move {
            while tokio::time::timeout(interval, intake.stopping()).await.is_err() {
                // An error or a panic has the source started again.
                intake.put(["beat"].into_iter().collect()).await?.acknowledged().await?;
            }
            Ok(())
        }))
    }
}

/// Numbers the events in a header.
struct Count(AtomicU64);

impl Interceptor for Count {
    fn intercept<'a>(&'a self, event: &mut Draft<'a>) -> anyhow::Result<Verdict> {
        event.set_header("number", self.0.fetch_add(1, Relaxed).to_string());
        Ok(Verdict::Keep)
    }
}

/// Prints each event with one of its headers.
struct Print(String);

impl Sink for Print {
    fn send(&mut self, delivery: Delivery) -> anyhow::Result<()> {
        // An early return leaves the batch in its channel.
        for event in delivery.events() {
            let value = event.header(&self.0).unwrap_or_default();
            writeln!(
                std::io::stdout(),
                "{} {}",
                value.escape_debug(),
                event.body().escape_ascii()
            )?;
        }
        delivery.delivered();
        Ok(())
    }
}

pub(crate) fn registry() -> Registry {
    Registry::default()
        .with_source(Kind::new("heartbeat", "Beats.", |settings| {
            Heartbeat(settings.key("interval", "The time between beats.").or("1s"))
        }))
        .with_interceptor(Kind::new("count", "Numbers events.", |settings| {
            Count(AtomicU64::new(settings.key("first", "The first number.").or("0")))
        }))
        .with_sink(Kind::new("print", "Prints events.", |settings| {
            let header: String = settings.key("header", "The header to print.").required();
            SinkSetup::new(move || Ok(Print(header.clone())))
        }))
}

pub(crate) fn main() -> std::process::ExitCode {
    agent::main(&registry())
}
