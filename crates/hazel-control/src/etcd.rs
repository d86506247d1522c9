//! A small client of etcd, for the key broker's store. Its calls block, and go to whichever member answers.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::block_on;
use hazel_service::{Address, Causes, config};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde::{Deserialize, Serialize};
use tokio_rustls::TlsConnector;

use self::pb::kv_client::KvClient;
use crate::transport::{ALPN_HTTP2, Channel, DialTarget, Failover, Progress, Stream};

#[allow(unreachable_pub, reason = "generated code")]
mod pb {
    tonic::include_proto!("etcdserverpb");
}

/// Longer than an election, and short enough for a broker to try three members before a host's request fails.
const TIME_LIMIT: Duration = Duration::from_secs(4);
const MAX_RESPONSE_BYTES: usize = 128 << 20;

/// Where a cluster is, as a section of a configuration file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Its members' client addresses.
    pub endpoints: Vec<Address>,
    /// What each of this deployment's keys starts with.
    #[serde(default = "default_prefix")]
    pub prefix: String,
    /// Needed off loopback.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tls: Option<Tls>,
}

/// The usual prefix.
pub fn default_prefix() -> String {
    "hazel/".into()
}

/// PEM files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The authority of the members' certificates.
    pub ca: PathBuf,
    /// The broker's certificate for etcd.
    pub certificate: PathBuf,
    /// Its key.
    pub key: PathBuf,
}

impl Config {
    /// Where these settings point, given that they were written in `config_file`.
    #[must_use]
    pub fn resolve(&self, config_file: &Path) -> Self {
        let tls = self.tls.as_ref().map(|Tls { ca, certificate, key }| {
            let [ca, certificate, key] =
                [ca, certificate, key].map(|path| config::resolve(config_file, path));
            Tls { ca, certificate, key }
        });
        Self { tls, ..self.clone() }
    }
}

impl Tls {
    fn connector(&self) -> io::Result<TlsConnector> {
        // A parser's error is left out, as it may quote a key.
        let unusable = |path: &Path| io::Error::other(format!("cannot read {path:?} as PEM"));
        let certificates = |path: &Path| {
            CertificateDer::pem_file_iter(path)
                .and_then(Iterator::collect::<Result<Vec<_>, _>>)
                .map_err(|_| unusable(path))
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(&self.ca)?);
        let (chain, key) = (certificates(&self.certificate)?, PrivateKeyDer::from_pem_file(&self.key));
        let key = key.map_err(|_| unusable(&self.key))?;
        let mut config =
            ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .and_then(|builder| builder.with_root_certificates(roots).with_client_auth_cert(chain, key))
                .map_err(io::Error::other)?;
        config.alpn_protocols = vec![ALPN_HTTP2.to_vec()];
        Ok(Arc::new(config).into())
    }
}

/// A stored value.
pub struct Entry {
    /// Without the prefix.
    pub key: String,
    /// Its bytes.
    pub value: Vec<u8>,
    /// The cluster's revision at its last change.
    pub revision: i64,
}

/// A part of a transaction.
pub enum Operation {
    /// Sets a key.
    Put(String, Vec<u8>),
    /// Deletes the keys from the first up to, but without, the second.
    Delete(String, String),
}

/// A client. A transaction may take effect and still fail, or take effect twice.
#[derive(Clone)]
pub struct Client {
    members: Arc<Failover>,
    prefix: String,
}

macro_rules! call {
    ($client:expr, $method:ident, $request:expr) => {{
        let request = $request;
        let attempt = |channel| {
            let (request, client) = (Clone::clone(&request), KvClient::new(channel));
            async move { client.max_decoding_message_size(MAX_RESPONSE_BYTES).$method(request).await }
        };
        block_on($client.members.call(attempt)).map_err(|(member, status)| {
            let cause = std::error::Error::source(&status)
                .map_or(status.message().into(), |it| Causes(it).to_string());
            io::Error::new(io::ErrorKind::NotConnected, format!("etcd at {member}: {cause}"))
        })
    }};
}

impl Client {
    /// It connects at its first call.
    pub fn new(config: &Config) -> io::Result<Self> {
        let tls = config.tls.as_ref().map(Tls::connector).transpose()?;
        let member = |address: &Address| {
            address.check_tcp().map_err(io::Error::other)?;
            if tls.is_none() && !address.is_loopback() {
                return Err(io::Error::other(format!(
                    "etcd at {address} is off loopback, so it needs [etcd.tls]"
                )));
            }
            let name = ServerName::try_from(address.host()).map_err(io::Error::other)?;
            let (place, tls) = (DialTarget::Tcp(address.clone()), tls.clone());
            let dial = move |progress: Progress| {
                let (place, tls, name) = (place.clone(), tls.clone(), name.clone());
                async move {
                    let stream = progress.watch(place.connect().await?);
                    Ok(match tls {
                        Some(tls) => (Box::new(tls.connect(name, stream).await?) as Stream, None),
                        None => (stream, None),
                    })
                }
            };
            Ok((address.to_string(), Channel::dialling(dial, None)))
        };
        let members = config.endpoints.iter().map(member).collect::<io::Result<_>>()?;
        Ok(Self {
            members: Failover::start("etcd.endpoints", members, TIME_LIMIT).map_err(io::Error::other)?,
            prefix: config.prefix.clone(),
        })
    }

    fn key(&self, key: &str) -> Vec<u8> {
        [&self.prefix, key].concat().into()
    }

    /// The newest value of a key.
    pub fn get(&self, key: &str) -> io::Result<Option<Entry>> {
        Ok(self.range(key, &format!("{key}\0"), 1)?.pop())
    }

    /// The first `limit` keys from `start` up to, but without, `end`. Zero is no limit.
    pub fn range(&self, start: &str, end: &str, limit: i64) -> io::Result<Vec<Entry>> {
        let request = pb::RangeRequest { key: self.key(start), range_end: self.key(end), limit };
        let entry = |found: pb::KeyValue| Entry {
            key: String::from_utf8_lossy(found.key.get(self.prefix.len()..).unwrap_or_default()).into(),
            value: found.value,
            revision: found.mod_revision,
        };
        Ok(call!(self, range, request)?.kvs.into_iter().map(entry).collect())
    }

    /// Does all of these at once, and returns the revision that they make. With a `guard`, it does so only if that
    /// key was last changed at that revision, or is absent and that is zero.
    pub fn transact(
        &self,
        guard: Option<(&str, i64)>,
        operations: Vec<Operation>,
    ) -> io::Result<Option<i64>> {
        let compare = |(key, revision)| pb::Compare {
            target: pb::compare::Target::Mod.into(),
            key: self.key(key),
            mod_revision: Some(revision),
        };
        let operation = |operation| pb::Operation {
            request: Some(match operation {
                Operation::Put(key, value) => {
                    pb::operation::Request::Put(pb::Put { key: self.key(&key), value })
                }
                Operation::Delete(start, end) => pb::operation::Request::DeleteRange(pb::DeleteRange {
                    key: self.key(&start),
                    range_end: self.key(&end),
                }),
            }),
        };
        let request = pb::TxnRequest {
            compare: guard.map(compare).into_iter().collect(),
            success: operations.into_iter().map(operation).collect(),
        };
        let answer = call!(self, txn, request)?;
        Ok(answer.header.filter(|_| answer.succeeded).map(|header| header.revision))
    }

    /// Has the cluster forget all values that were replaced by this revision.
    pub fn compact(&self, revision: i64) -> io::Result<()> {
        call!(self, compact, pb::CompactionRequest { revision }).map(drop)
    }
}
