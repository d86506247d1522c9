//! Evidence counts only in the TLS session, and at the end of it, that it was made for.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use futures_lite::future::block_on;
use hazel_control::{Broker, Identity, Peer, Role, Side};
use rustls::{ClientConnection, ServerConnection, StreamOwned};

use crate::served::{Served, assert_refused};
use crate::swtpm::Swtpm;

const ALPN: &[u8] = b"hazel-attested/1";
const ANOTHER_SESSION: &str = "the evidence was made for another session";

fn send(stream: &mut impl Write, evidence: &[u8]) {
    stream
        .write_all(&[&[0][..], &u32::try_from(evidence.len()).unwrap().to_le_bytes(), evidence].concat())
        .unwrap();
}

/// Evidence, or the text of a refusal.
fn receive(stream: &mut impl Read) -> Result<Vec<u8>, String> {
    let mut header = [0; 5];
    stream.read_exact(&mut header).unwrap();
    let [kind, len @ ..] = header;
    let mut body = vec![0; u32::from_le_bytes(len) as usize];
    stream.read_exact(&mut body).unwrap();
    if kind == 0 { Ok(body) } else { Err(String::from_utf8(body).unwrap()) }
}

/// A connection to the broker that has come as far as the exchange of evidence.
struct Session(StreamOwned<ClientConnection, TcpStream>);

impl Session {
    fn open(served: &Served, identity: &Identity) -> Self {
        let mut config = Arc::unwrap_or_clone(identity.client_config(Role::Kbs));
        config.alpn_protocols = vec![ALPN.into()];
        let mut tls = ClientConnection::new(config.into(), Role::Kbs.server_name()).unwrap();
        let mut tcp = TcpStream::connect(served.address.to_string()).unwrap();
        tls.complete_io(&mut tcp).unwrap();
        Self(StreamOwned::new(tls, tcp))
    }

    fn evidence(&self, identity: &Identity, side: Side) -> Vec<u8> {
        block_on(identity.evidence(side.binding(&self.0.conn).unwrap())).unwrap()
    }

    /// Returns the broker's.
    fn present(mut self, evidence: &[u8]) -> Result<Vec<u8>, String> {
        send(&mut self.0, evidence);
        let answer = receive(&mut self.0);
        match &answer {
            Ok(evidence) => drop(Peer::verify(&self.0.conn, Side::Server, Some(evidence)).unwrap()),
            Err(_) => assert!(!matches!(self.0.read(&mut [0]), Ok(1)), "it went on after a refusal"),
        }
        answer
    }

    #[track_caller]
    fn assert_refuses(self, evidence: &[u8]) {
        let cause = self.present(evidence).unwrap_err();
        assert!(cause.contains(ANOTHER_SESSION), "{cause}");
    }
}

#[test]
fn replayed_evidence_is_refused() {
    let (served, tpm) = (Served::new(), Swtpm::start());
    for gateway in [served.deployment.identity(Role::Local), tpm.certify(&served.deployment, Role::Local)] {
        let first = Session::open(&served, &gateway);
        let evidence = first.evidence(&gateway, Side::Client);
        first.present(&evidence).unwrap();
        Session::open(&served, &gateway).assert_refuses(&evidence);
    }
    assert_eq!(served.audited_refusal(ANOTHER_SESSION)["action"], "connect");
}

#[test]
fn unused_evidence_of_another_open_session_is_refused() {
    let (served, tpm) = (Served::new(), Swtpm::start());
    let gateway = tpm.certify(&served.deployment, Role::Local);
    // It has the gateway's key and certificate, and lacks only the TPM.
    let copy = served.deployment.identity(Role::Local);
    let (genuine, relaying) = (Session::open(&served, &gateway), Session::open(&served, &copy));
    let evidence = genuine.evidence(&gateway, Side::Client);
    relaying.assert_refuses(&evidence);
    genuine.present(&evidence).unwrap();
}

#[test]
fn evidence_for_the_other_end_of_the_same_session_is_refused() {
    let (served, tpm) = (Served::new(), Swtpm::start());
    let gateway = tpm.certify(&served.deployment, Role::Local);
    let session = Session::open(&served, &gateway);
    let evidence = session.evidence(&gateway, Side::Server);
    session.assert_refuses(&evidence);
}

#[test]
fn a_client_refuses_a_broker_that_relays_the_real_ones_evidence() {
    let tpm = Swtpm::start();
    let served = crate::measurements::broker_with(&tpm);
    let gateway = served.deployment.identity(Role::Local);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = Broker::remote(&[listener.local_addr().unwrap().into()], &gateway).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut config =
                Arc::unwrap_or_clone(served.deployment.identity(Role::Kbs).server_config(&[Role::Local]));
            config.alpn_protocols = vec![ALPN.into()];
            let mut relay =
                StreamOwned::new(ServerConnection::new(config.into()).unwrap(), listener.accept().unwrap().0);
            receive(&mut relay).unwrap();
            let onward = Session::open(&served, &gateway);
            let own = onward.evidence(&gateway, Side::Client);
            send(&mut relay, &onward.present(&own).unwrap());
            assert!(!matches!(relay.read(&mut [0]), Ok(1)), "the client made its call");
        });
        assert_refused(client.view(), ANOTHER_SESSION);
    });
}
