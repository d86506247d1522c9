//! Reads one of a TPM's responses, within a deadline.

use std::io;
use std::time::{Duration, Instant};

use zeroize::Zeroizing;

pub(super) const HEADER_LEN: usize = 10;

const MAX_RESPONSE_LEN: usize = 4096;

pub(super) fn read_response(
    mut read: impl FnMut(&mut [u8]) -> io::Result<usize>,
) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut response = Zeroizing::new(vec![0; MAX_RESPONSE_LEN]);
    let mut filled = 0;
    loop {
        // Older kernels discard whatever the first read leaves, so each offers all the room there is.
        match read(&mut response[filled..]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(len) => filled += len,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        if filled >= HEADER_LEN {
            let len = u32::from_be_bytes([response[2], response[3], response[4], response[5]]) as usize;
            if !(filled..=MAX_RESPONSE_LEN).contains(&len) {
                return Err(io::Error::other("its answer is not a TPM's"));
            }
            if filled == len {
                response.truncate(len);
                return Ok(response);
            }
        }
    }
}

/// Never so little that it rounds to zero, which a socket takes to mean no limit.
pub(super) fn time_left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left < Duration::from_millis(1) { Err(io::ErrorKind::TimedOut.into()) } else { Ok(left) }
}

pub(super) fn name_timeout(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::WouldBlock { io::ErrorKind::TimedOut.into() } else { error }
}
