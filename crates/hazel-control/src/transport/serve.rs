//! The server's half: a task for each connection, and a bound on whatever a client can occupy.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hazel_rt::serve::Claimant;
use hazel_service::{Causes, RateLimit, Shutdown};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tonic::body::Body;
use tonic::codegen::Service;

use super::{
    ALPN_ATTESTED, ALPN_HTTP2, CONNECTION_LIFE, HANDSHAKE_TIME_LIMIT, MAX_FRAME_BYTES, Progress, Stream,
    attest,
};
use crate::{Caller, Fingerprint, Identity, RefusedCall, Role};

/// Anyone can start a handshake, so the oldest makes way: silent strangers cannot lock others out.
const MAX_HANDSHAKES: usize = 256;
/// Counted by key, so that nobody can lock another out.
const MAX_CONNECTIONS_PER_KEY: usize = 256;
/// Takes the place of both while file descriptors are short, except for admins and services.
const FEW_CONNECTIONS: usize = 4;
const MAX_CALLS_PER_CONNECTION: u32 = 64;
const MAX_HEADER_BYTES: u32 = 8 << 10;
/// Frees the place of a client whose machine vanished.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// After a failed `accept`, as when file descriptors run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Unlike TCP's, the buffer of a Unix socket does not grow by itself, and an export would often wait for it.
const UNIX_SEND_BYTES: usize = 1 << 20;

static REFUSALS: RateLimit = RateLimit::new();

/// Hears of each connection that is refused. It must not block.
pub(crate) type Observer = Arc<dyn Fn(RefusedCall) + Send + Sync>;

pub(crate) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    pub(crate) fn tcp(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener).map(Self::Tcp)
    }

    async fn accept(&self) -> io::Result<(Stream, Option<SocketAddr>)> {
        match self {
            Self::Tcp(listener) => {
                let (tcp, peer) = listener.accept().await?;
                tcp.set_nodelay(true)?;
                Ok((Box::new(tcp), Some(peer)))
            }
            Self::Unix(listener) => {
                let (unix, _) = listener.accept().await?;
                setsockopt(&unix, sockopt::SndBuf, &UNIX_SEND_BYTES)?;
                Ok((Box::new(unix), None))
            }
        }
    }
}

/// Serves the `allowed` roles until `shutdown`, then closes every connection. Each request carries its
/// [`Caller`] as an extension. The service for each role sets its own limit on message size.
pub(crate) async fn serve<S>(
    listener: Listener,
    identity: &Identity,
    allowed: &[Role],
    service_for: impl Fn(Role) -> S,
    observer: Observer,
    shutdown: &Shutdown,
) -> io::Result<()>
where
    S: Service<Request<Incoming>, Response = Response<Body>, Error = Infallible> + Clone + Send + 'static,
    S::Future: Send,
{
    let mut handshakes = Handshakes::new(identity, allowed);
    let mut connections = HashMap::<Fingerprint, JoinSet<()>>::new();
    loop {
        tokio::select! {
            () = shutdown.requested() => return Ok(()),
            accepted = listener.accept() => match accepted {
                Ok((stream, peer)) => handshakes.start(stream, peer, observer.clone()).await,
                Err(error) => {
                    refuse(&observer, None, None, &error);
                    sleep(ACCEPT_PAUSE).await;
                }
            },
            Some(finished) = handshakes.tasks.join_next() => {
                if let Ok(Some(client)) = finished {
                    let service = service_for(client.caller.peer.role());
                    admit(connections.entry(client.caller.peer.key()).or_default(), client, service, &observer);
                }
            }
        }
    }
}

/// A peer that has proved its role.
struct Client {
    stream: TlsStream<Stream>,
    caller: Caller,
}

struct Handshakes {
    identity: Identity,
    tls: TlsAcceptor,
    tasks: JoinSet<Option<Client>>,
    oldest_first: VecDeque<AbortHandle>,
}

impl Handshakes {
    fn new(identity: &Identity, allowed: &[Role]) -> Self {
        let mut tls = Arc::unwrap_or_clone(identity.server_config(allowed));
        tls.alpn_protocols = vec![ALPN_ATTESTED.to_vec(), ALPN_HTTP2.to_vec()];
        let (identity, tls) = (identity.clone(), Arc::new(tls).into());
        Self { identity, tls, tasks: JoinSet::new(), oldest_first: VecDeque::new() }
    }

    async fn start(&mut self, stream: Stream, peer: Option<SocketAddr>, observer: Observer) {
        self.oldest_first.retain(|task| !task.is_finished());
        let most = if Claimant::Control.has_room() { MAX_HANDSHAKES } else { FEW_CONNECTIONS };
        if self.oldest_first.len() >= most
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            oldest.abort();
            // Its descriptor is closed only when its task runs, which a flood of connections must not put off.
            tokio::task::yield_now().await;
        }
        let (tls, identity) = (self.tls.clone(), self.identity.clone());
        let progress = Progress::default();
        let stream = progress.watch(stream);
        let handshake = async move {
            let mut stream = tls.accept(stream).await?;
            let caller = Caller::new(attest::as_server(&mut stream, &identity).await?, peer);
            Ok(Client { stream, caller })
        };
        self.oldest_first.push_back(self.tasks.spawn(async move {
            let outcome = progress
                .while_heard(HANDSHAKE_TIME_LIMIT, handshake)
                .await
                .unwrap_or_else(|late| Err(late.into()));
            outcome.inspect_err(|error| refuse(&observer, None, peer, error)).ok()
        }));
    }
}

fn admit<S>(connections: &mut JoinSet<()>, client: Client, service: S, observer: &Observer)
where
    S: Service<Request<Incoming>, Response = Response<Body>, Error = Infallible> + Clone + Send + 'static,
    S::Future: Send,
{
    let Client { stream, caller } = client;
    let (peer, role) = (caller.address, caller.peer.role());
    while connections.try_join_next().is_some() {}
    let is_short = role == Role::Tenant && !Claimant::Control.has_room();
    if connections.len() >= if is_short { FEW_CONNECTIONS } else { MAX_CONNECTIONS_PER_KEY } {
        return refuse(observer, Some(caller), peer, &io::Error::other("it has too many connections"));
    }
    let calls = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(caller.clone());
        let mut service = service.clone();
        async move {
            std::future::poll_fn(|cx| service.poll_ready(cx)).await?;
            service.call(request).await
        }
    });
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEP_ALIVE)
        .keep_alive_timeout(KEEP_ALIVE)
        // A window that fits the link keeps pings from queueing, and its updates show a sender that it gets through.
        .adaptive_window(true)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .max_header_list_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), calls);
    connections.spawn(async move {
        let mut connection = std::pin::pin!(connection);
        let mut ended = timeout(2 * CONNECTION_LIFE, &mut connection).await;
        if ended.is_err() {
            connection.as_mut().graceful_shutdown();
            ended = timeout(CONNECTION_LIFE, connection).await;
        }
        if let Ok(Err(error)) = ended {
            tracing::debug!(?peer, %role, cause = %Causes(&error), "a control connection broke");
        }
    });
}

fn refuse(observer: &Observer, caller: Option<Caller>, peer: Option<SocketAddr>, error: &io::Error) {
    observer(RefusedCall {
        peer: caller.map(|caller| caller.peer),
        address: peer,
        action: "connect",
        cause: Causes(error).to_string(),
    });
    if let Some(suppressed) = REFUSALS.admit() {
        let peer = peer.map(tracing::field::display);
        tracing::warn!(peer, cause = %Causes(error), suppressed, "refused a control connection");
    }
}
