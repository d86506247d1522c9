//! The answer to each option.

use zerocopy::IntoBytes;

use super::{Conclusion, Listing, Terms, Tls};
use crate::BLOCK_SIZE;
use crate::wire::{
    ALLOCATION_CONTEXT, ALLOCATION_CONTEXT_ID, MAX_PAYLOAD, OptionReply, Violation, export_flag, info, magic,
    option, option_reply, wire_len,
};

const EXPORT_FLAGS: u16 = export_flag::HAS_FLAGS
    | export_flag::SEND_FLUSH
    | export_flag::SEND_FUA
    | export_flag::SEND_TRIM
    | export_flag::SEND_WRITE_ZEROES;

/// Why an option is refused. The client may go on with another.
#[derive(Debug, thiserror::Error)]
enum OptionError {
    #[error("this option is not supported")]
    Unsupported,
    #[error("the option's data is malformed")]
    Malformed,
    #[error("the option's data is too long")]
    TooLong,
    #[error("metadata contexts need structured replies")]
    Unstructured,
    #[error("no export has this name")]
    UnknownExport,
    #[error("this server needs TLS")]
    TlsRequired,
    #[error("TLS has started already")]
    TlsStarted,
}

impl OptionError {
    fn code(&self) -> u32 {
        match self {
            Self::Unsupported => option_reply::UNSUPPORTED,
            Self::TlsRequired => option_reply::TLS_REQUIRED,
            Self::Malformed | Self::Unstructured | Self::TlsStarted => option_reply::INVALID,
            Self::TooLong => option_reply::TOO_BIG,
            Self::UnknownExport => option_reply::UNKNOWN,
        }
    }
}

/// What the client has asked for so far.
#[derive(Default)]
pub(super) struct Haggling {
    pub(super) no_zeroes: bool,
    /// Whether a newer connection's first change would end this one's right to make any.
    pub(super) is_replaceable: bool,
    tls: Tls,
    structured: bool,
    /// The name of the export for which `base:allocation` is selected.
    mapped_export: Option<String>,
}

impl Haggling {
    pub(super) fn new(tls: Tls) -> Self {
        Self { tls, ..Self::default() }
    }

    /// `data` is `None` if it was too long to keep.
    pub(super) fn answer<E>(
        &mut self,
        option: u32,
        data: Option<&[u8]>,
        exports: &[Listing<E>],
        output: &mut Vec<u8>,
    ) -> Result<Option<Conclusion>, Violation> {
        if option == option::EXPORT_NAME {
            if self.tls == Tls::Due {
                return Err(Violation::Plaintext);
            }
            let index = data.and_then(|name| find(exports, name).ok()).ok_or(Violation::UnknownExport)?;
            output.extend(exports[index].size.to_be_bytes());
            output.extend(self.flags_of(&exports[index]).to_be_bytes());
            output.extend(std::iter::repeat_n(0, if self.no_zeroes { 0 } else { 124 }));
            return Ok(Some(self.choose(index, exports)));
        }
        let mut replies = Replies { option, output };
        let outcome = self.consider(data.map(Fields).ok_or(OptionError::TooLong), exports, &mut replies);
        match &outcome {
            Ok(_) => replies.put(option_reply::ACK, &[]),
            Err(refusal) => replies.put(refusal.code(), &[refusal.to_string().as_bytes()]),
        }
        Ok(outcome.ok().flatten())
    }

    fn consider<E>(
        &mut self,
        data: Result<Fields<'_>, OptionError>,
        exports: &[Listing<E>],
        replies: &mut Replies<'_>,
    ) -> Result<Option<Conclusion>, OptionError> {
        match replies.option {
            option::ABORT => return Ok(Some(Conclusion::Aborted)),
            option::START_TLS if self.tls == Tls::Started => return Err(OptionError::TlsStarted),
            option::START_TLS if self.tls == Tls::Due => {
                data?.end()?;
                self.tls = Tls::Started;
                return Ok(Some(Conclusion::StartTls));
            }
            _ if self.tls == Tls::Due => return Err(OptionError::TlsRequired),
            option::GO => return Ok(Some(self.choose(self.describe(data?, exports, replies)?, exports))),
            option::INFO => _ = self.describe(data?, exports, replies)?,
            option::LIST => {
                data?.end()?;
                for Listing { name, .. } in exports {
                    replies.put(option_reply::SERVER, &[wire_len(name.len()).as_bytes(), name.as_bytes()]);
                }
            }
            option::STRUCTURED_REPLY => {
                data?.end()?;
                self.structured = true;
            }
            option::LIST_META_CONTEXT => {
                let (_, queries) = data?.context_queries(exports)?;
                if queries.is_empty()
                    || queries.iter().any(|&query| query == b"base:" || query == ALLOCATION_CONTEXT)
                {
                    replies.put(option_reply::META_CONTEXT, &[&[0; 4], ALLOCATION_CONTEXT]);
                }
            }
            option::SET_META_CONTEXT => {
                // Even a refused selection replaces the one before it.
                self.mapped_export = None;
                if !self.structured {
                    return Err(OptionError::Unstructured);
                }
                let (index, queries) = data?.context_queries(exports)?;
                if queries.contains(&ALLOCATION_CONTEXT) {
                    self.mapped_export = Some(exports[index].name.clone());
                    let id = ALLOCATION_CONTEXT_ID.to_be_bytes();
                    replies.put(option_reply::META_CONTEXT, &[&id, ALLOCATION_CONTEXT]);
                }
            }
            _ => return Err(OptionError::Unsupported),
        }
        Ok(None)
    }

