//! Keeps a disk busy during bulk work.

use futures_util::future::join_all;
use hazel_core::IoError;

/// With 128 KiB each, this is enough for a fast disk, and hosts do not wait long behind it on a slow one.
const REQUESTS_AT_ONCE: usize = 12;

/// Makes a request for each item, several at once, and returns their results in order. It fails only when all that it
/// has started have ended, so that no write outlives its locks.
pub(crate) async fn in_batches<I, T>(
    items: &[I],
    request: impl AsyncFn(&I) -> Result<T, IoError>,
) -> Result<Vec<T>, IoError> {
    let mut results = Vec::with_capacity(items.len());
    for batch in items.chunks(REQUESTS_AT_ONCE) {
        for result in join_all(batch.iter().map(|item| request(item))).await {
            results.push(result?);
        }
    }
    Ok(results)
}
