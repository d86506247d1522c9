//! The TLS handshake of a session, as bytes in and bytes out.

use std::io::{self, Read, Write};
use std::sync::Arc;

use hazel_core::Key;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};
use zeroize::Zeroizing;

use crate::greeting::{MESSAGE_LEN, decode_answer, encode_answer};
use crate::{Hello, Refusal, SECURITY_CHUNK, Welcome};

/// Far more than any handshake needs.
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

/// Each end sends one message and receives one.
struct Tunnel {
    tls: Connection,
    received: usize,
    message: Vec<u8>,
}

impl Tunnel {
    fn new(tls: impl Into<Connection>) -> Self {
        Self { tls: tls.into(), received: 0, message: Vec::new() }
    }

    /// Returns the peer's message at the one call that completes it.
    fn receive(&mut self, mut bytes: &[u8]) -> Result<Option<[u8; MESSAGE_LEN]>, TunnelError> {
        self.received += bytes.len();
        if self.received > MAX_HANDSHAKE || self.message.len() == MESSAGE_LEN {
            return Err(TunnelError::TooLong);
        }
        while !bytes.is_empty() && self.tls.read_tls(&mut bytes)? > 0 {
            self.tls.process_new_packets()?;
        }
        let missing = (MESSAGE_LEN - self.message.len()) as u64;
        match self.tls.reader().take(missing).read_to_end(&mut self.message) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error.into()),
            _ => Ok(self.message.first_chunk().copied()),
        }
    }

    fn take_output(&mut self, max_len: usize) -> Result<Vec<u8>, TunnelError> {
        let mut output = vec![0; max_len.min(SECURITY_CHUNK)];
        let len = self.tls.write_tls(&mut &mut output[..])?;
        output.truncate(len);
        Ok(output)
    }

    fn secret(&self) -> Result<Key, TunnelError> {
        let mut bytes = Zeroizing::new([0; 32]);
        self.tls.export_keying_material(&mut *bytes, b"EXPORTER-hazel-link", None)?;
        Ok(Key::from_bytes(&bytes))
    }
}

/// The end at `hazel-local`. Send all its output, receive, and repeat until there is an answer.
pub struct ClientTunnel(Tunnel);

impl ClientTunnel {
    /// Starts a handshake. `hello` is sent only once the server has proved who it is.
    pub fn new(
        config: Arc<ClientConfig>,
        server: ServerName<'static>,
        hello: Hello,
    ) -> Result<Self, TunnelError> {
        let mut tunnel = Tunnel::new(ClientConnection::new(config, server)?);
        tunnel.tls.writer().write_all(&hello.encode())?;
        Ok(Self(tunnel))
    }

    /// The next bytes to send, or none when it is the server's turn.
    pub fn take_output(&mut self) -> Result<Vec<u8>, TunnelError> {
        self.0.take_output(SECURITY_CHUNK)
    }

    /// Takes bytes from the server, and returns its answer once that is complete.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<Option<Result<Welcome, Refusal>>, TunnelError> {
        Ok(self.0.receive(bytes)?.map(decode_answer))
    }

    /// The session's secret.
    pub fn secret(&self) -> Result<Key, TunnelError> {
        self.0.secret()
    }
}

/// The end at `hazel-remote`.
pub struct ServerTunnel(Tunnel);

impl ServerTunnel {
    /// Waits for a handshake.
    pub fn new(config: Arc<ServerConfig>) -> Result<Self, TunnelError> {
        Ok(Self(Tunnel::new(ServerConnection::new(config)?)))
    }

    /// Takes bytes from the client, and returns its hello, once, when that is complete and authentic.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<Option<Result<Hello, Refusal>>, TunnelError> {
        Ok(self.0.receive(bytes)?.map(Hello::decode))
    }

    /// Answers the hello, and returns the session's secret.
    pub fn answer(&mut self, answer: Result<Welcome, Refusal>) -> Result<Key, TunnelError> {
        self.0.tls.writer().write_all(&encode_answer(answer))?;
        self.0.secret()
    }

    /// Up to `max_len` of the bytes that wait to be sent.
    pub fn take_output(&mut self, max_len: usize) -> Result<Vec<u8>, TunnelError> {
        self.0.take_output(max_len)
    }
}

#[cfg(test)]
mod tests {
    use hazel_control::{Identity, IdentityPaths, Role, create_pki};
    use hazel_core::{VolumeId, WriterId};

    use super::*;

    /// Runs a handshake in which the server refuses the hello, and returns both ends' secrets.
    fn handshake(client_role: Role) -> Result<[Key; 2], TunnelError> {
        let dir = tempfile::tempdir().unwrap();
        create_pki(dir.path()).unwrap();
        let identity = |role| Identity::load(&IdentityPaths::in_dir(dir.path(), role), role).unwrap();
        let hello = Hello { volume: VolumeId::random(), writer: WriterId::random(), resume: None };
        let config = identity(client_role).client_config(Role::Remote);
        let mut client = ClientTunnel::new(config, Role::Remote.server_name(), hello)?;
        let mut server = ServerTunnel::new(identity(Role::Remote).server_config(&[Role::Local]))?;
        let mut server_secret = None;
        for _ in 0..1000 {
            let sent = client.take_output()?;
            if let Some(heard) = if sent.is_empty() { None } else { server.receive(&sent)? } {
                assert_eq!(heard, Ok(hello));
                server_secret = Some(server.answer(Err(Refusal::Recovering))?);
            }
            if let Some(answer) = client.receive(&server.take_output(50)?)? {
                assert_eq!(answer, Err(Refusal::Recovering));
                assert!(matches!(server.receive(b"more"), Err(TunnelError::TooLong)));
                return Ok([client.secret()?, server_secret.unwrap()]);
            }
        }
        panic!("the handshake does not end")
    }

    #[test]
    fn both_ends_agree_on_a_new_secret() {
        let [first, second] = [(); 2].map(|()| handshake(Role::Local).unwrap());
        assert_eq!(first[0], first[1]);
        assert_ne!(first[0], second[0]);
    }

    #[test]
    fn only_hazel_local_gets_a_session() {
        assert!(matches!(handshake(Role::Admin), Err(TunnelError::Tls(_))));
    }
}
