//! One end of a TLS connection: records go in and plaintext comes out, and the other way round.

#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::{Poll, Waker};

use hazel_buf::Buf;
use hazel_rt::net::SendBatch;
use nix::errno::Errno;
use s2n_tls::callbacks::{ClientHelloCallback, ConnectionFuture};
use s2n_tls::config::{self, Config};
use s2n_tls::connection::Connection;
use s2n_tls::enums::{Blinding, Mode, PskHmac};
use s2n_tls::error::Error;
use s2n_tls::security::Policy;

use super::key::names_in;
use super::{Psk, hello};
use crate::{Credentials, Nqn, TlsKey};

/// It has TLS 1.3 alone, with the cipher and the groups that NVMe asks for.
const POLICY: &str = "AWS-CRT-SDK-TLSv1.3";
/// Linux offers one. Each costs some hashing before its host has proved anything.
const MAX_IDENTITIES: usize = 4;

/// Why a TLS connection has ended.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TlsError {
    #[error("TLS has failed: no key here has the identity {0:?}")]
    UnknownKey(String),
    #[error("TLS has failed: {}", .0.message())]
    Failed(#[from] Error),
    #[error("the peer has ended TLS")]
    Ended,
}

/// A host that has proved itself by a handshake, for one subsystem.
pub(crate) struct Peer {
    pub(crate) host: Nqn,
    pub(crate) subsystem: Nqn,
    /// Those that its key follows from.
    pub(crate) credentials: Credentials,
}

type FindCredentials = Box<dyn Fn(&Nqn, &Nqn) -> Option<Credentials> + Send + Sync>;

/// A server's part in choosing the key.
struct Choice {
    find: FindCredentials,
    /// Whom the client claims to be, or else the first identity that it has offered in vain.
    claim: Option<Result<Peer, String>>,
}

struct Chooser;

impl ClientHelloCallback for Chooser {
    fn on_client_hello(
        &self,
        connection: &mut Connection,
    ) -> Result<Option<Pin<Box<dyn ConnectionFuture>>>, Error> {
        let hello = connection.client_hello()?.raw_message()?;
        let offered = || hello::identities(&hello).take(MAX_IDENTITIES).map(String::from_utf8_lossy);
        let Some(choice) = connection.application_context_mut::<Choice>() else { return Ok(None) };
        let chosen = offered().find_map(|identity| {
            let (host, subsystem) = names_in(&identity)?;
            let credentials = (choice.find)(&host, &subsystem)?;
            let psk =
                TlsKey::of(&credentials).psks(&host, &subsystem).find(|psk| psk.identity == identity)?;
            Some((psk, Peer { host, subsystem, credentials }))
        });
        let (psk, peer) = chosen.unzip();
        let unknown = || offered().next().unwrap_or_default().chars().take(512).collect();
        choice.claim = Some(peer.ok_or_else(unknown));
        // There is no certificate, so without a key the handshake fails.
        psk.map(|psk| offer(connection, &psk)).transpose().map(|_| None)
    }
}

fn offer(connection: &mut Connection, Psk { identity, secret }: &Psk) -> Result<(), Error> {
    let mut psk = s2n_tls::psk::Builder::new()?;
    psk.set_identity(identity.as_bytes())?.set_secret(&**secret)?.set_hmac(PskHmac::SHA256)?;
    connection.append_psk(&psk.build()?)
}

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let build = || {
        let mut config = config::Builder::new();
        config.with_system_certs(false)?.set_security_policy(&Policy::from_version(POLICY)?)?;
        config.set_client_hello_callback(Chooser)?;
        config.build()
    };
    build().expect("the library has these settings")
});

/// Starts the TLS library, which reads files. Otherwise the first session does that, on its worker thread.
pub(crate) fn prepare() {
    LazyLock::force(&CONFIG);
}

/// What the library takes for its socket.
struct Wire {
    /// Empty except during [`Session::with_input`].
    arrived: Cell<*const [u8]>,
    records: RefCell<SendBatch>,
}

const NOTHING: *const [u8] = &[];

