//! What a gRPC client sends through: a connection that is made when it is needed, and again after every loss.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::client::conn::http2::{self, SendRequest};
use hyper::http::uri::{Authority, Scheme, Uri};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, StdError};

use super::{CONNECTION_LIFE, DialError, Place, Stream, dial_attested};
use crate::{Caller, Identity, Peer, Role};

/// While a call is open, this much silence earns a ping, and as much again ends the connection.
const SILENCE: Duration = Duration::from_secs(4);

type Call = dyn Fn(Request<Body>) -> BoxFuture<Response<Body>, StdError> + Send + Sync;

/// A way to one server. Clones share its connection.
#[derive(Clone)]
pub struct Channel {
    call: Arc<Call>,
    peer: Arc<Mutex<Option<Peer>>>,
}

#[derive(Clone)]
struct Connection {
    sender: SendRequest<Body>,
    peer: Option<Peer>,
    opened: Instant,
}

impl Channel {
    /// To a program of the `expected` role, which each call checks against what `identity` trusts by then.
    pub(crate) fn attested(place: Place, identity: &Identity, expected: Role) -> Self {
        let own = identity.clone();
        let dial = move || {
            let dialling = dial_attested(place.clone(), own.clone(), expected);
            async { dialling.await.map(|(stream, peer)| (stream, Some(peer))) }
        };
        Self::dialling(dial, Some(identity.clone()))
    }

    pub(crate) fn dialling<F>(dial: impl Fn() -> F + Send + Sync + 'static, judge: Option<Identity>) -> Self
    where
        F: Future<Output = Result<(Stream, Option<Peer>), DialError>> + Send,
    {
        let peer = Arc::<Mutex<Option<Peer>>>::default();
        let shared = Arc::new((dial, judge, peer.clone(), tokio::sync::Mutex::new(None::<Connection>)));
        let call = move |mut request: Request<Body>| -> BoxFuture<_, _> {
            let shared = shared.clone();
            Box::pin(async move {
                let (dial, judge, last_peer, current) = &*shared;
                let mut current = current.lock().await;
                let usable = current
                    .take()
                    .filter(|it| !it.sender.is_closed() && it.opened.elapsed() < CONNECTION_LIFE);
                let mut connection = match usable {
                    Some(connection) => connection,
                    None => Connection::over(dial().await?).await?,
                };
                last_peer.lock().clone_from(&connection.peer);
                if let Some((judge, peer)) = judge.as_ref().zip(connection.peer.as_ref()) {
                    judge.trust().admit(peer).map_err(DialError::from)?;
                }
                *current = Some(connection.clone());
                drop(current);
                let mut uri = request.uri().clone().into_parts();
                (uri.scheme, uri.authority) =
                    (Some(Scheme::HTTP), Some(Authority::from_static("hazel.invalid")));
                *request.uri_mut() = Uri::from_parts(uri)?;
                Ok(connection.sender.send_request(request).await.map_err(DialError::from)?.map(Body::new))
            })
        };
        Self { call: Arc::new(call), peer }
    }

    /// Straight to a service in this process.
    pub(crate) fn in_process<S>(service: S, caller: Caller) -> Self
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>
            + Clone
            + Send
            + Sync
            + 'static,
        S::Future: Send,
    {
        let call = move |mut request: Request<Body>| -> BoxFuture<_, _> {
            request.extensions_mut().insert(caller.clone());
            let answer = service.clone().call(request);
            Box::pin(async { Ok(answer.await?) })
        };
        Self { call: Arc::new(call), peer: Arc::default() }
    }

    /// Who was at the other end in the last call, trusted or not.
    pub fn peer(&self) -> Option<Peer> {
        self.peer.lock().clone()
    }
}

impl Connection {
    async fn over((stream, peer): (Stream, Option<Peer>)) -> Result<Self, DialError> {
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(SILENCE)
            .keep_alive_timeout(SILENCE)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection);
        Ok(Self { sender, peer, opened: Instant::now() })
    }
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = StdError;
    type Future = BoxFuture<Self::Response, StdError>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), StdError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        (self.call)(request)
    }
}
