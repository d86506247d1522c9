//! Entry points for the fuzzers, and the PDUs and commands that they make of their input.

use arbitrary::{Result, Unstructured};
use hazel_buf::Buf;
use zerocopy::IntoBytes;

use crate::spec::command::{Direction, Sgl};
use crate::spec::wire_len;
use crate::tcp::lab::encode;
use crate::tcp::pdu::{Extent, Handshake, Pdu, kind};
use crate::{Command, Digests, dhchap, host, target};

/// Feeds PDUs to either end of a connection, twice. What that end does must depend neither on how the stream is
/// split, nor on whether data bypasses the decoder, nor on what its buffers held before.
pub fn pdus(input: &[u8]) {
    let Some((&[mode, a, b], script)) = input.split_first_chunk() else { return };
    let digests = Digests::from_bits(mode >> 1);
    let whole = Delivery { pieces: [usize::MAX; 3], leftover: 0x55, is_direct: false };
    let pieces = [usize::from(a) + 1, usize::from(b) + 1, 1];
    let split = Delivery { pieces, leftover: 0xaa, is_direct: mode & 8 == 0 };
    let script = || Unstructured::new(script);
    if mode & 1 == 0 {
        let run = |delivery| target::fuzz::pdus(&mut script(), digests, delivery);
        assert!(run(whole).expect("any input is a script") == run(split).expect("any input is a script"));
    } else {
        let run = |delivery| host::fuzz::pdus(&mut script(), digests, delivery);
        assert!(run(whole).expect("any input is a script") == run(split).expect("any input is a script"));
    }
}

/// Sends commands to the queues of a target. Each must get one fitting answer, one that fails must change
/// nothing, and the next host must still be served.
pub fn commands(input: &[u8]) {
    target::fuzz::commands(&mut Unstructured::new(input)).expect("any input is a script");
}

/// Alters the messages of DH-HMAC-CHAP between two ends that share no secret. Neither may be convinced.
pub fn authentication(input: &[u8]) {
    dhchap::fuzz::authentication(&mut Unstructured::new(input)).expect("any input is a script");
}

/// Circumstances that must make no difference.
#[derive(Clone, Copy)]
pub(crate) struct Delivery {
    pieces: [usize; 3],
    leftover: u8,
    /// Data goes to its buffers past the decoder, where it can.
    pub(crate) is_direct: bool,
}

impl Delivery {
    pub(crate) fn split(self, mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
        // The middle of a long run of data is all alike, so it goes in larger steps.
        let total = bytes.len();
        self.pieces.into_iter().cycle().map_while(move |len| {
            let len = if total - bytes.len() > 256 && bytes.len() > 1024 { len.max(1000) } else { len };
            bytes.split_off(..len.min(bytes.len())).filter(|piece| !piece.is_empty())
        })
    }

    pub(crate) fn soil_buffers(self) {
        soil_buffers(self.leftover);
    }
}

/// Leaves `byte` in the buffers that will be recycled next.
pub(crate) fn soil_buffers(byte: u8) {
    drop([4096, 4096, 8192].map(|len| {
        let mut buf = Buf::recycled(len);
        buf.fill(byte);
        buf
    }));
}

/// Mostly small, which is where the meaningful values are.
pub(crate) fn dword(script: &mut Unstructured<'_>) -> Result<u32> {
    Ok(match script.arbitrary::<u8>()? {
        0..64 => 0,
        small @ 64..192 => u32::from(small - 64),
        192..208 => u32::MAX,
        208..224 => u32::from(script.arbitrary::<u8>()?) << 16 | u32::from(script.arbitrary::<u8>()?),
        _ => script.arbitrary()?,
    })
}

pub(crate) fn length(script: &mut Unstructured<'_>) -> Result<usize> {
    let odd = script.int_in_range(0..=9000)?;
    script.choose(&[0, 0, 4096, 4096, 8192, 16, 512, 1024, odd]).copied()
}

