//! A TPM's evidence: the attestation key's public area, a quote, its signature, and the PCRs' values.

use ring::signature::{ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};

use super::commands::ENDORSEMENT;
use super::connection::Connection;
use super::pcrs::PcrValues;
use super::templates::{self, ALG_ECDSA, ALG_SHA256, words};
use super::{ATTEMPTS, Pcrs, Tpm, TpmClaims};
use crate::hex::Hex;
use crate::wire::{Reader, sized};
use crate::{AttestError, Attester, Binding, EvidenceError, Kind, evidence};

const TPM_GENERATED: u32 = 0xff54_4347;
const ST_ATTEST_QUOTE: u16 = 0x8018;
const CLOCK_AND_FIRMWARE_LEN: usize = 17 + 8;

#[derive(Debug)]
pub(crate) struct TpmAttester {
    pub(crate) device: Tpm,
    pub(crate) pcrs: Pcrs,
}

impl Attester for TpmAttester {
    fn evidence(&self, binding: &Binding) -> Result<Vec<u8>, AttestError> {
        let mut tpm = Connection::open(&self.device)?;
        // Unlike the owner's seed, the endorsement seed outlasts a clear, and so the enrolment does too.
        let key = tpm.create_primary(ENDORSEMENT, &templates::attestation_key())?;
        for _ in 0..ATTEMPTS {
            let values = tpm.read_pcrs(&self.pcrs)?;
            let [quote, signature] = tpm.quote(key.handle, nonce(binding), &self.pcrs)?;
            if Quote::parse(&quote).is_some_and(|quote| quote.covers(&values)) {
                return evidence::wrap(Kind::Tpm, &[&key.public, &quote, &signature, &values.encode()]);
            }
        }
        Err(AttestError::Unusable(format!("PCRs {} keep changing while they are quoted", self.pcrs)))
    }
}

/// A TPM that has only SHA-256 has no room for the whole binding.
pub(super) fn nonce(binding: &Binding) -> Hex<32> {
    Hex::sha256(&[b"hazel tpm quote 1", binding])
}

pub(crate) fn verify(parts: [&[u8]; 4], binding: &Binding) -> Result<TpmClaims, EvidenceError> {
    let [public, signed, signature, values] = parts;
    let point = public.strip_prefix(&templates::attestation_key_head()[..]).ok_or_else(|| {
        EvidenceError::untrusted("the attestation key is not a restricted P-256 signing key fixed to its TPM")
    })?;
    let point = pair(point).ok_or(EvidenceError::Malformed("attestation key"))?;
    let signature = signature.strip_prefix(&words(&[ALG_ECDSA, ALG_SHA256])[..]).and_then(pair);
    UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, [&[4][..], &point].concat())
        .verify(signed, &signature.ok_or(EvidenceError::Malformed("signature"))?)
        .map_err(|_| EvidenceError::untrusted("the attestation key did not sign the quote"))?;

    let quote = Quote::parse(signed)
        .ok_or_else(|| EvidenceError::untrusted("what is signed is not a TPM's quote"))?;
    if quote.nonce != nonce(binding).0 {
        return Err(EvidenceError::AnotherSession);
    }
    let pcrs = PcrValues::decode(values).ok_or(EvidenceError::Malformed("list of PCRs"))?;
    if !quote.covers(&pcrs) {
        return Err(EvidenceError::untrusted("the PCR values are not those that were quoted"));
    }
    Ok(TpmClaims { key: Hex::sha256(&[public]), pcrs })
}

/// Two numbers of up to 256 bits, each padded to 32 bytes.
fn pair(bytes: &[u8]) -> Option<[u8; 64]> {
    let mut reader = Reader(bytes);
    let mut pair = [0; 64];
    for padded in pair.chunks_mut(32) {
        let number = reader.sized()?;
        padded[32usize.checked_sub(number.len())?..].copy_from_slice(number);
    }
    reader.end().map(|()| pair)
}

struct Quote<'a> {
    nonce: &'a [u8],
    /// The `TPMS_QUOTE_INFO`.
    selection_and_digest: &'a [u8],
}

impl<'a> Quote<'a> {
    fn parse(attest: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(attest);
        reader.literal(&TPM_GENERATED.to_be_bytes())?;
        reader.literal(&ST_ATTEST_QUOTE.to_be_bytes())?;
        let _signer = reader.sized()?;
        let nonce = reader.sized()?;
        reader.bytes(CLOCK_AND_FIRMWARE_LEN)?;
        Some(Self { nonce, selection_and_digest: reader.0 })
    }

    /// The digest alone would let one PCR's value pass for another's.
    fn covers(&self, values: &PcrValues) -> bool {
        self.selection_and_digest == [values.pcrs().selection(), sized(&values.digest().0)].concat()
    }
}
