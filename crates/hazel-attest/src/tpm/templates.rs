//! The `TPMT_PUBLIC` of each object. A primary key follows from its template and the TPM's seed, so a change
//! here would change every enrolled key, or lose every sealed secret.

use crate::hex::Hex;
use crate::wire::sized;

const ALG_AES: u16 = 0x06;
const ALG_KEYEDHASH: u16 = 0x08;
pub(super) const ALG_SHA256: u16 = 0x0b;
pub(super) const ALG_NULL: u16 = 0x10;
pub(super) const ALG_ECDSA: u16 = 0x18;
const ALG_ECC: u16 = 0x23;
const ALG_CFB: u16 = 0x43;
const NIST_P256: u16 = 3;

const FIXED_TPM: u32 = 1 << 1;
const FIXED_PARENT: u32 = 1 << 4;
const SENSITIVE_DATA_ORIGIN: u32 = 1 << 5;
const USER_WITH_AUTH: u32 = 1 << 6;
const ADMIN_WITH_POLICY: u32 = 1 << 7;
const NO_DA: u32 = 1 << 10;
const RESTRICTED: u32 = 1 << 16;
const DECRYPT: u32 = 1 << 17;
const SIGN: u32 = 1 << 18;

const PRIMARY: u32 = FIXED_TPM | FIXED_PARENT | SENSITIVE_DATA_ORIGIN | USER_WITH_AUTH | NO_DA | RESTRICTED;

pub(super) fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn head(algorithm: u16, attributes: u32, policy: &[u8], parameters: &[u16]) -> Vec<u8> {
    [&words(&[algorithm, ALG_SHA256])[..], &attributes.to_be_bytes(), &sized(policy), &words(parameters)]
        .concat()
}

/// All of the attestation key that comes before its point. Being restricted, the key signs nothing that
/// looks like a quote unless the TPM itself made it.
pub(super) fn attestation_key_head() -> Vec<u8> {
    head(ALG_ECC, PRIMARY | SIGN, &[], &[ALG_NULL, ALG_ECDSA, ALG_SHA256, NIST_P256, ALG_NULL])
}

pub(super) fn attestation_key() -> Vec<u8> {
    [attestation_key_head(), sized(b"hazel attestation key"), sized(&[])].concat()
}

pub(super) fn storage_key() -> Vec<u8> {
    let head = head(ALG_ECC, PRIMARY | DECRYPT, &[], &[ALG_AES, 128, ALG_CFB, ALG_NULL, NIST_P256, ALG_NULL]);
    [head, sized(b"hazel storage key"), sized(&[])].concat()
}

/// Without `USER_WITH_AUTH`, no password stands in for the policy.
pub(super) fn sealed_secret(policy: Hex<32>) -> Vec<u8> {
    let attributes = FIXED_TPM | FIXED_PARENT | ADMIN_WITH_POLICY | NO_DA;
    [head(ALG_KEYEDHASH, attributes, &policy.0, &[ALG_NULL]), sized(&[])].concat()
}
