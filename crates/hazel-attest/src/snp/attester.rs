//! Gathers a guest's report and certificates.

use std::path::{Path, PathBuf};

use x509_cert::Certificate;
use x509_cert::der::{DecodePem, Encode};

use crate::tsm::{self, Entry};
use crate::wire::Reader;
use crate::{AttestError, Attester, Binding, Kind, evidence};

const PROVIDER: &str = "sev_guest";

pub(super) const VCEK: u128 = 0x63da758d_e664_4564_adc5_f4b93be8accd;
const VLEK: u128 = 0xa8074bc2_a25a_483e_aae6_39c045a0b8a1;
pub(super) const ASK: u128 = 0x4ab7b379_bbac_4fe4_a02f_05aef327c782;

#[derive(Debug)]
pub(crate) struct SnpAttester {
    pub(crate) certificates: Option<PathBuf>,
}

impl Attester for SnpAttester {
    fn evidence(&self, binding: &Binding) -> Result<Vec<u8>, AttestError> {
        let entry = || Entry::create(Path::new(tsm::REPORTS));
        let (report, [key, issuer]) = if let Some(path) = &self.certificates {
            let certificates = from_file(path)?;
            let [report] = entry()?.report(PROVIDER, binding, ["outblob"])?;
            (report, certificates)
        } else {
            let [report, table] = entry()?.report(PROVIDER, binding, ["outblob", "auxblob"])?;
            (report, from_host(&table)?)
        };
        evidence::wrap(Kind::SevSnp, &[&report, &key, &issuer])
    }
}

pub(super) fn from_file(path: &Path) -> Result<[Vec<u8>; 2], AttestError> {
    let content = tsm::read_limited(path)?;
    let text = String::from_utf8_lossy(&content);
    let mut certificates = text
        .split_inclusive("-----END CERTIFICATE-----")
        .map(|pem| Certificate::from_pem(pem.trim()).and_then(|certificate| certificate.to_der()));
    match (certificates.next(), certificates.next()) {
        (Some(Ok(key)), Some(Ok(issuer))) => Ok([key, issuer]),
        _ => Err(AttestError::Unusable(format!(
            "{} must hold the VCEK or VLEK and then its issuer, in PEM",
            path.display()
        ))),
    }
}

pub(super) fn from_host(table: &[u8]) -> Result<[Vec<u8>; 2], AttestError> {
    // The firmware prefers a VLEK where one is loaded.
    match (find(table, VLEK).or_else(|| find(table, VCEK)), find(table, ASK)) {
        (Some(key), Some(issuer)) => Ok([key.to_vec(), issuer.to_vec()]),
        _ => Err(AttestError::Unusable(
            "the host does not supply the VCEK or VLEK and its issuer: name a file of them in `certificates`"
                .into(),
        )),
    }
}

/// Looks in the GHCB specification's table of certificates. The host writes it, and the parser in `sev`
/// follows its offsets unchecked.
fn find(table: &[u8], wanted: u128) -> Option<&[u8]> {
    let mut entries = Reader(table);
    loop {
        let guid = entries.array().map(u128::from_be_bytes).filter(|guid| *guid != 0)?;
        let offset = u32::from_le_bytes(entries.array()?) as usize;
        let len = u32::from_le_bytes(entries.array()?) as usize;
        if guid == wanted {
            return table.get(offset..)?.get(..len);
        }
    }
}
