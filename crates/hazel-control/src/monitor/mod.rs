//! Prometheus metrics at `/metrics`, and a service's health at `/health`.

mod report;

use std::fmt;
use std::net::TcpListener;
use std::time::Duration;

use futures_util::StreamExt;
use hazel_service::OrLog;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;

pub use self::report::{Labels, Report};

const MAX_CONNECTIONS: usize = 16;
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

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
            tokio::time::timeout(CONNECTION_TIME, connection)
                .await
                .map(|served| served.or_log("answer a scrape"))
                .or_log("answer a scrape in time");
        };
        let accepted = futures_util::stream::poll_fn(|cx| listener.poll_accept(cx).map(Some));
        accepted.for_each_concurrent(MAX_CONNECTIONS, converse).await;
    }
    std::future::pending().await
}

async fn answer(path: String, report: &impl AsyncFn() -> Report) -> Result<Response<String>, fmt::Error> {
    let (status, text) = match path.as_str() {
        "/metrics" => (StatusCode::OK, report().await.into_metrics()?),
        "/health" => match report().await.into_problems() {
            problems if problems.is_empty() => (StatusCode::OK, "healthy\n".into()),
            problems => (StatusCode::SERVICE_UNAVAILABLE, problems),
        },
        _ => (StatusCode::NOT_FOUND, "try /metrics or /health\n".into()),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    Ok(response)
}
