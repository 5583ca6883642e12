//! A blocking HTTP/1 client that keeps one connection to one server. It follows no redirect and
//! uses no proxy, so a request goes only where the configuration says.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, HOST, HeaderValue, USER_AGENT};
use hyper::{HeaderMap, Method, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::Value;

/// An `http:` or `https:` address. It prints without its user and query, which may be secret.
#[derive(Clone, Default)]
pub(crate) struct Endpoint {
    pub is_https: bool,
    host: String,
    port: u16,
    target: Uri,
    /// `Host`, and `Authorization` if the address has a user.
    headers: HeaderMap,
}

impl Value for Endpoint {
    fn parse(text: &str) -> Result<Self, String> {
        let parse = || {
            let uri: Uri = text.parse().ok()?;
            let scheme = uri.scheme_str().filter(|scheme| ["http", "https"].contains(scheme))?;
            let (authority, is_https) = (uri.authority()?.as_str(), scheme == "https");
            let (user, server) = authority.rsplit_once('@').unwrap_or(("", authority));
            let mut headers = HeaderMap::from_iter([(HOST, server.parse().ok()?)]);
            if !user.is_empty() {
                let user: Vec<u8> = percent_encoding::percent_decode_str(user).collect();
                headers.insert(AUTHORIZATION, basic(&user));
            }
            let host = uri.host().filter(|host| !host.is_empty())?;
            let port = match server.strip_prefix(host)?.strip_prefix(':') {
                Some(port) => port.parse().ok()?,
                None if is_https => 443,
                None => 80,
            };
            let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
            let target = format!("{}{query}", uri.path()).parse().ok()?;
            Some(Self {
                is_https,
                host: host.trim_matches(['[', ']']).into(),
                port,
                target,
                headers,
            })
        };
        parse().ok_or_else(|| "an address such as `https://host:8443/path`".into())
    }
}

/// The `Authorization` for `user:password`.
pub(crate) fn basic(credentials: &[u8]) -> HeaderValue {
    let text = format!("Basic {}", BASE64_STANDARD.encode(credentials));
    text.parse().expect("Base64 is printable")
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[derive(Clone)]
pub(crate) struct Options {
    pub endpoint: Endpoint,
    pub tls: Option<Arc<ClientConfig>>,
    pub headers: HeaderMap,
    pub connect_timeout: Duration,
    /// For the request and all of its answer.
    pub request_timeout: Duration,
}

pub(crate) struct Client {
    options: Options,
    connection: Option<SendRequest<Full<Bytes>>>,
    runtime: Option<tokio::runtime::Runtime>,
}

impl Client {
    pub(crate) fn new(mut options: Options) -> Result<Self> {
        let mut headers = options.endpoint.headers.clone();
        let agent = concat!("penstock/", env!("CARGO_PKG_VERSION"));
        headers.insert(USER_AGENT, HeaderValue::from_static(agent));
        headers.extend(options.headers);
        options.headers = headers;
        if options.endpoint.is_https && options.tls.is_none() {
            options.tls = Some(super::tls::system_client()?);
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { options, connection: None, runtime: Some(runtime) })
    }

    /// One GET with default settings. A body over `max_bytes` is cut one byte after them.
    pub(crate) fn fetch(
        endpoint: Endpoint,
        headers: HeaderMap,
        max_bytes: usize,
    ) -> Result<(StatusCode, Vec<u8>)> {
        let [connect_timeout, request_timeout] = [Duration::from_secs(20); 2];
        let options = Options { endpoint, tls: None, headers, connect_timeout, request_timeout };
        Self::new(options)?.request(&Method::GET, &Bytes::new(), max_bytes + 1)
    }

    /// Gives the status, and the start of the body.
    pub(crate) fn request(
        &mut self,
        method: &Method,
        body: &Bytes,
        max_bytes: usize,
    ) -> Result<(StatusCode, Vec<u8>)> {
        let Self { options, connection, runtime } = self;
        let exchange = async {
            // Lets the connection see whether the server has closed it in the meantime.
            tokio::task::yield_now().await;
            let mut kept = connection.take().filter(|sender| !sender.is_closed());
            loop {
                let is_fresh = kept.is_none();
                let mut sender = match kept.take() {
                    Some(sender) => sender,
                    None => options.connect().await.context("cannot connect")?,
                };
                let mut request = hyper::Request::new(Full::new(body.clone()));
                *request.method_mut() = method.clone();
                *request.uri_mut() = options.endpoint.target.clone();
                *request.headers_mut() = options.headers.clone();
                let limit = options.request_timeout;
                let answer = timeout(limit, exchange(&mut sender, request, max_bytes)).await;
                match answer.map_err(|_| anyhow!("no answer within {limit:?}"))? {
                    Ok(answer) => {
                        *connection = Some(sender);
                        return Ok(answer);
                    }
                    Err(error) if is_fresh => return Err(error.into()),
                    // A server may close a kept connection just as it is used.
                    Err(_) => {}
                }
            }
        };
        runtime.as_ref().expect("it lives as long as the client").block_on(exchange)
    }
}

impl Drop for Client {
    // A name lookup that hangs is not waited for.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

async fn exchange(
    sender: &mut SendRequest<Full<Bytes>>,
    request: hyper::Request<Full<Bytes>>,
    max_bytes: usize,
) -> hyper::Result<(StatusCode, Vec<u8>)> {
    /// A longer answer is not worth reading just to keep the connection.
    const DISCARDED_BYTES: usize = 1 << 20;
    sender.ready().await?;
    let (head, mut body) = sender.send_request(request).await?.into_parts();
    let (mut start, mut read) = (Vec::new(), 0);
    while read < max_bytes.max(DISCARDED_BYTES)
        && let Some(frame) = body.frame().await
    {
        let data = frame?.into_data().unwrap_or_default();
        read += data.len();
        start.extend_from_slice(&data[..data.len().min(max_bytes - start.len())]);
    }
    Ok((head.status, start))
}

impl Options {
    async fn connect(&self) -> Result<SendRequest<Full<Bytes>>> {
        let Endpoint { host, port, .. } = &self.endpoint;
        let connect = async {
            let stream = TcpStream::connect((host.as_str(), *port)).await?;
            stream.set_nodelay(true)?;
            let Some(tls) = &self.tls else { return speak(stream).await };
            let connector = tokio_rustls::TlsConnector::from(Arc::clone(tls));
            speak(connector.connect(host.clone().try_into()?, stream).await?).await
        };
        let late = |_| anyhow!("no answer within {:?}", self.connect_timeout);
        timeout(self.connect_timeout, connect).await.map_err(late)?
    }
}

async fn speak(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Full<Bytes>>> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}
