//! A socket, and the TLS session on it if it has one. One task may receive while another sends.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;

use hazel_buf::Buf;
use hazel_rt::net::{SendBatch, Stream};
use hazel_rt::serve::{self, Arrivals, Signal};

use crate::tls::{Peer, Session, TlsError};

/// The most plaintext in a record.
const RECORD_LEN: usize = 16 << 10;
/// Bounds the ciphertext that a connection holds outside its budget.
const RECORDS_PER_SEND: usize = 8;

pub(crate) struct Channel {
    pub(crate) stream: Stream,
    tls: OnceCell<Tls>,
}

struct Tls {
    session: RefCell<Session>,
    /// Set once the last of the handshake has been sent.
    is_ready: Cell<bool>,
    became_ready: Signal,
    /// An empty batch, kept for its capacity.
    spare: Cell<SendBatch>,
}

impl From<TlsError> for io::Error {
    fn from(error: TlsError) -> Self {
        let kind = if matches!(error, TlsError::Ended) {
            io::ErrorKind::UnexpectedEof
        } else {
            io::ErrorKind::InvalidData
        };
        Self::new(kind, error)
    }
}

impl Channel {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { stream, tls: OnceCell::new() }
    }

    /// Due before anything is opened or sent.
    pub(crate) fn start_tls(&self, session: Session) {
        let (is_ready, became_ready, spare) = Default::default();
        self.tls.get_or_init(|| Tls { session: session.into(), is_ready, became_ready, spare });
    }

    /// As [`serve::receive`], but nothing is taken directly once the socket holds TLS records.
    pub(crate) fn receive<Loan>(
        &self,
        borrow: impl Fn() -> Option<Loan>,
        take_directly: impl Fn(&mut Arrivals<'_>),
        consume: impl AsyncFnMut(&[u8]),
    ) -> impl Future<Output = io::Result<()>> {
        let unless_encrypted = move |arrivals: &mut Arrivals<'_>| {
            if self.tls.get().is_none() {
                take_directly(arrivals);
            }
        };
        serve::receive(&self.stream, borrow, unless_encrypted, consume)
    }

    /// As [`Session::take_peer`].
    pub(crate) fn take_peer(&self) -> Option<Peer> {
        self.tls.get()?.session.borrow_mut().take_peer()
    }

    /// Gives `consume` the peer's own bytes in those that have arrived, and answers a handshake.
    pub(crate) async fn open(
        &self,
        mut arrived: &[u8],
        mut consume: impl AsyncFnMut(&[u8]),
    ) -> io::Result<()> {
        let Some(tls) = self.tls.get() else {
            consume(arrived).await;
            return Ok(());
        };
        let mut plaintext = Buf::recycled(RECORD_LEN);
        loop {
            let len = tls.session.borrow_mut().open(&mut arrived, &mut plaintext)?;
            if !tls.is_ready.get() {
                self.send_records(tls).await?;
                tls.is_ready.set(tls.session.borrow().is_established());
                tls.became_ready.raise();
            }
            if len == 0 {
                return Ok(());
            }
            consume(&plaintext[..len]).await;
        }
    }

    /// As [`Stream::send_all`]. It waits for the end of a handshake.
    pub(crate) async fn send_all(&self, mut batch: SendBatch) -> (io::Result<()>, SendBatch) {
        let Some(tls) = self.tls.get() else { return self.stream.send_all(batch).await };
        let outcome = self.send_sealed(tls, &mut batch).await;
        batch.advance(batch.len());
        (outcome, batch)
    }

    async fn send_sealed(&self, tls: &Tls, batch: &mut SendBatch) -> io::Result<()> {
        while !tls.is_ready.get() {
            tls.became_ready.wait().await;
        }
        while !batch.is_empty() {
            (0..RECORDS_PER_SEND).try_for_each(|_| seal_record(&mut tls.session.borrow_mut(), batch))?;
            self.send_records(tls).await?;
        }
        Ok(())
    }

    async fn send_records(&self, tls: &Tls) -> io::Result<()> {
        let records = tls.session.borrow_mut().swap_records(tls.spare.take());
        let (outcome, emptied) = self.stream.send_all(records).await;
        tls.spare.set(emptied);
        outcome
    }
}

/// Takes one record's worth from the batch, if it has any. Small pieces are gathered, since each record has its cost.
fn seal_record(session: &mut Session, batch: &mut SendBatch) -> Result<(), TlsError> {
    let len = batch.len().min(RECORD_LEN);
    match batch.unsent().next().unwrap_or_default().get(..len) {
        Some(whole) => session.seal(whole)?,
        None => {
            let (mut gathered, mut filled) = (Buf::recycled(len), 0);
            for piece in batch.unsent() {
                let piece = &piece[..piece.len().min(len - filled)];
                gathered[filled..][..piece.len()].copy_from_slice(piece);
                filled += piece.len();
                if filled == len {
                    break;
                }
            }
            session.seal(&gathered)?;
        }
    }
    batch.advance(len);
    Ok(())
}
