//! A client's socket, and the TLS session on it once there is one.

use std::borrow::Cow;
use std::cell::RefCell;
use std::io::{self, IoSlice, Read, Write};
use std::sync::Arc;

use hazel_rt::net::{SendBatch, Stream};
use rustls::{ServerConfig, ServerConnection};

/// What is decrypted at once. It bounds the plaintext that a connection holds outside its budget.
const OPENED_LEN: usize = 16 << 10;
/// The pieces of a batch that may share a record.
const GATHERED_PIECES: usize = 64;

pub(crate) struct Channel {
    pub(crate) stream: Stream,
    tls: Option<RefCell<ServerConnection>>,
}

impl Channel {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { stream, tls: None }
    }

    pub(crate) fn start_tls(&mut self, config: Arc<ServerConfig>) -> Result<(), rustls::Error> {
        self.tls = Some(RefCell::new(ServerConnection::new(config)?));
        Ok(())
    }

    /// Takes some or all of the bytes that have arrived, and returns the client's own bytes in them.
    pub(crate) fn open<'a>(&self, arrived: &mut &'a [u8]) -> Result<Cow<'a, [u8]>, rustls::Error> {
        let Some(tls) = &self.tls else { return Ok(std::mem::take(arrived).into()) };
        let (mut tls, mut plaintext) = (tls.borrow_mut(), Vec::new());
        let broken = |error: io::Error| rustls::Error::General(error.to_string());
        while !arrived.is_empty() && plaintext.len() < OPENED_LEN {
            if tls.read_tls(arrived).map_err(broken)? == 0 {
                // The client has ended the session, so whatever follows means nothing.
                *arrived = &[];
            }
            let (old_len, ready) = (plaintext.len(), tls.process_new_packets()?.plaintext_bytes_to_read());
            if ready > 0 {
                plaintext.resize(old_len + ready, 0);
                tls.reader().read_exact(&mut plaintext[old_len..]).map_err(broken)?;
            }
        }
        Ok(plaintext.into())
    }

    /// Whether the client has said in TLS that it sends no more.
    pub(crate) fn has_ended(&self) -> bool {
        self.tls
            .as_ref()
            .is_some_and(|tls| tls.borrow_mut().process_new_packets().is_ok_and(|it| it.peer_has_closed()))
    }

    /// Sends `batch`, and before it whatever TLS itself has to say. Returns the batch for reuse.
    pub(crate) async fn send(&self, mut batch: SendBatch) -> io::Result<SendBatch> {
        let Some(tls) = &self.tls else {
            let (result, emptied) = self.stream.send_all(batch).await;
            return result.map(|()| emptied);
        };
        loop {
            let records = seal(&mut tls.borrow_mut(), &mut batch)?;
            if records.is_empty() {
                return if batch.is_empty() { Ok(batch) } else { Err(io::ErrorKind::WriteZero.into()) };
            }
            self.stream.send_all(records).await.0?;
        }
    }

    /// Tells a TLS client that nothing was cut off the end.
    pub(crate) async fn say_goodbye(&self) {
        if let Some(tls) = &self.tls {
            tls.borrow_mut().send_close_notify();
            // The connection is closing anyway.
            let _ = self.send(SendBatch::new()).await;
        }
    }
}

/// Takes as much of the batch as the session buffers, which is 64 KiB.
fn seal(tls: &mut ServerConnection, batch: &mut SendBatch) -> io::Result<SendBatch> {
    if !batch.is_empty() {
        let pieces: Vec<_> = batch.unsent().take(GATHERED_PIECES).map(IoSlice::new).collect();
        let taken = tls.writer().write_vectored(&pieces)?;
        batch.advance(taken);
    }
    let mut records = SendBatch::new();
    while tls.wants_write() {
        tls.write_tls(&mut records)?;
    }
    Ok(records)
}
