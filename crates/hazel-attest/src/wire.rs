//! Bounds-checked reading of big-endian structures, and lists of parts that each follow their length.

pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn bytes(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.bytes(N)?.try_into().ok()
    }

    pub(crate) fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    /// A `TPM2B`: bytes after their 16-bit length.
    pub(crate) fn sized(&mut self) -> Option<&'a [u8]> {
        let len = self.u16()?;
        self.bytes(len.into())
    }

    pub(crate) fn literal(&mut self, expected: &[u8]) -> Option<()> {
        (self.bytes(expected.len())? == expected).then_some(())
    }

    pub(crate) fn end(&self) -> Option<()> {
        self.0.is_empty().then_some(())
    }
}

/// Makes a `TPM2B`.
pub(crate) fn sized(bytes: &[u8]) -> Vec<u8> {
    let len = u16::try_from(bytes.len()).expect("no TPM structure reaches 64 KiB");
    [&len.to_be_bytes()[..], bytes].concat()
}

pub(crate) fn join(header: &[u8], parts: &[&[u8]]) -> Vec<u8> {
    let mut joined = header.to_vec();
    for part in parts {
        joined.extend(u32::try_from(part.len()).expect("every part is read with a limit").to_be_bytes());
        joined.extend(*part);
    }
    joined
}

/// Splits what follows the header into exactly `N` parts.
pub(crate) fn split<const N: usize>(body: &[u8]) -> Option<[&[u8]; N]> {
    let mut reader = Reader(body);
    let mut parts = [&[][..]; N];
    for part in &mut parts {
        let len = reader.u32()?;
        *part = reader.bytes(len.try_into().ok()?)?;
    }
    reader.end().map(|()| parts)
}
