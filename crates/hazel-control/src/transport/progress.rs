//! Deadlines that only a peer which makes no progress can miss, however slow it or its link is.
//!
//! Time is counted in ticks of the waiting task, so a pause of this process is not held against the peer.

use std::cell::RefCell;
use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_lite::future::or;
use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf, ReadHalf};

use super::Stream;

const TICK: Duration = Duration::from_secs(1);
/// A ping or its answer, under TLS, is shorter.
const LEAST_PAYLOAD: usize = 100;
/// The TLS library asks for 4 KiB at a time, and each would be a system call.
const READ_BYTES: usize = 64 << 10;

tokio::task_local! {
    /// The connection of the call that [`while_progressing`] waits for.
    static AWAITED: RefCell<Progress>;
}

/// A peer has made no progress for this long.
#[derive(Debug, thiserror::Error)]
#[error("no answer for {0:?}")]
pub struct Stalled(Duration);

impl From<Stalled> for io::Error {
    fn from(stalled: Stalled) -> Self {
        Self::new(io::ErrorKind::TimedOut, stalled)
    }
}

/// Awaits a call on a [`Channel`](super::Channel), unless no part of a message comes or goes on that for as long as
/// `time_limit`. It needs a tokio runtime.
pub async fn while_progressing<T>(time_limit: Duration, call: impl Future<Output = T>) -> Result<T, Stalled> {
    let payloads = || AWAITED.with(|progress| progress.borrow().0.payloads.load(Relaxed));
    AWAITED.scope(RefCell::default(), while_counting(time_limit, payloads, call)).await
}

async fn while_counting<T>(
    time_limit: Duration,
    count: impl Fn() -> u64,
    work: impl Future<Output = T>,
) -> Result<T, Stalled> {
    let standstill = async {
        let (mut last, mut waited) = (count(), Duration::ZERO);
        while waited < time_limit {
            tokio::time::sleep(TICK).await;
            let now = count();
            waited = if std::mem::replace(&mut last, now) == now { waited + TICK } else { Duration::ZERO };
        }
        Err(Stalled(time_limit))
    };
    or(async { Ok(work.await) }, standstill).await
}

/// Counts what moves on the connections to one peer.
#[derive(Clone, Default)]
pub(crate) struct Progress(Arc<Counts>);

#[derive(Default)]
struct Counts {
    /// Reads of any length, which show that the peer is alive.
    arrivals: AtomicU64,
    /// Reads and writes that carry more than a ping.
    payloads: AtomicU64,
}

impl Progress {
    /// Has a stream count here. It goes beneath TLS, which holds back a record until all of it has come.
    pub(crate) fn watch(&self, stream: Stream) -> Stream {
        Box::new(BufReader::with_capacity(READ_BYTES, Watched { stream, progress: self.clone() }))
    }

    /// Tells an enclosing [`while_progressing`], if there is one, that its call goes to this peer.
    pub(crate) fn register(&self) {
        let _ = AWAITED.try_with(|awaited| awaited.replace(self.clone()));
    }

    /// Awaits some work, unless nothing at all arrives for as long as `time_limit`.
    pub(crate) async fn while_heard<T>(
        &self,
        time_limit: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T, Stalled> {
        while_counting(time_limit, || self.0.arrivals.load(Relaxed), work).await
    }

    /// Makes a stream above a watched one fail, once nothing at all has arrived for as long as `time_limit`.
    pub(crate) fn failing_after(&self, time_limit: Duration, stream: Stream) -> Stream {
        let progress = self.clone();
        let silence = Box::pin(async move {
            let Err(stalled) = progress.while_heard(time_limit, std::future::pending::<Infallible>()).await;
            stalled
        });
        let (reader, writer) = tokio::io::split(stream);
        Box::new(tokio::io::join(FailFast { reader, silence: Some(silence) }, writer))
    }

    fn moved(&self, len: usize) {
        self.0.payloads.fetch_add(u64::from(len >= LEAST_PAYLOAD), Relaxed);
    }
}

struct FailFast {
    reader: ReadHalf<Stream>,
    /// Absent once it has ended.
    silence: Option<Pin<Box<dyn Future<Output = Stalled> + Send>>>,
}

impl AsyncRead for FailFast {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Poll::Ready(outcome) = Pin::new(&mut self.reader).poll_read(cx, buffer) {
            return Poll::Ready(outcome);
        }
        let Some(silence) = &mut self.silence else {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        };
        let stalled = ready!(silence.as_mut().poll(cx));
        self.silence = None;
        Poll::Ready(Err(stalled.into()))
    }
}

struct Watched {
    stream: Stream,
    progress: Progress,
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.progress.0.arrivals.fetch_add(1, Relaxed);
        self.progress.moved(buffer.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Watched {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let len = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, parts))?;
        self.progress.moved(len);
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
