//! Brings the bytes that arrive on a socket to a protocol's state machine.

use std::io::{self, IoSliceMut};

use hazel_buf::Buf;

use crate::net::Stream;

/// All that an idle connection holds. One 4 KiB block fits with its headers.
const WAITING_LEN: usize = 8 << 10;
/// The large buffer that [`receive`] borrows.
pub const BURST_LEN: usize = 256 << 10;
/// The burst when memory is short.
const LEAN_BURST_LEN: usize = 16 << 10;
/// Leaves the other connections of the thread their turn.
const BURSTS_PER_TICK: usize = 2;
/// Less data than this is cheaper to copy than to fetch with a system call of its own.
const DIRECT_LEN: usize = 32 << 10;
/// One system call fills this many: enough for 128 KiB of sectors that each have metadata.
const MAX_BUFFERS: usize = 64;

/// Where a protocol takes data from that it already has buffers for.
pub trait Source {
    /// Moves some of the stream's next bytes, or none, into `buffers`, in order and with no gap. Returns how many.
    fn fill<'a>(&mut self, buffers: impl Iterator<Item = &'a mut [u8]>) -> usize;
}

/// Gives as many bytes as it has.
impl Source for &[u8] {
    #[inline]
    fn fill<'a>(&mut self, buffers: impl Iterator<Item = &'a mut [u8]>) -> usize {
        let before = self.len();
        for buffer in buffers {
            let (head, rest) = self.split_at(buffer.len().min(self.len()));
            buffer[..head.len()].copy_from_slice(head);
            *self = rest;
        }
        before - self.len()
    }
}

/// The bytes that are in a socket. They are given once at most, and only to buffers that are worth a system call.
pub struct Arrivals<'a> {
    stream: &'a Stream,
    /// Takes what follows the buffers, which is usually the next header, in the same system call.
    tail: &'a mut [u8],
    fetched: Option<io::Result<Fetched>>,
}

struct Fetched {
    direct_len: usize,
    tail_len: usize,
}

impl Source for Arrivals<'_> {
    fn fill<'a>(&mut self, buffers: impl Iterator<Item = &'a mut [u8]>) -> usize {
        let mut slices: [_; MAX_BUFFERS + 1] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
        let (mut count, mut room) = (0, 0);
        for buffer in buffers.take(MAX_BUFFERS) {
            room += buffer.len();
            slices[count] = IoSliceMut::new(buffer);
            count += 1;
        }
        if room < DIRECT_LEN || self.fetched.is_some() || self.stream.is_relayed() {
            return 0;
        }
        slices[count] = IoSliceMut::new(self.tail);
        let split = |len: usize| Fetched { direct_len: len.min(room), tail_len: len.saturating_sub(room) };
        let fetched = self.fetched.insert(self.stream.recv_vectored_now(&mut slices[..=count]).map(split));
        fetched.as_ref().map_or(0, |fetched| fetched.direct_len)
    }
}

/// Passes everything that arrives to `consume`, until the stream ends, except for what `take_directly` takes.
///
/// Only a small buffer waits in the kernel. When it fills, the rest is fetched in the same tick. `take_directly` is
/// asked first, so that large data reaches its own buffers with no copy. A call of `consume` follows that, even with
/// no bytes. Anything else goes into a large buffer, which the thread's connections take turns with. `borrow` may veto
/// that.
pub async fn receive<Loan>(
    stream: &Stream,
    borrow: impl Fn() -> Option<Loan>,
    mut take_directly: impl FnMut(&mut Arrivals<'_>),
    mut consume: impl AsyncFnMut(&[u8]),
) -> io::Result<()> {
    let mut waiting = Buf::recycled(WAITING_LEN);
    loop {
        let received;
        (received, waiting) = stream.recv(waiting, 0).await;
        let len = received?;
        if len == 0 {
            return Ok(());
        }
        consume(&waiting[..len]).await;
        let (mut may_have_more, mut tick_len, mut burst) = (len == WAITING_LEN, 0, None);
        let mut burst_len = BURST_LEN;
        while may_have_more && tick_len < BURSTS_PER_TICK * burst_len {
            let mut arrivals = Arrivals { stream, tail: &mut waiting, fetched: None };
            take_directly(&mut arrivals);
            let (buffer, len) = match arrivals.fetched.transpose()? {
                Some(Fetched { direct_len, tail_len }) => {
                    tick_len += direct_len;
                    (&waiting, tail_len)
                }
                None => {
                    let (burst, _loan) = burst.get_or_insert_with(|| {
                        let loan = borrow();
                        (Buf::recycled(if loan.is_some() { BURST_LEN } else { LEAN_BURST_LEN }), loan)
                    });
                    burst_len = burst.len();
                    let len = stream.recv_now(burst)?;
                    (&*burst, len)
                }
            };
            consume(&buffer[..len]).await;
            (may_have_more, tick_len) = (len == buffer.len(), tick_len + len);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::block_on;

    /// Receives `len` bytes that have all arrived, of which the first `wanted` have a buffer of their own. Returns how
    /// many went there directly.
    fn taken_directly(len: usize, wanted: usize) -> usize {
        let sent: Vec<_> = (0..251).cycle().take(len).collect();
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&sent).unwrap();
        drop(near);
        let (stream, received, mut direct_len) =
            (Stream::from_unix(far).unwrap(), RefCell::new(Vec::<u8>::new()), 0);
        let take_directly = |arrivals: &mut Arrivals<'_>| {
            let mut buffer = vec![0xff; wanted.saturating_sub(received.borrow().len())];
            let filled = arrivals.fill(buffer.chunks_mut(1000));
            received.borrow_mut().extend(&buffer[..filled]);
            direct_len += filled;
        };
        let consume = async |bytes: &[u8]| received.borrow_mut().extend(bytes);
        block_on(receive(&stream, || Some(()), take_directly, consume)).unwrap().unwrap();
        assert!(received.into_inner() == sent);
        direct_len
    }

    #[test]
    fn large_data_skips_the_copy_and_whatever_follows_it_stays_in_order() {
        for len in [60_000, 60_001, 60_000 + WAITING_LEN, 100_000] {
            assert_eq!(taken_directly(len, 60_000), 60_000 - WAITING_LEN);
        }
    }

    #[test]
    fn a_stream_that_ends_inside_the_data_fills_only_what_it_had() {
        assert_eq!(taken_directly(20_000, 60_000), 20_000 - WAITING_LEN);
        assert_eq!(taken_directly(WAITING_LEN, 60_000), 0);
    }

    #[test]
    fn data_in_more_buffers_than_a_call_fills_stays_in_order() {
        assert_eq!(taken_directly(100_000, 90_000), MAX_BUFFERS * 1000);
    }

    #[test]
    fn small_data_comes_with_the_rest() {
        assert_eq!(taken_directly(100_000, 20_000), 0);
    }
}
