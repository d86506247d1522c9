//! The version of the kernel, for the bugs and rules of old ones that cannot be probed for.

/// Whether the running kernel is older than `major.minor`. One whose version cannot be read counts as older.
pub fn kernel_is_before(major: u32, minor: u32) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    version(&release) < Some((major, minor))
}

fn version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_release_is_read_as_distributions_write_it() {
        let releases = ["6.1.0-59-amd64\n", "6.12.122+deb12-amd64", "7.0-rc1", ""];
        assert_eq!(releases.map(super::version), [Some((6, 1)), Some((6, 12)), Some((7, 0)), None]);
    }
}
