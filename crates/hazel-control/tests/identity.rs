//! Identities and their TLS configurations, with no sockets.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use hazel_control::{Identity, IdentityError, IdentityPaths, Role, create_pki};
use rustls::client::ResolvesClientCert;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    CertificateError, ClientConfig, ClientConnection, Connection, Error, HandshakeKind, ProtocolVersion,
    ServerConfig, ServerConnection, SignatureScheme,
};
use tempfile::TempDir;

fn deployment() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    create_pki(dir.path()).unwrap();
    dir
}

fn identity(dir: &TempDir, role: Role) -> Identity {
    Identity::load(&IdentityPaths::in_dir(dir.path(), role), role).unwrap()
}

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
    let dir = deployment();
    let client = identity(&dir, Role::Local).client_config(Role::Remote);
    let server = identity(&dir, Role::Remote).server_config(&[Role::Local]);
    for _ in 0..2 {
        let [client, server] = handshake(&client, &server).unwrap();
        assert_eq!((Role::of_peer(&client), Role::of_peer(&server)), (Some(Role::Remote), Some(Role::Local)));
        assert_eq!(client.protocol_version(), Some(ProtocolVersion::TLSv1_3));
        assert_eq!(client.handshake_kind(), Some(HandshakeKind::Full));
    }
}

#[test]
fn the_wrong_role_is_refused_on_either_side() {
    let dir = deployment();
    let server = identity(&dir, Role::Remote).server_config(&[Role::Local]);
    let error = handshake(&identity(&dir, Role::Admin).client_config(Role::Remote), &server).unwrap_err();
    assert!(error.to_string().contains("RoleNotAccepted(Admin)"), "{error}");
    let error = handshake(&identity(&dir, Role::Local).client_config(Role::Kbs), &server).unwrap_err();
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
    let (dir, other) = (deployment(), deployment());
    let server = identity(&dir, Role::Remote).server_config(&[Role::Local]);
    let refusal = |resolver: Arc<dyn ResolvesClientCert>| {
        let mut client = ClientConfig::clone(&identity(&dir, Role::Local).client_config(Role::Remote));
        client.client_auth_cert_resolver = resolver;
        handshake(&Arc::new(client), &server).unwrap_err()
    };
    let foreign = credentials(&identity(&other, Role::Local));
    let borrowed =
        CertifiedKey::new(credentials(&identity(&dir, Role::Local)).cert.clone(), foreign.key.clone());
    assert_eq!(refusal(Arc::new(NoCertificate)), Error::NoCertificatesPresented);
    assert_eq!(refusal(Arc::new(SingleCertAndKey::from(foreign))), CertificateError::UnknownIssuer.into());
    assert_eq!(refusal(Arc::new(SingleCertAndKey::from(borrowed))), CertificateError::BadSignature.into());
}

#[test]
fn files_that_do_not_belong_together_are_refused_at_load() {
    let (dir, other) = (deployment(), deployment());
    let good = IdentityPaths::in_dir(dir.path(), Role::Local);
    let refusal = |paths| Identity::load(&paths, Role::Local).unwrap_err();
    let with_key = |name: &str| refusal(IdentityPaths { key: dir.path().join(name), ..good.clone() });
    assert!(matches!(with_key("absent"), IdentityError::Read(..)));
    assert!(matches!(with_key("ca.pem"), IdentityError::NotPem(..)));
    assert!(matches!(with_key("admin.key"), IdentityError::BadKey(..)));
    let foreign = IdentityPaths { ca: other.path().join("ca.pem"), ..good.clone() };
    assert!(matches!(refusal(foreign), IdentityError::BadCertificate(..)));
    let admin = IdentityPaths::in_dir(dir.path(), Role::Admin);
    assert!(matches!(refusal(admin), IdentityError::WrongRole { found: Role::Admin, .. }));
}

#[test]
fn keys_are_private_and_never_replaced() {
    let dir = deployment();
    let before = fs::read(dir.path().join("ca.key")).unwrap();
    assert!(create_pki(dir.path()).is_err());
    assert_eq!(fs::read(dir.path().join("ca.key")).unwrap(), before);
    for name in ["ca.key", "kbs.key", "local.key", "remote.key", "admin.key"] {
        assert_eq!(fs::metadata(dir.path().join(name)).unwrap().permissions().mode() & 0o777, 0o600);
    }
}
