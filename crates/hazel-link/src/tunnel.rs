//! The TLS handshake of a session, as bytes in and bytes out.
//!
//! Each end then sends one greeting: its message, a little-endian `u32`, and that many bytes of evidence.

use std::io::{self, Read, Write};
use std::sync::Arc;

use hazel_core::Key;
use rustls::client::ClientConnectionData;
use rustls::pki_types::ServerName;
use rustls::server::ServerConnectionData;
use rustls::{ClientConfig, ClientConnection, ConnectionCommon, ServerConfig, ServerConnection};
use zeroize::Zeroizing;

use crate::greeting::{MESSAGE_LEN, decode_answer, encode_answer};
use crate::{Hello, SECURITY_CHUNK, SessionRefusal, Welcome};

/// Far more than any handshake needs, evidence included.
const MAX_HANDSHAKE: usize = 256 << 10;

/// Why a handshake failed.
#[derive(Debug, thiserror::Error)]
pub enum TunnelError {
    /// The peer is not who it should be, or the bytes were altered.
    #[error("TLS failed: {0}")]
    Tls(#[from] rustls::Error),
    /// The peer closed the tunnel, or overfilled it.
    #[error("TLS failed: {0}")]
    Io(#[from] io::Error),
    /// The peer keeps sending.
    #[error("the handshake is too long")]
    TooLong,
}

/// What the holder of a certificate has said. It counts only once its evidence has passed.
pub struct Greeting<T> {
    /// Its message.
    pub message: Result<T, SessionRefusal>,
    /// What it shows of itself.
    pub evidence: Vec<u8>,
}

#[derive(Default)]
struct Inbox {
    received: usize,
    text: Vec<u8>,
    is_complete: bool,
}

impl Inbox {
    /// Returns the peer's greeting at the one call that completes it.
    fn receive<D, T>(
        &mut self,
        tls: &mut ConnectionCommon<D>,
        mut bytes: &[u8],
        decode: fn([u8; MESSAGE_LEN]) -> Result<T, SessionRefusal>,
    ) -> Result<Option<Greeting<T>>, TunnelError> {
        self.received += bytes.len();
        if self.received > MAX_HANDSHAKE || self.is_complete {
            return Err(TunnelError::TooLong);
        }
        while !bytes.is_empty() && tls.read_tls(&mut bytes)? > 0 {
            tls.process_new_packets()?;
            match tls.reader().read_to_end(&mut self.text) {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                _ => {}
            }
        }
        let greeting = self.text.split_first_chunk().and_then(|(message, rest)| {
            let (len, rest) = rest.split_first_chunk()?;
            Some(Greeting {
                evidence: rest.get(..u32::from_le_bytes(*len) as usize)?.into(),
                message: decode(*message),
            })
        });
        self.is_complete = greeting.is_some();
        Ok(greeting)
    }
}

fn greet<D>(
    tls: &mut ConnectionCommon<D>,
    message: [u8; MESSAGE_LEN],
    evidence: &[u8],
) -> Result<(), TunnelError> {
    let len = u32::try_from(evidence.len()).map_err(|_| TunnelError::TooLong)?;
    tls.set_buffer_limit(None);
    Ok(tls.writer().write_all(&[&message[..], &len.to_le_bytes(), evidence].concat())?)
}

fn take_output<D>(tls: &mut ConnectionCommon<D>, max_len: usize) -> Result<Vec<u8>, TunnelError> {
    let mut output = vec![0; max_len.min(SECURITY_CHUNK)];
    let len = tls.write_tls(&mut &mut output[..])?;
    output.truncate(len);
    Ok(output)
}

fn secret<D>(tls: &ConnectionCommon<D>) -> Result<Key, TunnelError> {
    let mut bytes = Zeroizing::new([0; 32]);
    tls.export_keying_material(&mut *bytes, b"EXPORTER-hazel-link", None)?;
    Ok(Key::from_bytes(&bytes))
}

/// The end at `hazel-local`. Send all its output, receive, and repeat until there is an answer. Greet on the way,
/// as soon as the handshake is over.
pub struct ClientTunnel(ClientConnection, Inbox);

impl ClientTunnel {
    /// Starts a handshake.
    pub fn new(config: Arc<ClientConfig>, server: ServerName<'static>) -> Result<Self, TunnelError> {
        Ok(Self(ClientConnection::new(config, server)?, Inbox::default()))
    }

    /// What evidence is bound to.
    pub fn tls(&self) -> &ConnectionCommon<ClientConnectionData> {
        &self.0
    }

    /// Says hello, once.
    pub fn greet(&mut self, hello: Hello, evidence: &[u8]) -> Result<(), TunnelError> {
        greet(&mut self.0, hello.encode(), evidence)
    }

    /// The next bytes to send, or none when it is the server's turn.
    pub fn take_output(&mut self) -> Result<Vec<u8>, TunnelError> {
        take_output(&mut self.0, SECURITY_CHUNK)
    }

    /// Takes bytes from the server, and returns its answer once that is complete.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<Option<Greeting<Welcome>>, TunnelError> {
        self.1.receive(&mut self.0, bytes, decode_answer)
    }

    /// The session's secret.
    pub fn secret(&self) -> Result<Key, TunnelError> {
        secret(&self.0)
    }
}

/// The end at `hazel-remote`.
pub struct ServerTunnel(ServerConnection, Inbox);

impl ServerTunnel {
    /// Waits for a handshake.
    pub fn new(config: Arc<ServerConfig>) -> Result<Self, TunnelError> {
        Ok(Self(ServerConnection::new(config)?, Inbox::default()))
    }

    /// What evidence is bound to.
    pub fn tls(&self) -> &ConnectionCommon<ServerConnectionData> {
        &self.0
    }

    /// Takes bytes from the client, and returns its hello, once, when that is complete.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<Option<Greeting<Hello>>, TunnelError> {
        self.1.receive(&mut self.0, bytes, Hello::decode)
    }

    /// Answers the hello, and returns the session's secret.
    pub fn answer(
        &mut self,
        answer: Result<Welcome, SessionRefusal>,
        evidence: &[u8],
    ) -> Result<Key, TunnelError> {
        greet(&mut self.0, encode_answer(answer), evidence)?;
        secret(&self.0)
    }

    /// Whether the hello has come, and nothing waits to be sent.
    pub fn is_finished(&self) -> bool {
        self.1.is_complete && !self.0.wants_write()
    }

    /// Up to `max_len` of the bytes that wait to be sent.
    pub fn take_output(&mut self, max_len: usize) -> Result<Vec<u8>, TunnelError> {
        take_output(&mut self.0, max_len)
    }
}