    fn choose<E>(&self, index: usize, exports: &[Listing<E>]) -> Conclusion {
        let Listing { size, is_read_only, .. } = exports[index];
        let block_status = self.mapped_export.as_ref() == Some(&exports[index].name);
        Conclusion::Chose(index, Terms { size, is_read_only, structured: self.structured, block_status })
    }

    fn flags_of<E>(&self, listing: &Listing<E>) -> u16 {
        EXPORT_FLAGS
            | match (listing.is_read_only, self.is_replaceable) {
                (true, _) => export_flag::READ_ONLY | export_flag::CAN_MULTI_CONN,
                (false, false) => export_flag::CAN_MULTI_CONN,
                (false, true) => 0,
            }
    }

    /// Answers INFO or GO, and returns the index of the export.
    fn describe<E>(
        &self,
        mut data: Fields<'_>,
        exports: &[Listing<E>],
        replies: &mut Replies<'_>,
    ) -> Result<usize, OptionError> {
        let name = data.string()?;
        let count = u16::from_be_bytes(data.array()?);
        let wanted =
            (0..count).map(|_| data.array().map(u16::from_be_bytes)).collect::<Result<Vec<_>, _>>()?;
        data.end()?;
        let index = find(exports, name)?;
        let Listing { name, size, .. } = &exports[index];
        let mut put = |kind: u16, data: &[&[u8]]| {
            replies.put(option_reply::INFO, &[&kind.to_be_bytes(), &data.concat()])
        };
        put(info::EXPORT, &[&size.to_be_bytes(), &self.flags_of(&exports[index]).to_be_bytes()]);
        put(
            info::BLOCK_SIZE,
            &[&1u32.to_be_bytes(), wire_len(BLOCK_SIZE).as_bytes(), &MAX_PAYLOAD.to_be_bytes()],
        );
        if wanted.contains(&info::NAME) {
            put(info::NAME, &[name.as_bytes()]);
        }
        Ok(index)
    }
}

fn find<E>(exports: &[Listing<E>], name: &[u8]) -> Result<usize, OptionError> {
    let found = exports
        .iter()
        .position(|listing| name.is_empty() && listing.is_default || listing.name.as_bytes() == name);
    found.ok_or(OptionError::UnknownExport)
}

/// What remains of an option's data.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N], OptionError> {
        let (array, rest) = self.0.split_first_chunk().ok_or(OptionError::Malformed)?;
        self.0 = rest;
        Ok(*array)
    }

    fn string(&mut self) -> Result<&'a [u8], OptionError> {
        let len = u32::from_be_bytes(self.array()?) as usize;
        self.0.split_off(..len).ok_or(OptionError::Malformed)
    }

    fn end(self) -> Result<(), OptionError> {
        if self.0.is_empty() { Ok(()) } else { Err(OptionError::Malformed) }
    }

    /// The index of an export, and the names of the metadata contexts that are asked for.
    fn context_queries<E>(mut self, exports: &[Listing<E>]) -> Result<(usize, Vec<&'a [u8]>), OptionError> {
        let name = self.string()?;
        let mut queries = Vec::new();
        for _ in 0..u32::from_be_bytes(self.array()?) {
            queries.push(self.string()?);
        }
        self.end()?;
        Ok((find(exports, name)?, queries))
    }
}

struct Replies<'a> {
    option: u32,
    output: &'a mut Vec<u8>,
}

impl Replies<'_> {
    fn put(&mut self, kind: u32, data: &[&[u8]]) {
        let header = OptionReply {
            magic: magic::OPTION_REPLY.into(),
            option: self.option.into(),
            kind: kind.into(),
            len: wire_len(data.iter().map(|part| part.len()).sum()),
        };
        self.output.extend_from_slice(header.as_bytes());
        data.iter().for_each(|part| self.output.extend_from_slice(part));
    }
}
