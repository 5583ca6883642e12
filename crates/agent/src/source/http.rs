//! Events in HTTP requests: one request is one transaction.

use std::borrow::Cow;

use http_body_util::BodyExt;
use hyper::body::Body;
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE};
use hyper::{Method, StatusCode};
use tx::Batch;

use super::json::{self, Problem};
use super::{Intake, Running, Source};
use crate::Kind;
use crate::net::http::{self, IDLE_TIMEOUT, Request, Response};
use crate::net::{Address, Held};

const MAX_REQUEST_BYTES: u64 = 64 << 20;
/// A larger request is parsed off the threads that serve connections.
const PARSE_IN_PLACE_BYTES: usize = 256 << 10;

struct Http(Address);

pub(super) fn kind() -> Kind<Box<dyn Source>> {
    let summary = "Takes a JSON array of `{\"headers\": {...}, \"body\": \"...\"}` by POST or GET at any path, as one \
        transaction. Answers 200 once it is acknowledged, 400 for bad JSON, 408 after 30 s of silence, 413 for what can \
        never fit (a request over 64 MiB, an event over 16 MiB or 10,000 headers, a batch over the channel's limit), 415 \
        for a charset other than UTF-8, UTF-16 or UTF-32, and 503 to be tried again. Bodies are stored in the request's charset.";
    Kind::new("http", summary, |settings| {
        let address = Address::configure(settings, Some("0.0.0.0"));
        settings
            .key("handler", "How a request becomes events.")
            .one_of(&[("org.apache.flume.source.http.JSONHandler", ())]);
        for key in ["ssl", "enableSSL"] {
            crate::net::refuse_tls(settings, key);
        }
        for prefix in
            ["QueuedThreadPool.", "HttpConfiguration.", "ServerConnector.", "SslContextFactory."]
        {
            settings.no_effect(prefix, "These tune Jetty, which Penstock does not use.");
        }
        Box::new(Http(address)) as _
    })
    .also_named(&["org.apache.flume.source.http.HTTPSource"])
}

impl Source for Http {
    fn start(&self, intake: Intake) -> anyhow::Result<Running> {
        intake.listen(&self.0, http::too_many_connections, |stream, intake| {
            http::serve(stream, intake.stop_token().clone(), move |request| {
                answer(request, intake.clone())
            })
        })
    }
}

type Rejection = (StatusCode, String);

async fn answer(request: Request, intake: Intake) -> Response {
    if let Some(refusal) = http::refuse_method(&request, &[Method::POST, Method::GET]) {
        return refusal;
    }
    let mut held = intake.budget().nothing();
    let batch = match read_batch(request, &intake, &mut held).await {
        Ok(batch) => batch,
        Err((status, problem)) => {
            intake.report_bad_input(format_args!("answered {status}: {problem}"));
            return http::text(status, problem);
        }
    };
    let stored = async {
        if batch.is_empty() {
            return Ok(());
        }
        let accepted = intake.offer(batch).await?;
        // From here on the channels account for the bytes.
        drop(held);
        accepted.acknowledged().await
    };
    match stored.await {
        Ok(()) => http::response(StatusCode::OK, "text/plain;charset=utf-8", ""),
        Err(refusal) if refusal.is_final() => http::text(StatusCode::PAYLOAD_TOO_LARGE, refusal),
        Err(refusal) => http::text(StatusCode::SERVICE_UNAVAILABLE, refusal),
    }
}

async fn read_batch(
    request: Request,
    intake: &Intake,
    held: &mut Held,
) -> Result<Batch, Rejection> {
    let header = |name| {
        request
            .headers()
            .get(name)
            .map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase())
    };
    if let Some(coding) = header(CONTENT_ENCODING).filter(|coding| coding != "identity") {
        return Err((
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            format!("the content encoding {coding:?} is not supported"),
        ));
    }
    let charset = Charset::of(&header(CONTENT_TYPE).unwrap_or_default())?;
    let stopping = || (StatusCode::SERVICE_UNAVAILABLE, "the agent is stopping".to_owned());
    let body = intake.stop_token().run_until_cancelled(read_body(request, intake, held));
    let bytes = body.await.ok_or_else(stopping)??;

    let (small, max_events) = (bytes.len() <= PARSE_IN_PLACE_BYTES, intake.max_client_events());
    let parse = || json::parse(&charset.decode(&bytes)?, max_events, charset.encoder());
    (if small { parse() } else { tokio::task::block_in_place(parse) }).map_err(|problem| {
        match problem {
            Problem::Malformed(problem) => (StatusCode::BAD_REQUEST, problem),
            Problem::TooLarge(problem) => (StatusCode::PAYLOAD_TOO_LARGE, problem),
        }
    })
}

