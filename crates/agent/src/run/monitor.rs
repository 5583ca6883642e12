//! The monitoring port.

use std::sync::Arc;

use hyper::{Method, StatusCode};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::metrics::Metrics;
use crate::Settings;
use crate::net::http::{self, Request, Response};
use crate::net::{Address, Listener};

/// Apart from the sources' limit, so that a flood of clients does not blind the operator.
const MAX_CONNECTIONS: usize = 64;
const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct Monitoring(Address);

impl Monitoring {
    pub(crate) fn configure(settings: &mut Settings) -> Option<Self> {
        let kind: Option<String> =
            settings.key("type", "With `http`, serves Flume's JSON at `/metrics`.").optional("off");
        let host = settings.key("bind", "The host name or address to listen on.").or("0.0.0.0");
        let port = settings
            .key("port", "The TCP port. With 0, the system chooses one and the log names it.")
            .or("41414");
        let is_http = |kind: &str| {
            kind.eq_ignore_ascii_case("http")
                || kind == "org.apache.flume.instrumentation.http.HTTPMetricsServer"
        };
        match kind {
            Some(kind) if is_http(&kind) => return Some(Self(Address { host, port })),
            Some(_) => settings.error("type", "has a bad value", "expected `http`"),
            None => ["bind", "port"]
                .iter()
                .for_each(|key| settings.note(key, "add `-Dflume.monitoring.type=http`")),
        }
        None
    }

    pub(super) fn bind(&self) -> anyhow::Result<Listener> {
        Listener::bind("monitoring".to_owned(), &self.0)
    }
}

/// Serves for as long as the process lives, so that a slow stop can be watched.
pub(super) async fn serve(listener: Listener, metrics: Arc<Metrics>) {
    let (slots, never) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), CancellationToken::new());
    let refusal = http::too_many_connections("too many monitoring connections");
    let serve = |stream| {
        let metrics = Arc::clone(&metrics);
        http::limit_writes(&stream, TIMEOUT);
        http::serve(stream, TIMEOUT, never.clone(), move |request| {
            answer(request, Arc::clone(&metrics))
        })
    };
    listener.serve(slots, refusal, never.clone(), serve).await;
}

async fn answer(request: Request, metrics: Arc<Metrics>) -> Response {
    if let Some(refusal) = http::refuse_method(&request, &[Method::GET, Method::HEAD]) {
        return refusal;
    }
    match request.uri().path().to_lowercase().as_str() {
        "/" => http::response(
            StatusCode::OK,
            "text/html;charset=utf-8",
            "<a href=\"metrics\">Metrics</a>\n",
        ),
        "/metrics" => match tokio::task::spawn_blocking(move || metrics.to_json()).await {
            Ok(json) => http::response(StatusCode::OK, "application/json;charset=utf-8", json),
            Err(error) => http::text(StatusCode::INTERNAL_SERVER_ERROR, error),
        },
        _ => http::text(StatusCode::NOT_FOUND, "not found; try /metrics"),
    }
}
