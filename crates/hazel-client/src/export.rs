//! Fetches the steps of an export ahead of their turn, so that the disk, the link and the image work side by side.

use std::cell::Cell;
use std::pin::pin;

use futures_util::future::try_join;
use futures_util::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream};
use hazel_control::admin::export_message::Content;
use hazel_control::admin::{ExportMessage, ExportRequest, ExportResponse};
use hazel_core::SECTOR_SIZE;
use hazel_service::Failure;
use tokio::sync::mpsc;
use tonic::{Response, Status};

use crate::Gateway;
use crate::call::{CallError, WHILE_ALIVE, answer};

/// What a gateway sends in one step, if the data has no holes.
const STEP_BYTES: u64 = 1 << 20;
const MAX_STEP_BYTES: usize = 4 << 20;
const STEPS_AT_ONCE: usize = 4;
/// Those under way, and those that wait to be taken.
const STEPS_AHEAD: usize = 2 * STEPS_AT_ONCE;

impl Gateway {
    pub(crate) async fn export_step(&self, request: ExportRequest) -> Result<ExportResponse, CallError> {
        let step = async { gather(self.client().stream_export(request).await?.into_inner()).await };
        answer(WHILE_ALIVE, step.map_ok(Response::new)).await
    }
}

/// One step, from its messages.
async fn gather(
    mut messages: impl Stream<Item = Result<ExportMessage, Status>> + Unpin,
) -> Result<ExportResponse, Status> {
    let (mut extents, mut bytes, mut rest) = (Vec::new(), 0, None);
    while let Some(message) = messages.try_next().await? {
        match message.content.filter(|_| rest.is_none() && bytes < MAX_STEP_BYTES) {
            Some(Content::Extent(extent)) => bytes += extents.push_mut(extent).data.len().max(SECTOR_SIZE),
            Some(Content::Rest(last)) => rest = Some(last),
            None => return Err(Status::internal("the gateway has sent more than one step of an export")),
        }
    }
    let rest = rest.ok_or_else(|| Status::internal("the gateway has cut a step of an export short"))?;
    Ok(ExportResponse { extents, ..rest })
}

/// Gives `take` the parts of a volume of `size` bytes, in order. `step` fetches one from an offset on, and at most to an end.
///
/// Only a step's answer says where the next data is. So several go at once while the data is dense, and one by one otherwise.
pub(crate) async fn each_step(
    size: u64,
    step: impl AsyncFn(u64, Option<u64>) -> Result<ExportResponse, Failure>,
    mut take: impl AsyncFnMut(ExportResponse) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let (sender, mut fetched) = mpsc::channel::<Vec<ExportResponse>>(STEPS_AHEAD);
    let taking = async {
        while let Some(parts) = fetched.recv().await {
            for part in parts {
                take(part).await?;
            }
        }
        Ok(())
    };
    try_join(fetch_all(size, step, sender), taking).await.map(drop)
}

async fn fetch_all(
    size: u64,
    step: impl AsyncFn(u64, Option<u64>) -> Result<ExportResponse, Failure>,
    sender: mpsc::Sender<Vec<ExportResponse>>,
) -> Result<(), Failure> {
    let fetch = async |offset, end: Option<u64>| {
        // The room comes first, so that no call is left half read for as long as a slow image takes.
        let room = sender.reserve().await.expect("the receiver outlives this");
        let mut parts = vec![step(offset, end).await?];
        while let Some(next) = next_offset(&parts).filter(|&next| end.is_some_and(|end| next < end)) {
            parts.push(step(next, end).await?);
        }
        Ok::<_, Failure>((room, parts))
    };
    let mut next = Some(0);
    while let Some(offset) = next.filter(|&next| next < size) {
        let (room, parts) = fetch(offset, None).await?;
        let was_dense = Cell::new(is_dense(&parts));
        next = next_offset(&parts);
        room.send(parts);
        let starts = std::iter::successors(next, |start| start.checked_add(STEP_BYTES));
        let starts = stream::iter(starts.take_while(|&start| start < size && was_dense.get())).fuse();
        let mut steps =
            pin!(starts.map(|start| fetch(start, Some(start + STEP_BYTES))).buffered(STEPS_AT_ONCE));
        while let Some((room, parts)) = steps.try_next().await? {
            was_dense.set(is_dense(&parts));
            next = next_offset(&parts);
            room.send(parts);
        }
    }
    Ok(())
}

fn next_offset(parts: &[ExportResponse]) -> Option<u64> {
    parts.last()?.next_offset
}

fn is_dense(parts: &[ExportResponse]) -> bool {
    let extents = parts.iter().flat_map(|part| &part.extents);
    extents.map(|extent| extent.data.len() as u64).sum::<u64>() >= STEP_BYTES / 2
}

#[cfg(test)]
mod tests {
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
    fn a_step_counts_only_if_it_is_whole_and_of_bounded_size() {
        let extent = |len| Content::Extent(Extent { offset: 0, data: vec![1; len].into() });
        let rest = Content::Rest(ExportResponse { next_offset: Some(7), ..ExportResponse::default() });
        let gathered = |contents: &[&[Content]]| {
            let messages = contents.concat().into_iter().map(|it| Ok(ExportMessage { content: Some(it) }));
            block_on(gather(futures_util::stream::iter(messages))).ok()
        };
        let step = gathered(&[&[extent(4096), extent(8192), rest.clone()]]).unwrap();
        assert_eq!((step.extents.len(), step.next_offset), (2, Some(7)));
        assert_eq!(gathered(&[]), None);
        assert_eq!(gathered(&[&[extent(4096)]]), None);
        assert_eq!(gathered(&[&[rest.clone(), extent(4096)]]), None);
        assert_eq!(gathered(&[&vec![extent(0); 2000], &[rest]]), None);
    }

    #[test]
    fn holes_cost_few_steps() {
        assert_eq!(export(&[], 4), 1);
        assert_eq!(export(&Vec::from_iter(0..1000), 4), 250);
        assert!(export(&[0, 1, 2, 3, 4, 900], 4) <= 2 + STEPS_AT_ONCE as u64);
    }
}