unsafe extern "C" fn read(wire: *mut c_void, into: *mut u8, room: u32) -> c_int {
    // SAFETY: the context is the session's `Wire`, which outlives its connection and is only ever shared.
    let wire = unsafe { &*wire.cast::<Wire>() };
    // SAFETY: it is empty, or else the slice that `with_input` has borrowed further up this stack.
    let arrived = unsafe { &*wire.arrived.get() };
    let (taken, rest) = arrived.split_at(arrived.len().min(room as usize).min(c_int::MAX as usize));
    if taken.is_empty() {
        Errno::EWOULDBLOCK.set();
        return -1;
    }
    // SAFETY: the library has `room` bytes of its own at `into`.
    unsafe { into.copy_from_nonoverlapping(taken.as_ptr(), taken.len()) };
    wire.arrived.set(rest);
    c_int::try_from(taken.len()).unwrap_or(c_int::MAX)
}

unsafe extern "C" fn write(wire: *mut c_void, bytes: *const u8, len: u32) -> c_int {
    let len = len.min(c_int::MAX.cast_unsigned());
    // SAFETY: the context is as for `read`, and the library has `len` bytes at `bytes`.
    let (wire, bytes) = unsafe { (&*wire.cast::<Wire>(), std::slice::from_raw_parts(bytes, len as usize)) };
    wire.records.borrow_mut().push_shared(Buf::copy_from(bytes).freeze());
    len.cast_signed()
}

pub(crate) struct Session {
    /// First, so that it is dropped before the wire that it points to.
    connection: Connection,
    wire: Rc<Wire>,
    is_established: bool,
}

impl Session {
    fn new(mode: Mode) -> Result<Self, Error> {
        let wire = Rc::new(Wire { arrived: Cell::new(NOTHING), records: RefCell::default() });
        let (mut connection, context) = (Connection::new(mode), Rc::as_ptr(&wire).cast_mut().cast());
        // The library would otherwise put the whole thread to sleep after an error. Its delay hides the timing of
        // ciphers that TLS 1.3 does not have.
        connection.set_config(CONFIG.clone())?.set_blinding(Blinding::SelfService)?.prefer_throughput()?;
        // It demands a waker for any callback, although the one here never waits.
        connection.set_waker(Some(Waker::noop()))?;
        connection.set_receive_callback(Some(read))?.set_send_callback(Some(write))?;
        // SAFETY: the context is what those two expect, and the session keeps it for longer than the connection.
        unsafe { connection.set_receive_context(context)?.set_send_context(context)? };
        Ok(Self { connection, wire, is_established: false })
    }

    /// `find` gives the credentials of a host for a subsystem.
    pub(crate) fn server(
        find: impl Fn(&Nqn, &Nqn) -> Option<Credentials> + Send + Sync + 'static,
    ) -> Result<Self, TlsError> {
        let mut session = Self::new(Mode::Server)?;
        session.connection.set_application_context(Choice { find: Box::new(find), claim: None });
        Ok(session)
    }

    /// Its hello is ready to be [sent](Self::swap_records) after the first call of [`open`](Self::open).
    pub(crate) fn client(psk: &Psk) -> Result<Self, TlsError> {
        let mut session = Self::new(Mode::Client)?;
        offer(&mut session.connection, psk)?;
        Ok(session)
    }

    pub(crate) fn is_established(&self) -> bool {
        self.is_established
    }

    /// A server's client, once the handshake has proved it. Only the first call has it.
    pub(crate) fn take_peer(&mut self) -> Option<Peer> {
        self.is_established.then(|| self.take_claim()?.ok())?
    }

    fn take_claim(&mut self) -> Option<Result<Peer, String>> {
        self.connection.application_context_mut::<Choice>()?.claim.take()
    }

    /// Lets the library read from `arrived` during `work`, and leaves what it has not read.
    fn with_input<T>(&mut self, arrived: &mut &[u8], work: impl FnOnce(&mut Connection) -> T) -> T {
        self.wire.arrived.set(*arrived);
        let outcome = work(&mut self.connection);
        *arrived = &arrived[arrived.len() - self.wire.arrived.replace(NOTHING).len()..];
        outcome
    }