/// A command, and the data for its capsule.
pub(crate) fn command(script: &mut Unstructured<'_>) -> Result<(Command, Vec<u8>)> {
    let any = script.arbitrary()?;
    let opcode = *script.choose(&[0, 1, 2, 6, 8, 9, 0x0a, 0x0c, 0x18, 0x7f, 0x7f, 0x81, 0x82, any])?;
    let mut command = Command::new(opcode, dword(script)? ^ 1);
    for index in 10..14 {
        command = command.with_dword(index, dword(script)?);
    }
    let len = match script.arbitrary::<u8>()? {
        0..128 if command.direction() == Direction::None => 0,
        0..128 if command.moves_blocks() => command.block_count() as usize * 4096,
        255 => dword(script)? as usize,
        _ => length(script)?,
    };
    let in_capsule = command.direction() == Direction::ToTarget && len <= 16384 && script.arbitrary()?;
    command =
        command.with_sgl(Sgl::new(if in_capsule { Sgl::IN_CAPSULE } else { Sgl::TRANSPORT }, wire_len(len)));
    alter(script, command.as_mut_bytes())?;
    Ok((command, data(script, if in_capsule { len } else { 0 })?))
}

/// Zeroes, after a few dwords of the script's choice.
pub(crate) fn data(script: &mut Unstructured<'_>, len: usize) -> Result<Vec<u8>> {
    let mut data = vec![0; len];
    for slot in data.as_chunks_mut().0.iter_mut().take(8) {
        *slot = dword(script)?.to_le_bytes();
    }
    Ok(data)
}

/// Now and then, changes a few of the first 1024 bytes.
pub(crate) fn alter(script: &mut Unstructured<'_>, bytes: &mut [u8]) -> Result<()> {
    while !bytes.is_empty() && script.arbitrary::<u8>()? >= 232 {
        bytes[script.int_in_range(0..=bytes.len().min(1024) - 1)?] ^= script.arbitrary::<u8>()?;
    }
    Ok(())
}

/// The next bytes of a stream: mostly a PDU of one of the `likely` kinds, and about one of `ids`.
pub(crate) fn stream(
    script: &mut Unstructured<'_>,
    digests: Digests,
    likely: &[u8],
    ids: &[u16],
) -> Result<Vec<u8>> {
    let kind =
        if script.arbitrary::<u8>()? < 224 { *script.choose(likely)? } else { script.int_in_range(0..=9)? };
    let (id, flags) = (*script.choose(ids)?, script.arbitrary::<u8>()?);
    let (pdu, data) = match kind {
        kind::COMMAND => {
            command(script).map(|(command, data)| (Some(Pdu::Command(command.with_id(id))), data))?
        }
        kind::IC_REQUEST | kind::IC_RESPONSE => {
            let handshake = Handshake { alignment: flags >> 2, ..Handshake::new(digests, length(script)?) };
            (Pdu::from_parts(kind, 0, handshake.as_bytes()), Vec::new())
        }
        kind::RESPONSE => {
            let status = if flags < 192 { 0 } else { script.arbitrary()? };
            (Pdu::from_parts(kind, 0, [9, 0, 0, 0, 0, 0, id.to_le(), status].as_bytes()), Vec::new())
        }
        _ => {
            let extent = Extent::new(id, script.int_in_range(0..=3)?, length(script)?, length(script)?);
            let len = if kind == kind::READY_TO_TRANSFER { 0 } else { extent.len() };
            (Pdu::from_parts(kind, flags, extent.as_bytes()), data(script, len)?)
        }
    };
    let Some(pdu) = pdu else { return script.arbitrary() };
    let mut bytes = encode(digests, &pdu, &data);
    alter(script, &mut bytes)?;
    if script.arbitrary::<u8>()? == 255 {
        bytes.truncate(script.int_in_range(0..=bytes.len())?);
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::tcp::tests::seeded())]

        #[test]
        fn pdus(input in vec(any::<u8>(), 0..400)) {
            super::pdus(&input);
        }

        #[test]
        fn commands(input in vec(any::<u8>(), 0..400)) {
            super::commands(&input);
        }

        #[test]
        fn authentication(input in vec(any::<u8>(), 0..100)) {
            super::authentication(&input);
        }
    }
}
