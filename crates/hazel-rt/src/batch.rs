//! A list of bytes to send with one system call.

use std::collections::VecDeque;
use std::ops::Range;
use std::{fmt, io};

use hazel_buf::SharedBuf;

/// A reusable gather list for [`Stream::send_all`](crate::net::Stream::send_all).
#[derive(Default)]
pub struct SendBatch {
    copied: Vec<u8>,
    /// What is still to be sent, in order. No piece is empty.
    pieces: VecDeque<Segment>,
    len: usize,
}

enum Segment {
    Copied(Range<usize>),
    Shared(SharedBuf),
}

impl SendBatch {
    /// An empty batch, which has allocated nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a copy of `bytes`. Suits small pieces such as headers: consecutive ones are sent as one.
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        if bytes.is_empty() {
            return;
        }
        let start = self.copied.len();
        self.copied.extend_from_slice(bytes);
        self.len += bytes.len();
        match self.pieces.back_mut() {
            Some(Segment::Copied(last)) => last.end = self.copied.len(),
            _ => self.pieces.push_back(Segment::Copied(start..self.copied.len())),
        }
    }

    /// Appends `data` without copying it.
    pub fn push_shared(&mut self, data: SharedBuf) {
        if !data.is_empty() {
            self.len += data.len();
            self.pieces.push_back(Segment::Shared(data));
        }
    }

    /// The number of bytes to send.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is nothing to send.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What is still to be sent, in order.
    pub fn unsent(&self) -> impl Iterator<Item = &[u8]> {
        self.pieces.iter().map(|piece| match piece {
            Segment::Copied(range) => &self.copied[range.clone()],
            Segment::Shared(data) => &data[..],
        })
    }

    /// Forgets the first `sent` bytes, which it must have.
    pub fn advance(&mut self, mut sent: usize) {
        self.len -= sent;
        while let Some(first) = self.pieces.front_mut() {
            match first {
                Segment::Copied(range) if sent < range.len() => return range.start += sent,
                Segment::Shared(data) if sent < data.len() => return *data = data.slice(sent..data.len()),
                Segment::Copied(range) => sent -= range.len(),
                Segment::Shared(data) => sent -= data.len(),
            }
            self.pieces.pop_front();
        }
        self.copied.clear();
    }
}

impl io::Write for SendBatch {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push_bytes(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Shows only the length: the bytes may be secret.
impl fmt::Debug for SendBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SendBatch({} bytes)", self.len)
    }
}

#[cfg(test)]
mod tests {
    use hazel_buf::Buf;

    use super::*;

    #[test]
    fn a_send_may_stop_at_any_byte() {
        for sent in 0..=10 {
            let mut batch = SendBatch::new();
            batch.push_bytes(b"01");
            batch.push_shared(SharedBuf::default());
            batch.push_bytes(b"23");
            batch.push_shared(Buf::copy_from(b"456").freeze());
            batch.push_bytes(b"789");
            assert_eq!(batch.unsent().count(), 3);
            batch.advance(sent);
            assert_eq!(batch.unsent().collect::<Vec<_>>().concat(), b"0123456789"[sent..]);
            assert_eq!((batch.len(), batch.copied.is_empty()), (10 - sent, sent == 10));
        }
    }
}
