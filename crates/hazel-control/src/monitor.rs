//! Prometheus metrics at `/metrics`, and a service's health at `/health`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt::{Display, Write};
use std::net::TcpListener;
use std::time::Duration;

use futures_util::StreamExt;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;

use crate::Identity;

const MAX_CONNECTIONS: usize = 16;
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What a service says of itself now.
pub struct Report {
    service: String,
    /// The text of each metric, by name.
    metrics: BTreeMap<&'static str, String>,
    problems: Vec<String>,
}

/// Names, and values that may be any text.
pub type Labels<'a> = &'a [(&'static str, &'a str)];

impl Report {
    /// One that has only what all services share.
    pub fn new(identity: &Identity) -> Self {
        let service = format!("hazel-{}", identity.role());
        let mut report = Self { service: service.clone(), metrics: BTreeMap::new(), problems: Vec::new() };
        let (attestation, left) = (identity.attestation(), identity.time_left().as_secs());
        let labels =
            [("service", &*service), ("version", env!("CARGO_PKG_VERSION")), ("attestation", &attestation)];
        report.gauge("hazel_info", "Always 1.", &labels, 1);
        report.gauge(
            "hazel_certificate_seconds",
            "How long its certificate still holds.",
            &labels[..1],
            left,
        );
        report
    }

    /// Adds a number that goes up and down.
    pub fn gauge(&mut self, name: &'static str, help: &str, labels: Labels, value: impl Display) {
        self.sample("gauge", name, help, labels, value);
    }

    /// Adds one that only rises.
    pub fn counter(&mut self, name: &'static str, help: &str, labels: Labels, value: impl Display) {
        self.sample("counter", name, help, labels, value);
    }

    /// Adds why the broker does not answer, if so.
    pub fn broker(&mut self, problem: Option<String>) {
        let (service, is_up) = (self.service.clone(), u8::from(problem.is_none()));
        self.gauge(
            "hazel_broker_up",
            "Whether hazel-kbs answers and accepts it.",
            &[("service", &service)],
            is_up,
        );
        problem.inspect(|cause| self.problem(cause));
    }

    /// Adds a reason why the service is not healthy.
    pub fn problem(&mut self, cause: impl Display) {
        self.problems.push(cause.to_string().replace(char::is_control, " ") + "\n");
    }

    fn sample(&mut self, kind: &str, name: &'static str, help: &str, labels: Labels, value: impl Display) {
        let text = self
            .metrics
            .entry(name)
            .or_insert_with(|| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"));
        let label = |(name, value): &(&str, &str)| {
            format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
        };
        let labels = labels.iter().map(label).collect::<Vec<_>>().join(",");
        writeln!(text, "{name}{{{labels}}} {value}").expect("a String takes any text");
    }

    fn into_metrics(mut self) -> (StatusCode, String) {
        let (service, healthy) = (self.service.clone(), u8::from(self.problems.is_empty()));
        self.gauge("hazel_healthy", "Whether /health answers 200.", &[("service", &service)], healthy);
        (StatusCode::OK, self.metrics.into_values().collect())
    }

    fn into_health(self) -> (StatusCode, String) {
        match &self.problems[..] {
            [] => (StatusCode::OK, "healthy\n".into()),
            problems => (StatusCode::SERVICE_UNAVAILABLE, problems.concat()),
        }
    }
}

/// Answers on the current tokio runtime, for ever.
pub async fn serve<T>(listener: Option<&TcpListener>, report: impl AsyncFn() -> Report) -> T {
    let listener = listener
        .map(|it| it.set_nonblocking(true).and(it.try_clone()).and_then(tokio::net::TcpListener::from_std))
        .transpose();
    if let Ok(Some(listener)) = listener.inspect_err(|error| tracing::warn!(%error, "cannot serve metrics")) {
        let converse = async |accepted: std::io::Result<(tokio::net::TcpStream, _)>| {
            let Ok((stream, _)) = accepted else { return tokio::time::sleep(ACCEPT_PAUSE).await };
            let service =
                service_fn(|request: hyper::Request<_>| answer(request.uri().path().into(), &report));
            let connection =
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
            drop(tokio::time::timeout(CONNECTION_TIME, connection).await);
        };
        let accepted = futures_util::stream::poll_fn(|cx| listener.poll_accept(cx).map(Some));
        accepted.for_each_concurrent(MAX_CONNECTIONS, converse).await;
    }
    std::future::pending().await
}

async fn answer(path: String, report: &impl AsyncFn() -> Report) -> Result<Response<String>, Infallible> {
    let (status, text) = match path.as_str() {
        "/metrics" => report().await.into_metrics(),
        "/health" => report().await.into_health(),
        _ => (StatusCode::NOT_FOUND, "try /metrics or /health\n".into()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    Ok(response)
}
