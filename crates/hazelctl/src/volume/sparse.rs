//! Finds what is worth copying, so that sectors of zeroes take no space in a volume or an image.

use hazel_core::SECTOR_SIZE;

const SECTOR: u64 = SECTOR_SIZE as u64;

/// The runs of sectors that are not all zeroes, with their offsets.
pub(super) fn nonzero_runs(offset: u64, data: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    let is_zero = |sector: &[u8; SECTOR_SIZE]| *sector == [0; SECTOR_SIZE];
    let runs = data.as_chunks().0.chunk_by(move |one, next| is_zero(one) == is_zero(next));
    let placed = runs
        .scan(offset, |next, run| Some((std::mem::replace(next, *next + run.len() as u64 * SECTOR), run)));
    placed.filter(move |(_, run)| !is_zero(&run[0])).map(|(offset, run)| (offset, run.as_flattened()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_leave_out_only_whole_sectors_of_zeroes() {
        let mut data = vec![0; 5 * SECTOR_SIZE];
        (data[SECTOR_SIZE], data[3 * SECTOR_SIZE - 1], data[4 * SECTOR_SIZE + 7]) = (1, 2, 3);
        let runs: Vec<_> = nonzero_runs(8 * SECTOR, &data).map(|(offset, run)| (offset, run.len())).collect();
        assert_eq!(runs, [(9 * SECTOR, 2 * SECTOR_SIZE), (12 * SECTOR, SECTOR_SIZE)]);
    }
}
