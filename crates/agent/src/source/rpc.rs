//! Avro and Thrift calls: one call is one transaction. A connection's calls are stored and
//! answered in order, and those in flight together share syncs.

use std::io::ErrorKind;
use std::pin::Pin;
use std::time::Duration;

use flume_rpc::{Answer, Call, CallDecoder, Deflater, Inflater, Limits, Reply};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::{Intake, Refusal, Running, Source};
use crate::net::rpc::Wire;
use crate::net::{Address, Held, close_gently};
use crate::{Kind, MAX_EVENT_BYTES, Settings};

const READ_BYTES: usize = 64 << 10;
const CALLS_IN_FLIGHT: usize = 64;
/// How long a client may stall within a call, or leave a reply unread. Between calls it may idle.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

const SUMMARY: &str = "Takes `append` and `appendBatch` calls from Flume's SDK and sinks. Answers `OK` once the call is \
    acknowledged, `FAILED` if a channel has no room within `keep-alive`, and an error that names the limit for what can \
    never fit. A call over 64 MiB, or one that stalls for 30 s, ends its connection.";

struct Rpc {
    address: Address,
    wire: Wire,
}

fn configure(settings: &mut Settings, wire: fn(&mut Settings) -> Wire) -> Box<dyn Source> {
    let rpc = Rpc { address: Address::configure(settings, None), wire: wire(settings) };
    settings.no_effect("threads", "Connections share the agent's network threads.");
    Box::new(rpc)
}

pub(super) fn avro_kind() -> Kind<Box<dyn Source>> {
    Kind::new("avro", SUMMARY, |settings| {
        let source = configure(settings, Wire::avro);
        settings.refuse(
            "ipFilter",
            "This version has no address filter, and will not admit everyone when asked for one.",
        );
        source
    })
    .also_named(&["org.apache.flume.source.AvroSource"])
}

pub(super) fn thrift_kind() -> Kind<Box<dyn Source>> {
    Kind::new("thrift", "As `avro`, over framed Thrift.", |settings| {
        configure(settings, Wire::thrift)
    })
    .also_named(&["org.apache.flume.source.ThriftSource"])
}

impl Source for Rpc {
    fn start(&self, intake: Intake) -> anyhow::Result<Running> {
        let wire = self.wire;
        // These protocols can answer only a call, so a connection too many is just closed.
        intake.listen(
            &self.address,
            |_| String::new(),
            move |stream, intake| serve(wire, stream, intake),
        )
    }
}

type Pending = (Reply, Pin<Box<dyn Future<Output = Answer> + Send>>);

async fn serve(wire: Wire, mut stream: TcpStream, intake: Intake) {
    let (input, output) = stream.split();
    let (pending, answers) = mpsc::channel(CALLS_IN_FLIGHT);
    let mut limits = Limits::default();
    (limits.event_bytes, limits.events) = (MAX_EVENT_BYTES, intake.max_client_events());
    let (decoder, inflater) =
        (CallDecoder::new(wire.protocol, limits), wire.deflate.then(Inflater::default));
    let reader = Reader { decoder, inflater, held: None, intake: &intake, pending };
    let (read, ()) = tokio::join!(reader.run(input), answer(wire, output, answers));
    if let Err(problem) = read {
        intake.report_bad_input(format_args!("closed a connection: {problem}"));
    }
    close_gently(stream).await;
}

struct Reader<'a> {
    decoder: CallDecoder,
    inflater: Option<Inflater>,
    held: Option<Held>,
    intake: &'a Intake,
    pending: mpsc::Sender<Pending>,
}

impl Reader<'_> {
    async fn run(mut self, input: ReadHalf<'_>) -> anyhow::Result<()> {
        let intake = self.intake;
        while !self.pending.is_closed() {
            let ready = async {
                if self.decoder.pending_bytes() > 0 {
                    let stalled = |_| anyhow::anyhow!("a call stalled for {STALL_TIMEOUT:?}");
                    return Ok(timeout(STALL_TIMEOUT, input.readable())
                        .await
                        .map_err(stalled)?
                        .is_ok());
                }
                self.held = None;
                let readable = input.readable().await.is_ok();
                self.held = Some(intake.hold_buffer(READ_BYTES).await);
                anyhow::Ok(readable)
            };
            if intake.stop_token().run_until_cancelled(ready).await.transpose()? != Some(true) {
                break;
            }
            let mut chunk = Vec::with_capacity(READ_BYTES);
            match input.try_read_buf(&mut chunk) {
                Ok(1..) => self.absorb(&chunk).await?,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => break,
            }
        }
        Ok(())
    }

    async fn absorb(&mut self, mut chunk: &[u8]) -> anyhow::Result<()> {
        loop {
            let inflated =
                self.inflater.as_mut().map(|inflater| inflater.inflate(&mut chunk)).transpose()?;
            let mut plain = inflated.as_deref().unwrap_or_else(|| std::mem::take(&mut chunk));
            if plain.is_empty() {
                return Ok(());
            }
            // A call counts twice, for the batch that is made from it.
            let bytes = 2 * (self.decoder.pending_bytes() + plain.len());
            anyhow::ensure!(
                self.held.as_mut().is_some_and(|held| held.grow_to(bytes)),
                "{}",
                self.intake.budget().exhausted()
            );
            while let Some(call) = self.decoder.decode(&mut plain)? {
                if self.intake.stop_token().is_cancelled()
                    || self.pending.send(store(call, self.intake).await).await.is_err()
                {
                    return Ok(());
                }
            }
            // Readiness alone never yields, and a fast sender must not starve the others.
            tokio::task::yield_now().await;
        }
    }
}

async fn store(Call { events, single, reply, .. }: Call, intake: &Intake) -> Pending {
    let accepted = match events {
        Ok(batch) if batch.is_empty() => return (reply, Box::pin(async { Answer::Ok })),
        Ok(batch) if single => intake.offer_single(batch).await,
        Ok(batch) => intake.offer(batch).await,
        Err(error) => {
            let setting = matches!(error, flume_rpc::Error::TooLarge { unit: "events", .. });
            let problem = format!("{error}{}", if setting { " (transactionCapacity)" } else { "" });
            intake.report_bad_input(format_args!("refused a call: {problem}"));
            return (reply, Box::pin(async { Answer::Error(problem) }));
        }
    };
    let acknowledged = accepted.map(|accepted| accepted.acknowledged());
    let refuse = |refusal: Refusal| {
        if refusal.is_final() { Answer::Error(refusal.to_string()) } else { Answer::Failed }
    };
    (
        reply,
        Box::pin(async move {
            async { acknowledged?.await }.await.map_or_else(refuse, |()| Answer::Ok)
        }),
    )
}

async fn answer(wire: Wire, mut output: WriteHalf<'_>, mut answers: mpsc::Receiver<Pending>) {
    let mut deflater = wire.deflate.then(|| Deflater::new(0));
    let mut connected = true;
    while let Some((reply, answer)) = answers.recv().await {
        let mut bytes = Vec::new();
        reply.encode(&answer.await, &mut bytes);
        let bytes = deflater.as_mut().map(|deflater| deflater.deflate(&bytes)).unwrap_or(bytes);
        if connected
            && !matches!(timeout(STALL_TIMEOUT, output.write_all(&bytes)).await, Ok(Ok(())))
        {
            // What is in flight is still awaited, so that it is counted.
            connected = false;
            answers.close();
        }
    }
}
