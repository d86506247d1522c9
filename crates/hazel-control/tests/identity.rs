//! Identities and their TLS configurations, with no sockets.
#![allow(clippy::unwrap_used)]

mod common;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::SystemTime;

use common::{DAY, Deployment, ROLES};
use hazel_control::{Identity, IdentityConfig, IdentityError, Peer, PrivateKey, Role, Side, Subject, Trust};
use rustls::client::ResolvesClientCert;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, Error, HandshakeKind, ProtocolVersion,
    ServerConfig, ServerConnection, SignatureScheme,
};

fn pass(from: &mut Connection, to: &mut Connection) -> Result<(), Error> {
    let mut bytes = Vec::new();
    while from.wants_write() {
        from.write_tls(&mut bytes).unwrap();
    }
    let mut unread = bytes.as_slice();
    while !unread.is_empty() {
        to.read_tls(&mut unread).unwrap();
        to.process_new_packets()?;
    }
    Ok(())
}

fn handshake(client: &Arc<ClientConfig>, server: &Arc<ServerConfig>) -> Result<[Connection; 2], Error> {
    let mut client = ClientConnection::new(client.clone(), "any.invalid".try_into().unwrap())?.into();
    let mut server = ServerConnection::new(server.clone())?.into();
    for _ in 0..2 {
        pass(&mut client, &mut server)?;
        pass(&mut server, &mut client)?;
    }
    Ok([client, server])
}

fn credentials(identity: &Identity) -> Arc<CertifiedKey> {
    let schemes = [SignatureScheme::ECDSA_NISTP256_SHA256];
    identity.client_config(Role::Remote).client_auth_cert_resolver.resolve(&[], &schemes).unwrap()
}

#[test]
fn each_side_learns_the_others_role_in_a_full_handshake_every_time() {
    let own = Deployment::new();
    let client = own.identity(Role::Local).client_config(Role::Remote);
    let server = own.identity(Role::Remote).server_config(&[Role::Local]);
    for _ in 0..2 {
        let [client, server] = handshake(&client, &server).unwrap();
        for (session, role) in [(&client, Role::Remote), (&server, Role::Local)] {
            let peer = match session {
                Connection::Client(session) => Peer::verify(session, Side::Server, None).unwrap(),
                Connection::Server(session) => Peer::verify(session, Side::Client, None).unwrap(),
            };
            assert_eq!((peer.role(), peer.key()), (role, own.identity(role).public_key().fingerprint()));
        }
        assert_eq!(client.protocol_version(), Some(ProtocolVersion::TLSv1_3));
        assert_eq!(client.handshake_kind(), Some(HandshakeKind::Full));
    }
}

#[test]
fn the_wrong_role_is_refused_on_either_side() {
    let own = Deployment::new();
    let server = own.identity(Role::Remote).server_config(&[Role::Local]);
    let error = handshake(&own.identity(Role::Admin).client_config(Role::Remote), &server).unwrap_err();
    assert!(error.to_string().contains("RoleNotAccepted(Admin)"), "{error}");
    let error = handshake(&own.identity(Role::Local).client_config(Role::Kbs), &server).unwrap_err();
    assert!(error.to_string().contains("RoleNotAccepted(Remote)"), "{error}");
}

#[derive(Debug)]
struct NoCertificate;

impl ResolvesClientCert for NoCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        None
    }

    fn has_certs(&self) -> bool {
        false
    }
}

#[test]
fn a_client_needs_this_deployments_certificate_and_its_key() {
    let (own, other) = (Deployment::new(), Deployment::new());
    let server = own.identity(Role::Remote).server_config(&[Role::Local]);
    let refusal = |resolver: Arc<dyn ResolvesClientCert>| {
        let mut client = ClientConfig::clone(&own.identity(Role::Local).client_config(Role::Remote));
        client.client_auth_cert_resolver = resolver;
        handshake(&Arc::new(client), &server).unwrap_err()
    };
    let foreign = credentials(&other.identity(Role::Local));
    let borrowed =
        CertifiedKey::new(credentials(&own.identity(Role::Local)).cert.clone(), foreign.key.clone());
    assert_eq!(refusal(Arc::new(NoCertificate)), Error::NoCertificatesPresented);
    assert_eq!(refusal(Arc::new(SingleCertAndKey::from(foreign))), CertificateError::UnknownIssuer.into());
    assert_eq!(refusal(Arc::new(SingleCertAndKey::from(borrowed))), CertificateError::BadSignature.into());
}

