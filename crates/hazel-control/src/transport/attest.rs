//! The exchange of evidence that follows the TLS handshake.
//!
//! The client sends a frame, and the server answers with one. A frame is a kind (0 for evidence, 1 for the text of a
//! refusal), a little-endian `u32`, and that many bytes.

use std::io;

use hazel_attest::MAX_EVIDENCE_LEN;
use hazel_service::{Causes, OrLog};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::{client, server};

use super::{ALPN_ATTESTED, DialError, Duplex, Stream};
use crate::{Identity, Peer, Side};

const EVIDENCE: u8 = 0;
const REFUSAL: u8 = 1;

async fn send(stream: &mut impl Duplex, kind: u8, body: &[u8]) -> io::Result<()> {
    let len = u32::try_from(body.len()).map_err(io::Error::other)?;
    stream.write_all(&[&[kind][..], &len.to_le_bytes(), body].concat()).await?;
    stream.flush().await
}

async fn receive(stream: &mut impl Duplex) -> io::Result<(u8, Vec<u8>)> {
    let (kind, len) = (stream.read_u8().await?, stream.read_u32_le().await? as usize);
    if len > MAX_EVIDENCE_LEN {
        return Err(io::Error::other("its evidence is too long"));
    }
    let mut body = vec![0; len];
    stream.read_exact(&mut body).await.map(|_| (kind, body))
}

pub(super) async fn as_client(
    stream: &mut client::TlsStream<Stream>,
    identity: &Identity,
) -> Result<Peer, DialError> {
    let evidence = identity.evidence(Side::Client.binding(stream.get_ref().1)?).await?;
    // A server that refuses the certificate has said so by now, and that says more than a failure to send.
    let sent = send(stream, EVIDENCE, &evidence).await;
    match receive(stream).await.and_then(|answer| sent.map(|()| answer))? {
        (EVIDENCE, evidence) => Ok(Peer::verify(stream.get_ref().1, Side::Server, Some(&evidence))?),
        (_, cause) => Err(DialError::EvidenceRejected(String::from_utf8_lossy(&cause).into())),
    }
}

pub(super) async fn as_server(
    stream: &mut server::TlsStream<Stream>,
    identity: &Identity,
) -> io::Result<Peer> {
    if stream.get_ref().1.alpn_protocol() != Some(ALPN_ATTESTED) {
        return Peer::verify(stream.get_ref().1, Side::Client, None).map_err(io::Error::other);
    }
    let (_, evidence) = receive(stream).await?;
    match Peer::verify(stream.get_ref().1, Side::Client, Some(&evidence)) {
        Ok(peer) => {
            let binding = Side::Server.binding(stream.get_ref().1).map_err(io::Error::other)?;
            let own = identity.evidence(binding).await.map_err(io::Error::other)?;
            send(stream, EVIDENCE, &own).await.map(|()| peer)
        }
        Err(cause) => {
            // The refusal is the error to report, whether or not the client hears of it.
            let text = Causes(&cause).to_string();
            send(stream, REFUSAL, text.as_bytes()).await.or_log("tell a peer why it is refused");
            Err(io::Error::other(cause))
        }
    }
}
