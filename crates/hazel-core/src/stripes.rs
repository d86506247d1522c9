//! How a volume's sectors are dealt out over several devices.

use std::ops::Range;

/// 256 KiB. It is longer than any transfer, so none touches more than two members.
const UNIT: u64 = 64;

/// Deals units of sectors out to each member in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stripes(u64);

impl Stripes {
    /// Over this many members.
    pub fn over(members: usize) -> Self {
        Self(members.max(1) as u64)
    }

    /// How large each member is for a volume of this size.
    pub fn member_sectors(self, sectors: u64) -> u64 {
        self.on_member(0, sectors)
    }

    /// The member that has a sector, and its number there.
    pub fn locate(self, sector: u64) -> (usize, u64) {
        let member = usize::try_from(sector / UNIT % self.0).expect("it is below the number of members");
        (member, self.on_member(member, sector))
    }

    /// How many of the volume's sectors before this one a member has.
    pub fn on_member(self, member: usize, sector: u64) -> u64 {
        let (rounds, rest) = (sector / (UNIT * self.0), sector % (UNIT * self.0));
        rounds * UNIT + rest.saturating_sub(member as u64 * UNIT).min(UNIT)
    }

    /// The volume's number for a member's sector.
    pub fn in_volume(self, member: usize, sector: u64) -> u64 {
        (sector / UNIT * self.0 + member as u64) * UNIT + sector % UNIT
    }

    /// The start of a range, as far as it stays in one unit. That holds for a volume's sectors and a member's alike.
    pub fn first_run(sectors: Range<u64>) -> Range<u64> {
        sectors.start..sectors.end.min((sectors.start / UNIT + 1) * UNIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_sector_has_one_place_and_members_have_no_gaps() {
        for members in 1..=5 {
            let (stripes, mut used) = (Stripes::over(members), vec![0; members]);
            for sector in 0..1000 {
                assert!((0..members).all(|member| stripes.on_member(member, sector) == used[member]));
                assert_eq!(Some(&stripes.member_sectors(sector)), used.iter().max());
                let (member, there) = stripes.locate(sector);
                assert_eq!((there, stripes.in_volume(member, there)), (used[member], sector));
                used[member] += 1;
            }
        }
        assert_eq!(Stripes::over(3).locate(260), (1, 68));
    }
}