async fn read_body(
    request: Request,
    intake: &Intake,
    held: &mut Held,
) -> Result<Vec<u8>, Rejection> {
    let budget = intake.budget().limit;
    let within_limit = |length: u64| {
        match length {
            _ if length > MAX_REQUEST_BYTES => {
                Err(format!("the request exceeds the limit of {MAX_REQUEST_BYTES} bytes"))
            }
            _ if length > budget / 2 => {
                Err(format!("the request exceeds {} bytes, half of maxBufferedBytes", budget / 2))
            }
            _ => Ok(()),
        }
        .map_err(|problem| (StatusCode::PAYLOAD_TOO_LARGE, problem))
    };

    let mut body = request.into_body();
    within_limit(body.size_hint().lower())?;
    let mut bytes = Vec::new();
    loop {
        let stalled =
            |_| (StatusCode::REQUEST_TIMEOUT, format!("the request stalled for {IDLE_TIMEOUT:?}"));
        let Some(frame) =
            tokio::time::timeout(IDLE_TIMEOUT, body.frame()).await.map_err(stalled)?
        else {
            return Ok(bytes);
        };
        let frame = frame.map_err(|error| {
            (StatusCode::BAD_REQUEST, format!("the request is incomplete: {error}"))
        })?;
        let data = frame.into_data().unwrap_or_default();
        within_limit((bytes.len() + data.len()) as u64)?;
        // Charged as it arrives, so that a length that is only claimed takes nothing from others.
        if !held.grow_to(2 * (bytes.len() + data.len())) {
            return Err((StatusCode::SERVICE_UNAVAILABLE, intake.budget().exhausted()));
        }
        bytes.extend_from_slice(&data);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Charset {
    Utf8,
    Utf16,
    Utf32,
}

impl Charset {
    fn of(content_type: &str) -> Result<Self, Rejection> {
        let declared =
            content_type.split(';').find_map(|part| part.trim().strip_prefix("charset="));
        match declared.map(|name| name.trim_matches('"')) {
            None | Some("utf-8" | "utf8") => Ok(Self::Utf8),
            Some("utf-16") => Ok(Self::Utf16),
            Some("utf-32") => Ok(Self::Utf32),
            Some(other) => Err((
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                format!("the charset {other:?} is not UTF-8, UTF-16 or UTF-32"),
            )),
        }
    }

    /// JSON starts with an ASCII character or a byte-order mark, which shows the byte order.
    fn decode(self, bytes: &[u8]) -> Result<Cow<'_, str>, Problem> {
        let little = matches!(bytes, [0xff, 0xfe, ..] | [1..0x80, 0, ..]);
        let wide = little || matches!(bytes, [0xfe, 0xff, ..] | [0, 1..0x80, ..]);
        let invalid = |name: &str| Problem::Malformed(format!("the request is not valid {name}"));
        let text = match self {
            Self::Utf32 => {
                let (units, rest) = bytes.as_chunks::<4>();
                let read = if little { u32::from_le_bytes } else { u32::from_be_bytes };
                let text: Option<String> =
                    units.iter().map(|unit| char::from_u32(read(*unit))).collect();
                text.filter(|_| rest.is_empty()).ok_or_else(|| invalid("UTF-32"))?.into()
            }
            _ if self == Self::Utf16 || wide => {
                let encoding = if little { encoding_rs::UTF_16LE } else { encoding_rs::UTF_16BE };
                encoding
                    .decode_without_bom_handling_and_without_replacement(bytes)
                    .ok_or_else(|| invalid("UTF-16"))?
            }
            _ => str::from_utf8(bytes)
                .map_err(|error| invalid(&format!("UTF-8 at byte {}", error.valid_up_to())))?
                .into(),
        };
        Ok(match text {
            Cow::Borrowed(text) => text.trim_start_matches('\u{feff}').into(),
            Cow::Owned(text) => text.trim_start_matches('\u{feff}').to_owned().into(),
        })
    }

    /// As Java encodes: big-endian, and UTF-16 with a byte-order mark.
    fn encoder(self) -> fn(&str) -> Cow<'_, [u8]> {
        match self {
            Self::Utf8 => |body| body.as_bytes().into(),
            Self::Utf16 => |body| {
                let mark = (!body.is_empty()).then_some(0xfeff);
                mark.into_iter().chain(body.encode_utf16()).flat_map(u16::to_be_bytes).collect()
            },
            Self::Utf32 => |body| body.chars().flat_map(|c| u32::from(c).to_be_bytes()).collect(),
        }
    }
}
