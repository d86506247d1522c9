//! Turns replies into bytes, without copying their data.

use hazel_buf::SharedBuf;
use hazel_rt::serve::Sink;
use zerocopy::IntoBytes;

use super::request::Failure;
use crate::wire::{ALLOCATION_CONTEXT_ID, ChunkHeader, Extent, SimpleReply, chunk, magic, wire_len};

pub(super) fn simple(sink: &mut impl Sink, cookie: u64, error: u32) {
    let reply = SimpleReply { magic: magic::SIMPLE_REPLY.into(), error: error.into(), cookie: cookie.into() };
    sink.copy(reply.as_bytes());
}

pub(super) fn data_chunk(sink: &mut impl Sink, cookie: u64, offset: u64, data: SharedBuf, is_last: bool) {
    let flags = if is_last { chunk::DONE } else { 0 };
    chunk_header(sink, cookie, flags, chunk::OFFSET_DATA, size_of_val(&offset) + data.len());
    sink.copy(&offset.to_be_bytes());
    sink.share(data);
}

pub(super) fn status_chunk(sink: &mut impl Sink, cookie: u64, extents: &[Extent]) {
    last_chunk(
        sink,
        cookie,
        chunk::BLOCK_STATUS,
        &[&ALLOCATION_CONTEXT_ID.to_be_bytes(), extents.as_bytes()],
    );
}

pub(super) fn error_chunk(sink: &mut impl Sink, cookie: u64, failure: Failure) {
    let message = failure.to_string();
    let len = u16::try_from(message.len()).expect("the messages are short");
    let parts = [&failure.errno().to_be_bytes()[..], &len.to_be_bytes(), message.as_bytes()];
    last_chunk(sink, cookie, chunk::ERROR, &parts);
}

fn last_chunk(sink: &mut impl Sink, cookie: u64, kind: u16, parts: &[&[u8]]) {
    chunk_header(sink, cookie, chunk::DONE, kind, parts.iter().map(|part| part.len()).sum());
    parts.iter().for_each(|part| sink.copy(part));
}

fn chunk_header(sink: &mut impl Sink, cookie: u64, flags: u16, kind: u16, len: usize) {
    let header = ChunkHeader {
        magic: magic::CHUNK.into(),
        flags: flags.into(),
        kind: kind.into(),
        cookie: cookie.into(),
        len: wire_len(len),
    };
    sink.copy(header.as_bytes());
}
