//! Fetches the steps of an export ahead of their turn, so that the disk, the link and the image work side by side.

use futures_util::FutureExt;
use futures_util::future::{OptionFuture, try_join, try_join_all};
use hazel_control::admin::ExportResponse;
use hazel_service::Failure;

/// What a gateway sends in one step, if the data has no holes.
const STEP_BYTES: u64 = 1 << 20;
const STEPS_AT_ONCE: u64 = 4;

/// Gives `take` the parts of a volume of `size` bytes, in order. `step` fetches one from an offset on, and at most to an end.
///
/// Only a step's answer says where the next data is. So several go at once while the data is dense, and one by one otherwise.
pub(crate) async fn each_step(
    size: u64,
    step: impl AsyncFn(u64, Option<u64>) -> Result<ExportResponse, Failure>,
    mut take: impl AsyncFnMut(ExportResponse) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let fetch = async |offset: u64, is_dense: bool| {
        if !is_dense {
            return Ok(vec![step(offset, None).await?]);
        }
        let starts =
            (0..STEPS_AT_ONCE).map(|index| offset + index * STEP_BYTES).take_while(|&start| start < size);
        let mut parts =
            try_join_all(starts.clone().map(|start| step(start, Some(start + STEP_BYTES)))).await?;
        // Those behind a step that has stopped short of its end are fetched again.
        let is_short = |(part, start): (&ExportResponse, u64)| {
            part.next_offset.is_some_and(|next| next < start + STEP_BYTES)
        };
        let short = parts.iter().zip(starts).position(is_short);
        parts.truncate(short.map_or(usize::MAX, |index| index + 1));
        Ok::<_, Failure>(parts)
    };
    let mut fetched = Some(fetch(0, false).await);
    while let Some(parts) = fetched.transpose()? {
        let next = parts
            .last()
            .and_then(|last| Some((last.next_offset.filter(|&next| next < size)?, is_dense(last))));
        let fetching = OptionFuture::from(next.map(|(offset, is_dense)| fetch(offset, is_dense)));
        let taking = async {
            for part in parts {
                take(part).await?;
            }
            Ok::<_, Failure>(())
        };
        (fetched, ()) = try_join(fetching.map(Ok), taking).await?;
    }
    Ok(())
}

fn is_dense(part: &ExportResponse) -> bool {
    part.extents.iter().map(|extent| extent.data.len() as u64).sum::<u64>() >= STEP_BYTES / 2
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures_lite::future::block_on;
    use hazel_control::admin::Extent;

    use super::*;

    const PIECE: u64 = STEP_BYTES / 4;

    /// Exports a volume that has these pieces, from a gateway that sends `most` in a step. Returns how many steps that took.
    fn export(pieces: &[u64], most: usize) -> u64 {
        let offsets = Vec::from_iter(pieces.iter().map(|piece| piece * PIECE));
        let (data, steps) = (Extent { offset: 0, data: vec![1; 256 << 10].into() }, Cell::new(0));
        let step = async |offset, end: Option<u64>| {
            steps.update(|count| count + 1);
            let rest = &offsets[offsets.partition_point(|&at| at < offset)..];
            let count = rest.partition_point(|&at| end.is_none_or(|end| at < end)).min(most);
            let extents = rest[..count].iter().map(|&offset| Extent { offset, ..data.clone() }).collect();
            Ok(ExportResponse { extents, next_offset: rest.get(count).copied(), ..ExportResponse::default() })
        };
        let mut taken = Vec::new();
        let take = async |part: ExportResponse| {
            taken.extend(part.extents.iter().map(|extent| extent.offset));
            Ok(())
        };
        block_on(each_step(1000 * PIECE, step, take)).unwrap();
        assert_eq!(taken, offsets);
        steps.get()
    }

    #[test]
    fn every_piece_comes_once_and_in_order_wherever_the_holes_are() {
        for (pattern, most) in (0..1u64 << 12).flat_map(|pattern| [1, 3, 4, 6].map(|most| (pattern, most))) {
            let near = (0..36).filter(|piece| pattern >> (piece / 3) & 1 == 1);
            export(
                &Vec::from_iter(near.chain([500, 997, 998, 999]).filter(|piece| piece % 7 != pattern % 9)),
                most,
            );
        }
    }

    #[test]
    fn holes_cost_few_steps() {
        assert_eq!(export(&[], 4), 1);
        assert_eq!(export(&Vec::from_iter(0..1000), 4), 250);
        assert!(export(&[0, 1, 2, 3, 4, 900], 4) <= 2 + STEPS_AT_ONCE);
    }
}
