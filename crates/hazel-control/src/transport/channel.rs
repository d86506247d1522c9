//! What a gRPC client sends through: a connection that is made when it is needed, and again after every loss.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::client::conn::http2::{self, SendRequest};
use hyper::http::uri::{Authority, Scheme, Uri};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, StdError};

use super::{CONNECTION_LIFE, DialError, DialTarget, MAX_FRAME_BYTES, Progress, Stream, dial_attested};
use crate::{Caller, Identity, Peer, Role};

/// One of Hazel's services gets a ping after this much silence.
const PING_INTERVAL: Duration = Duration::from_secs(4);
/// After this much, its connection has ended. Any byte counts, since the answer to a ping may wait behind others.
const SILENCE: Duration = Duration::from_secs(8);

type Call = dyn Fn(Request<Body>) -> BoxFuture<Response<Body>, StdError> + Send + Sync;

/// A way to one server. Clones share its connection.
#[derive(Clone)]
pub struct Channel {
    call: Arc<Call>,
    peer: Arc<Mutex<Option<Peer>>>,
    /// Has the next call make a new connection.
    is_suspect: Arc<AtomicBool>,
}

#[derive(Clone)]
struct Connection {
    sender: SendRequest<Body>,
    peer: Option<Peer>,
    opened: Instant,
}

impl Channel {
    /// To a program of the `expected` role, which each call checks against what `identity` trusts by then.
    pub(crate) fn attested(place: DialTarget, identity: &Identity, expected: Role) -> Self {
        let own = identity.clone();
        let dial = move |progress| {
            let dialling = dial_attested(place.clone(), own.clone(), expected, progress);
            async { dialling.await.map(|(stream, peer)| (stream, Some(peer))) }
        };
        Self::dialling(dial, Some(identity.clone()))
    }

    /// `dial` must have its connections watched by the [`Progress`] that it gets.
    pub(crate) fn dialling<F>(
        dial: impl Fn(Progress) -> F + Send + Sync + 'static,
        judge: Option<Identity>,
    ) -> Self
    where
        F: Future<Output = Result<(Stream, Option<Peer>), DialError>> + Send,
    {
        let peer = Arc::<Mutex<Option<Peer>>>::default();
        let (is_suspect, current) =
            (Arc::<AtomicBool>::default(), tokio::sync::Mutex::new(None::<Connection>));
        let shared = Arc::new((dial, judge, peer.clone(), is_suspect.clone(), current, Progress::default()));
        let call = move |mut request: Request<Body>| -> BoxFuture<_, _> {
            let shared = shared.clone();
            Box::pin(async move {
                let (dial, judge, last_peer, is_suspect, current, progress) = &*shared;
                progress.register();
                let mut current = current.lock().await;
                let is_suspect = is_suspect.swap(false, Ordering::Relaxed);
                let usable = current
                    .take()
                    .filter(|_| !is_suspect)
                    .filter(|it| !it.sender.is_closed() && it.opened.elapsed() < CONNECTION_LIFE);
                let mut connection = match usable {
                    Some(connection) => connection,
                    None => Connection::over(dial(progress.clone()).await?, progress.clone()).await?,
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
        Self { call: Arc::new(call), peer, is_suspect }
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
        Self { call: Arc::new(call), peer: Arc::default(), is_suspect: Arc::default() }
    }

    /// Sends no more calls on the present connection.
    pub(crate) fn hang_up(&self) {
        self.is_suspect.store(true, Ordering::Relaxed);
    }

    /// Who was at the other end in the last call, trusted or not.
    pub fn peer(&self) -> Option<Peer> {
        self.peer.lock().clone()
    }
}

impl Connection {
    async fn over((stream, peer): (Stream, Option<Peer>), progress: Progress) -> Result<Self, DialError> {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        // etcd hangs up on a client that pings.
        let time_limit = if peer.is_some() {
            builder
                .timer(TokioTimer::new())
                .adaptive_window(true)
                .max_frame_size(MAX_FRAME_BYTES)
                .keep_alive_while_idle(true)
                .keep_alive_interval(PING_INTERVAL)
                .keep_alive_timeout(CONNECTION_LIFE);
            SILENCE
        } else {
            CONNECTION_LIFE
        };
        // hyper runs the connection on a task of its own, which only a failure of the stream would end.
        let (sender, connection) =
            builder.handshake(TokioIo::new(progress.failing_after(time_limit, stream))).await?;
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
