//! The fixed newstyle handshake: a greeting, and then options until the client chooses an export.

mod options;
#[cfg(test)]
mod tests;

use zerocopy::big_endian::U32;

use self::options::Haggling;
use crate::wire::{self, OptionHeader, Partial, Violation, handshake_flag, magic};

/// Room for the longest name and then some. The data of a longer option is skipped.
const MAX_OPTION_LEN: usize = 2 * wire::MAX_STRING;
const OFFERED: u16 = handshake_flag::FIXED_NEWSTYLE | handshake_flag::NO_ZEROES;

/// An export, and what clients are told about it.
pub(crate) struct Listing<E> {
    pub(crate) name: String,
    pub(crate) size: u64,
    pub(crate) is_read_only: bool,
    /// Whether it also answers to the empty name.
    pub(crate) is_default: bool,
    pub(crate) export: E,
}

/// What was agreed for the transmission phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub(crate) size: u64,
    pub(crate) is_read_only: bool,
    pub(crate) structured: bool,
    pub(crate) block_status: bool,
}

/// How a handshake ends well.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Conclusion {
    /// The client chose the export at this index.
    Chose(usize, Terms),
    Aborted,
    /// TLS starts once the reply is sent, and the handshake goes on inside it.
    StartTls,
}

/// Where a connection stands with TLS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Tls {
    #[default]
    Unavailable,
    /// Nothing else can be agreed first, so nothing that a stranger has injected carries over.
    Due,
    Started,
}

pub(crate) struct Handshake {
    stage: Stage,
    haggling: Haggling,
}

enum Stage {
    Flags(Partial<U32>),
    Header(Partial<OptionHeader>),
    /// `data` is `None` if there is too much of it.
    Data {
        option: u32,
        missing: usize,
        data: Option<Vec<u8>>,
    },
}

impl Handshake {
    /// Greets the client.
    pub(crate) fn new(tls: Tls, output: &mut Vec<u8>) -> Self {
        output.extend(magic::GREETING.to_be_bytes());
        output.extend(magic::OPTION.to_be_bytes());
        output.extend(OFFERED.to_be_bytes());
        Self { stage: Stage::Flags(Partial::new()), haggling: Haggling::new(tls) }
    }

    /// Does not invite the client to make changes over several connections.
    pub(crate) fn forbid_multi_conn(&mut self) {
        self.haggling.is_replaceable = true;
    }

    /// Takes bytes up to the end of one option, so that a client which never reads cannot pile up replies.
    /// `exports` may change from call to call.
    pub(crate) fn receive<E>(
        &mut self,
        input: &mut &[u8],
        exports: &[Listing<E>],
        output: &mut Vec<u8>,
    ) -> Result<Option<Conclusion>, Violation> {
        loop {
            match &mut self.stage {
                Stage::Flags(partial) => {
                    let Some(flags) = partial.gather(input).map(U32::get) else { return Ok(None) };
                    if flags & !u32::from(OFFERED) != 0 {
                        return Err(Violation::ClientFlags(flags));
                    }
                    self.haggling.no_zeroes = flags & u32::from(handshake_flag::NO_ZEROES) != 0;
                    self.stage = Stage::Header(Partial::new());
                }
                Stage::Header(partial) => {
                    let Some(header) = partial.gather(input) else { return Ok(None) };
                    if header.magic != magic::OPTION {
                        return Err(Violation::Magic);
                    }
                    let missing = header.len.get() as usize;
                    let data = (missing <= MAX_OPTION_LEN).then(|| Vec::with_capacity(missing));
                    self.stage = Stage::Data { option: header.option.get(), missing, data };
                }
                Stage::Data { option, missing, data } => {
                    let bytes = wire::take(input, *missing);
                    data.iter_mut().for_each(|data| data.extend_from_slice(bytes));
                    *missing -= bytes.len();
                    if *missing > 0 {
                        return Ok(None);
                    }
                    let outcome = self.haggling.answer(*option, data.as_deref(), exports, output);
                    self.stage = Stage::Header(Partial::new());
                    if outcome == Ok(Some(Conclusion::StartTls)) && !input.is_empty() {
                        return Err(Violation::Plaintext);
                    }
                    return outcome;
                }
            }
        }
    }
}
