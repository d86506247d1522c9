//! The certificates for NBD over TLS, in a directory such as QEMU and nbdkit use.

use std::path::Path;
use std::sync::Arc;

use hazel_service::Failure;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::{self, PemObject};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{RootCertStore, ServerConfig};

const AUTHORITIES: &str = "ca-cert.pem";
const REVOCATIONS: &str = "ca-crl.pem";
const CERTIFICATE: &str = "server-cert.pem";
const KEY: &str = "server-key.pem";

/// Accepts the clients that the directory's authority has certified, and not revoked.
pub(super) fn server_config(dir: &Path) -> Result<Arc<ServerConfig>, Failure> {
    let unusable =
        |name: &str, cause: Failure| cause.context(format!("cannot use {:?} for NBD", dir.join(name)));
    let provider = Arc::new(aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    for authority in read(&dir.join(AUTHORITIES), "certificate")? {
        roots.add(authority).map_err(|error| unusable(AUTHORITIES, Failure::usage(error)))?;
    }
    let mut clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    // A link to a list that is missing must not pass for having no list.
    if dir.join(REVOCATIONS).symlink_metadata().is_ok() {
        clients = clients.with_crls(read(&dir.join(REVOCATIONS), "revocation list")?);
    }
    let clients = clients.build().map_err(|error| unusable(REVOCATIONS, Failure::usage(error)))?;
    let chain = read(&dir.join(CERTIFICATE), "certificate")?;
    let key = read::<PrivateKeyDer<'static>>(&dir.join(KEY), "private key")?.swap_remove(0);
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain, key)
        .map_err(|error| unusable(KEY, Failure::usage(error)))?;
    // Every connection shows its certificate.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

/// Returns one item at least. A parser's error is left out, as it may quote a key.
fn read<T: PemObject>(path: &Path, kind: &str) -> Result<Vec<T>, Failure> {
    match T::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(items) if !items.is_empty() => Ok(items),
        Err(pem::Error::Io(error)) => Err(Failure::usage(error).context(format!("cannot read {path:?}"))),
        _ => Err(Failure::usage(format!("{path:?} holds no {kind} in PEM form"))),
    }
}