    /// Takes some of the bytes that have arrived, and returns how much of `plaintext` it has filled. That is zero only
    /// once it has taken them all.
    pub(crate) fn open(&mut self, arrived: &mut &[u8], plaintext: &mut [u8]) -> Result<usize, TlsError> {
        if !self.is_established {
            match self.with_input(arrived, |connection| connection.poll_negotiate().map_ok(drop)) {
                Poll::Pending => return Ok(0),
                Poll::Ready(Ok(())) if self.connection.negotiated_psk_identity_length()? > 0 => {}
                // A certificate proves nothing here.
                Poll::Ready(Ok(())) => return Err(TlsError::UnknownKey(String::new())),
                Poll::Ready(Err(error)) => {
                    return Err(self
                        .take_claim()
                        .and_then(Result::err)
                        .map_or(error.into(), TlsError::UnknownKey));
                }
            }
            self.is_established = true;
        }
        match self.with_input(arrived, |connection| connection.poll_recv(plaintext))? {
            Poll::Pending => Ok(0),
            Poll::Ready(0) => Err(TlsError::Ended),
            Poll::Ready(len) => Ok(len),
        }
    }

    /// Turns `plaintext` into records. The session must be established.
    pub(crate) fn seal(&mut self, mut plaintext: &[u8]) -> Result<(), TlsError> {
        while !plaintext.is_empty() {
            // The wire takes all that it is given, so this never has to wait.
            let Poll::Ready(taken) = self.connection.poll_send(plaintext)? else {
                return Err(TlsError::Ended);
            };
            plaintext = &plaintext[taken..];
        }
        Ok(())
    }

    /// Gives the records that are to be sent, in exchange for an empty batch.
    pub(crate) fn swap_records(&mut self, empty: SendBatch) -> SendBatch {
        self.wire.records.replace(empty)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Secret;

    fn credentials() -> Credentials {
        Credentials::new(Secret::random(), Secret::random()).unwrap()
    }

    fn names() -> (Nqn, Nqn) {
        ("nqn.2026-01.test:host".parse().unwrap(), "nqn.2026-01.test:disk".parse().unwrap())
    }

    fn records(from: &mut Session) -> Vec<u8> {
        from.swap_records(SendBatch::new()).unsent().collect::<Vec<_>>().concat()
    }

    /// Delivers bytes in pieces of seven, and returns their plaintext.
    fn deliver(bytes: &[u8], to: &mut Session) -> Result<Vec<u8>, TlsError> {
        let (mut plaintext, mut room) = (Vec::new(), [0; 1000]);
        for mut piece in bytes.chunks(7).chain([&[][..]]) {
            while let len @ 1.. = to.open(&mut piece, &mut room)? {
                plaintext.extend(&room[..len]);
            }
            assert!(piece.is_empty());
        }
        Ok(plaintext)
    }

    fn shake_hands(psk: &Psk, known: Credentials) -> Result<(Session, Session), TlsError> {
        let (mut client, mut server) =
            (Session::client(psk)?, Session::server(move |_, _| Some(known.clone()))?);
        deliver(&[], &mut client)?;
        while !server.is_established() {
            assert!(server.take_peer().is_none());
            deliver(&records(&mut client), &mut server)?;
            deliver(&records(&mut server), &mut client)?;
        }
        Ok((client, server))
    }

    #[test]
    fn each_derivation_proves_its_host_and_carries_data_unseen() {
        let ((host, subsystem), known, message) = (names(), credentials(), b"a tenant's secret".repeat(3000));
        for psk in TlsKey::of(&known).psks(&host, &subsystem) {
            let (mut client, mut server) = shake_hands(&psk, known.clone()).unwrap();
            let peer = server.take_peer().unwrap();
            assert_eq!((&peer.host, &peer.subsystem, &peer.credentials), (&host, &subsystem, &known));
            client.seal(&message).unwrap();
            let sent = records(&mut client);
            assert!(!sent.windows(6).any(|window| window == b"secret"));
            assert_eq!(deliver(&sent, &mut server).unwrap(), message);
            assert!(deliver(&sent, &mut server).is_err(), "a replay is refused");
        }
    }

    #[test]
    fn a_wrong_key_is_refused_whether_or_not_its_identity_shows_that() {
        let (host, subsystem) = names();
        for psk in TlsKey::of(&credentials()).psks(&host, &subsystem) {
            let error = shake_hands(&psk, credentials()).err().unwrap();
            assert_eq!(
                matches!(error, TlsError::UnknownKey(_)),
                psk.identity.starts_with("NVMe1"),
                "{error}"
            );
        }
    }
}
