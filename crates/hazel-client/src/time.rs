//! Times, as people and scripts read them.

/// A moment in RFC 3339 form.
pub fn format_time(seconds_since_1970: u64) -> String {
    let moment = i64::try_from(seconds_since_1970)
        .ok()
        .and_then(|seconds| time::UtcDateTime::from_unix_timestamp(seconds).ok());
    moment.map_or_else(
        || format!("@{seconds_since_1970}"),
        |at| format!("{}T{:02}:{:02}:{:02}Z", at.date(), at.hour(), at.minute(), at.second()),
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_print_in_utc_and_never_panic() {
        assert_eq!(super::format_time(951_782_461), "2000-02-29T00:01:01Z");
        assert_eq!(super::format_time(u64::MAX), "@18446744073709551615");
    }
}
