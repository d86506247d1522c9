//! The link's handshake under a deployment's identities. `hazel-link` itself knows of none.

use futures_lite::future::block_on;
use hazel_attest::EvidenceError;
use hazel_control::{Distrust, Identity, Peer, Role, Side};
use hazel_core::{Key, VolumeId};
use hazel_link::{ClientTunnel, Hello, Hosts, ServerTunnel, SessionRefusal, TunnelError, WriterName};

use crate::deployment::Deployment;
use crate::swtpm::Swtpm;

const HOSTS: Hosts = Hosts { boot: 1, are_local: true, accept_loss: false, is_behind: false };

struct Link {
    client: ClientTunnel,
    server: ServerTunnel,
}

impl Link {
    fn handshake(client: &Identity, server: &Identity) -> Result<Self, TunnelError> {
        let mut client = ClientTunnel::new(client.client_config(Role::Remote), Role::Remote.server_name())?;
        let mut server = ServerTunnel::new(server.server_config(&[Role::Local]))?;
        for _ in 0..1000 {
            assert!(server.receive(&client.take_output()?)?.is_none());
            assert!(client.receive(&server.take_output(50)?)?.is_none());
            if !server.tls().is_handshaking() {
                return Ok(Self { client, server });
            }
        }
        panic!("the handshake does not end")
    }

    /// The client's and the server's.
    fn evidence(&self, client: &Identity, server: &Identity) -> [Vec<u8>; 2] {
        let ends = [
            (client, Side::Client.binding(self.client.tls())),
            (server, Side::Server.binding(self.server.tls())),
        ];
        ends.map(|(identity, binding)| block_on(identity.evidence(binding.unwrap())).unwrap())
    }

    /// Returns what the other end makes of the client and of the server, and the server's secret.
    fn greet(&mut self, [clients, servers]: &[Vec<u8>; 2]) -> ([Result<Peer, Distrust>; 2], Key) {
        let Self { client, server } = self;
        let hello = Hello {
            is_probe: false,
            volume: VolumeId::random(),
            writer: WriterName(1),
            hosts: HOSTS,
            resume: None,
            shared: true,
        };
        client.greet(hello, clients).unwrap();
        let heard = (0..1000).find_map(|_| server.receive(&client.take_output().unwrap()).unwrap()).unwrap();
        let secret = server.answer(Err(SessionRefusal::Recovering), servers).unwrap();
        let answer =
            (0..10_000).find_map(|_| client.receive(&server.take_output(50).unwrap()).unwrap()).unwrap();
        assert_eq!((heard.message, &heard.evidence), (Ok(hello), clients));
        assert_eq!((answer.message, &answer.evidence), (Err(SessionRefusal::Recovering), servers));
        let peers = [
            Peer::verify(server.tls(), Side::Client, Some(&heard.evidence)),
            Peer::verify(client.tls(), Side::Server, Some(&answer.evidence)),
        ];
        (peers, secret)
    }
}

#[test]
fn both_ends_agree_on_a_new_secret_and_then_take_no_more() {
    let deployment = Deployment::new();
    let [local, remote] = [Role::Local, Role::Remote].map(|role| deployment.identity(role));
    let [first, second] = [(); 2].map(|()| {
        let mut link = Link::handshake(&local, &remote).unwrap();
        let (peers, secret) = link.greet(&link.evidence(&local, &remote));
        assert_eq!(peers.map(Result::unwrap), [&local, &remote].map(|it| it.as_peer().unwrap()));
        assert_eq!(link.client.secret().unwrap(), secret);
        assert!(matches!(link.server.receive(b"more"), Err(TunnelError::TooLong)));
        assert!(matches!(link.client.receive(b"more"), Err(TunnelError::TooLong)));
        secret
    });
    assert_ne!(first, second);
}

#[test]
fn only_hazel_local_gets_a_session_and_only_from_hazel_remote() {
    let deployment = Deployment::new();
    let roles = [Role::Kbs, Role::Local, Role::Remote, Role::Admin, Role::Tenant];
    for (client, server) in roles.into_iter().flat_map(|client| roles.map(|server| (client, server))) {
        match Link::handshake(&deployment.identity(client), &deployment.identity(server)) {
            Ok(_) => assert_eq!((client, server), (Role::Local, Role::Remote)),
            Err(error) => {
                assert_ne!((client, server), (Role::Local, Role::Remote));
                assert!(error.to_string().contains("RoleNotAccepted"), "{error}");
            }
        }
    }
}

#[test]
fn evidence_of_another_session_or_of_the_other_end_is_refused() {
    let (deployment, tpm) = (Deployment::new(), Swtpm::start());
    let [local, remote] = [Role::Local, Role::Remote].map(|role| tpm.certify(&deployment, role));
    let [mut genuine, mut other, mut mirrored] = [(); 3].map(|()| Link::handshake(&local, &remote).unwrap());
    let (evidence, [clients, servers]) =
        (genuine.evidence(&local, &remote), mirrored.evidence(&local, &remote));
    for peer in other.greet(&evidence).0.into_iter().chain(mirrored.greet(&[servers, clients]).0) {
        assert!(matches!(peer, Err(Distrust::Evidence(EvidenceError::AnotherSession))), "{peer:?}");
    }
    assert_eq!(genuine.greet(&evidence).0.map(|peer| peer.unwrap().attestation()), ["tpm"; 2]);
}

#[test]
fn the_longest_evidence_gets_through_and_an_endless_greeting_does_not() {
    let deployment = Deployment::new();
    let [local, remote] = [Role::Local, Role::Remote].map(|role| deployment.identity(role));
    let longest = [1, 2].map(|byte| vec![byte; hazel_attest::MAX_EVIDENCE_LEN]);
    assert!(Link::handshake(&local, &remote).unwrap().greet(&longest).0.iter().all(Result::is_err));

    let Link { mut client, mut server } = Link::handshake(&local, &remote).unwrap();
    let hello = Hello {
        is_probe: false,
        volume: VolumeId::random(),
        writer: WriterName(1),
        hosts: HOSTS,
        resume: None,
        shared: false,
    };
    client.greet(hello, &vec![0; 1 << 20]).unwrap();
    let end = (0..1000).find_map(|_| server.receive(&client.take_output().unwrap()).transpose());
    assert!(matches!(end, Some(Err(TunnelError::TooLong))));
}
