//! The text form that NVMe gives its secrets: a prefix, then the bytes and their CRC-32 in Base64, then a colon.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use crc_fast::crc32_iso_hdlc;
use zeroize::Zeroizing;

use crate::SecretError;

/// Writes the whole text.
pub fn encode(prefix: &str, bytes: &[u8]) -> Zeroizing<String> {
    let checked = Zeroizing::new([bytes, &crc32_iso_hdlc(bytes).to_le_bytes()].concat());
    Zeroizing::new([prefix, &Zeroizing::new(STANDARD.encode(&checked)), ":"].concat())
}

/// Reads the part that is in Base64.
pub fn decode(encoded: &str) -> Result<Zeroizing<Vec<u8>>, SecretError> {
    let checked = Zeroizing::new(STANDARD.decode(encoded).map_err(|_| SecretError::Form)?);
    let parts = checked.split_last_chunk().filter(|(bytes, _)| [32, 48, 64].contains(&bytes.len()));
    let (bytes, checksum) = parts.ok_or(SecretError::Length)?;
    if crc32_iso_hdlc(bytes).to_le_bytes() != *checksum {
        return Err(SecretError::Checksum);
    }
    Ok(Zeroizing::new(bytes.into()))
}
