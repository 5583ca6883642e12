//! An agent inside the test's own process.

use std::sync::mpsc::{Sender, channel};

use agent::{Draft, Embedded, Intake, Interceptor, Kind, Registry, Running, Source, Verdict};

use crate::support::*;

/// Puts one event, and reports that it was acknowledged.
struct Once(Sender<()>);

impl Source for Once {
    fn start(&self, intake: Intake) -> anyhow::Result<Running> {
        let done = self.0.clone();
        Ok(Box::pin(async move {
            intake.put(agent::Batch::from_iter(["paid"])).await?.acknowledged().await?;
            Ok(done.send(())?)
        }))
    }
}

struct Scale(f64);

impl Interceptor for Scale {
    fn intercept<'a>(&'a self, event: &mut Draft<'a>) -> anyhow::Result<Verdict> {
        event.set_header("scale", self.0.to_string());
        Ok(Verdict::Keep)
    }
}

/// Runs until the event is acknowledged. The channel is where the site's tools look.
fn run(site: &Site, more: &str) -> anyhow::Result<()> {
    let (done, acknowledged) = channel();
    let registry = Registry::default()
        .with_source(Kind::new("once", "", move |_| Once(done.clone())))
        .with_interceptor(Kind::new("scale", "", |settings| {
            Scale(settings.key("by", "").or("0.5"))
        }));
    let [checkpoint, data] = ["checkpoint", "data"].map(|dir| site.path(dir).display().to_string());
    let configuration = [
        "a.sources = r\na.channels = c\n".to_owned(),
        under(
            "a.sources.r",
            "type = once; channels = c; interceptors = i; interceptors.i.type = scale",
        ),
        under(
            "a.channels.c",
            &format!("type = file; checkpointDir = {checkpoint}; dataDirs = {data}"),
        ),
        more.to_owned(),
    ];
    let agent = Embedded::start(&configuration.join("\n"), &registry)?;
    acknowledged.recv()?;
    agent.stop()
}

#[tokio::test]
async fn it_starts_again_after_a_failed_start_and_after_a_stop() {
    let (site, taken) = (Site::new(""), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port();
    let listen = under("a.sources.r", &format!("type = netcat; bind = 127.0.0.1; port = {port}"));
    assert_has(&format!("{:#}", run(&site, &listen).unwrap_err()), &["cannot listen on"]);
    (0..2).for_each(|_| run(&site, "").unwrap());
    let event = serde_json::json!({"headers": {"scale": "0.5"}, "body": "paid"});
    assert_eq!(site.events("c"), [event.clone(), event]);
}

#[rstest::rstest]
#[case("a.sources.r.interceptors.i.by = NaN", "expected a number")]
#[case("b.channels = m\nb.channels.m.type = memory", "several agents")]
#[case("a.channels.c.type = memory", "events were lost")]
fn a_bad_configuration_and_a_loss_are_errors(#[case] more: &str, #[case] reason: &str) {
    assert_has(&run(&Site::new(""), more).unwrap_err().to_string(), &[reason]);
}
