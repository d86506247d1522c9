//! Turns a stream of bytes, split anywhere, into PDUs.

use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};

use super::pdu::{CommonHeader, DIGEST_LEN, Digests, Pdu, ProtocolError, kind, shape};

const COMMON_LEN: usize = size_of::<CommonHeader>();

/// A step of the stream. A PDU with data is followed by that much `Data`, and then by `DataEnd`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Event<'a> {
    Pdu { pdu: Pdu, data_len: usize },
    Data(&'a [u8]),
    DataEnd { intact: bool },
}

/// What a common header says about the rest of its PDU, once checked.
#[derive(Clone, Copy)]
struct Frame {
    common: CommonHeader,
    digests: Digests,
    /// The header with its digest and padding.
    prefix_len: usize,
    data_len: usize,
}

#[derive(Clone, Copy)]
enum State {
    Common,
    Header(Frame),
    Data { remaining: usize, digest: bool },
    DataDigest,
}

/// Holds no more than one header. Data passes through as slices of the input.
pub(crate) struct Decoder {
    digests: Digests,
    state: State,
    held: [u8; 256],
    held_len: usize,
    data_crc: Digest,
    finished: u64,
}

impl Decoder {
    pub(crate) fn new() -> Self {
        Self {
            digests: Digests::default(),
            state: State::Common,
            held: [0; 256],
            held_len: 0,
            data_crc: Digest::new(CrcAlgorithm::Crc32Iscsi),
            finished: 0,
        }
    }

    pub(crate) fn expect_digests(&mut self, digests: Digests) {
        self.digests = digests;
    }

    /// The position in the stream of the PDU that has begun and not ended, if there is one.
    pub(crate) fn unfinished(&self) -> Option<u64> {
        (self.held_len > 0 || !matches!(self.state, State::Common)).then_some(self.finished)
    }

    /// Tells `take` how much data the current PDU lacks, and skips as much as that says it has taken from the stream.
    /// Data with a digest has to pass through [`next`](Self::next).
    pub(crate) fn bypass(&mut self, take: impl FnOnce(usize) -> usize) {
        if let State::Data { remaining, digest: false } = &mut self.state {
            *remaining -= take(*remaining);
        }
    }

    /// Consumes `input` up to the next event. `None` means that all of it is consumed.
    pub(crate) fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Event<'a>>, ProtocolError> {
        loop {
            let state = self.state;
            match state {
                State::Common if self.gather(input, COMMON_LEN) => self.state = State::Header(self.frame()?),
                State::Header(frame) if self.gather(input, frame.prefix_len) => {
                    return self.header(frame).map(Some);
                }
                State::Data { remaining: 0, digest: true } => self.state = State::DataDigest,
                State::Data { remaining: 0, digest: false } => return Ok(Some(self.end_data(true))),
                State::Data { remaining, digest } if !input.is_empty() => {
                    let (data, rest) = input.split_at(remaining.min(input.len()));
                    *input = rest;
                    if digest {
                        self.data_crc.update(data);
                    }
                    self.state = State::Data { remaining: remaining - data.len(), digest };
                    return Ok(Some(Event::Data(data)));
                }
                State::DataDigest if self.gather(input, DIGEST_LEN) => {
                    let digest = self.data_crc.finalize_reset().to_le_bytes();
                    return Ok(Some(self.end_data(self.held[..DIGEST_LEN] == digest[..DIGEST_LEN])));
                }
                _ => return Ok(None),
            }
        }
    }

    /// Moves input into `held`, and says whether `len` bytes are there now.
    fn gather(&mut self, input: &mut &[u8], len: usize) -> bool {
        let (bytes, rest) = input.split_at(input.len().min(len - self.held_len));
        self.held[self.held_len..][..bytes.len()].copy_from_slice(bytes);
        self.held_len += bytes.len();
        *input = rest;
        self.held_len == len
    }

    fn frame(&self) -> Result<Frame, ProtocolError> {
        let common: CommonHeader =
            zerocopy::transmute!(std::array::from_fn::<u8, COMMON_LEN, _>(|i| self.held[i]));
        let (header_len, may_have_data) = shape(common.kind).ok_or(ProtocolError::UnknownPdu(common.kind))?;
        let total_len = common.total_len.get() as usize;
        let header_digest = self.digests.of_pdu(common.kind, false).header;
        let bare_len = usize::from(header_len) + usize::from(header_digest) * DIGEST_LEN;
        let has_data = total_len > bare_len;
        let digests = self.digests.of_pdu(common.kind, has_data);
        if common.header_len != header_len {
            return Err(ProtocolError::BadLength);
        }
        if Digests::from_bits(common.flags) != digests {
            return Err(ProtocolError::WrongDigests);
        }
        // The data of a termination request follows its header at once, whatever the offset says.
        let padded = has_data && common.kind >= kind::COMMAND;
        let prefix_len = if padded { common.data_offset.into() } else { bare_len };
        match total_len.checked_sub(prefix_len + usize::from(digests.data) * DIGEST_LEN) {
            Some(data_len)
                if prefix_len >= bare_len && (data_len > 0) == has_data && (may_have_data || !has_data) =>
            {
                Ok(Frame { common, digests, prefix_len, data_len })
            }
            _ => Err(ProtocolError::BadLength),
        }
    }

    fn header(&mut self, frame: Frame) -> Result<Event<'static>, ProtocolError> {
        let Frame { common, digests, data_len, .. } = frame;
        let (header, after) = self.held.split_at(common.header_len.into());
        if digests.header && after[..DIGEST_LEN] != crc32_iscsi(header).to_le_bytes() {
            return Err(ProtocolError::HeaderDigest);
        }
        let pdu = Pdu::from_parts(common.kind, common.flags, &header[COMMON_LEN..])
            .ok_or(ProtocolError::BadLength)?;
        if let Pdu::HostData { extent, .. } | Pdu::TargetData { extent, .. } = pdu
            && (data_len == 0 || extent.len() != data_len)
        {
            return Err(ProtocolError::BadLength);
        }
        if data_len == 0 {
            self.end_pdu();
        } else {
            self.held_len = 0;
            self.state = State::Data { remaining: data_len, digest: digests.data };
        }
        Ok(Event::Pdu { pdu, data_len })
    }

    fn end_data(&mut self, intact: bool) -> Event<'static> {
        self.end_pdu();
        Event::DataEnd { intact }
    }

    fn end_pdu(&mut self) {
        self.state = State::Common;
        self.held_len = 0;
        self.finished += 1;
    }
}