#[test]
fn files_that_do_not_belong_together_are_refused_at_load() {
    let (own, other) = (Deployment::new(), Deployment::new());
    let good = own.files(Role::Local);
    let refusal = |paths| Identity::load(&paths, Role::Local).unwrap_err();
    let with_key = |name: &str| refusal(IdentityConfig { key: own.dir.path().join(name), ..good.clone() });
    assert!(matches!(with_key("absent"), IdentityError::Read(..)));
    assert!(matches!(with_key("ca.pem"), IdentityError::Malformed(..)));
    assert!(matches!(with_key("admin.key"), IdentityError::BadKey(..)));
    let foreign = IdentityConfig { ca: other.dir.path().join("ca.pem"), ..good.clone() };
    assert!(matches!(refusal(foreign), IdentityError::BadCertificate(..)));
    let admin = own.files(Role::Admin);
    assert!(matches!(refusal(admin), IdentityError::WrongRole { found: Role::Admin, .. }));
}

#[test]
fn keys_are_private_and_never_replaced() {
    let own = Deployment::new();
    for files in ROLES.map(|role| own.files(role)) {
        let before = fs::read(&files.key).unwrap();
        files.create(&PrivateKey::random(), "", "", &Trust::default()).unwrap_err();
        assert_eq!(fs::read(&files.key).unwrap(), before);
        assert_eq!(fs::metadata(&files.key).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn an_expired_certificate_is_refused_on_either_side_until_it_is_renewed() {
    let own = Deployment::new();
    let [local, remote] = [Role::Local, Role::Remote].map(|role| own.identity(role));
    let (client, server) = (local.client_config(Role::Remote), remote.server_config(&[Role::Local]));
    for identity in [local, remote] {
        let subject =
            Subject { key: identity.public_key().clone(), role: identity.role(), attestation_key: None };
        let renew = |until| identity.renew(&own.authority.certify(&subject, until).unwrap()).unwrap();
        renew(SystemTime::now() - DAY);
        let error = handshake(&client, &server).unwrap_err();
        assert!(
            matches!(error, Error::InvalidCertificate(CertificateError::ExpiredContext { .. })),
            "{error}"
        );
        let refusal = own.identity(identity.role()).check_usable().unwrap_err().to_string();
        assert_eq!(refusal, IdentityError::Expired(own.files(identity.role()).certificate).to_string());
        renew(SystemTime::now() + 10 * DAY);
        handshake(&client, &server).unwrap();
        let reloaded = own.identity(identity.role());
        assert_eq!([reloaded.is_due(18 * DAY), reloaded.is_due(22 * DAY)], [false, true]);
    }
}

#[test]
fn a_renewal_changes_neither_key_nor_role_nor_authority() {
    let (own, other) = (Deployment::new(), Deployment::new());
    let (identity, path) = (own.identity(Role::Local), own.files(Role::Local).certificate);
    let (key, before) = (identity.public_key(), fs::read(&path).unwrap());
    for (issuer, key, role) in [
        (&own, PrivateKey::random().public(), Role::Local),
        (&own, key.clone(), Role::Admin),
        (&other, key.clone(), Role::Local),
    ] {
        let subject = Subject { key, role, attestation_key: None };
        identity.renew(&issuer.authority.certify(&subject, SystemTime::now() + DAY).unwrap()).unwrap_err();
        assert_eq!(fs::read(&path).unwrap(), before);
    }
}
