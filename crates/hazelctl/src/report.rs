//! How results are printed.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use hazel_catalog::Limits;
use hazel_service::Failure;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::output::{self, say};

/// Prints entries as JSON under `key`, or as a table.
pub(crate) fn list<T: Serialize, const N: usize>(
    key: &str,
    entries: &[T],
    headings: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> Result<(), Failure> {
    if output::is_json() {
        return output::print_json(&std::collections::BTreeMap::from([(key, entries)]));
    }
    say(table(headings, entries.iter().map(row)));
    Ok(())
}

pub(crate) fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [headings.map(String::from)]
        .into_iter()
        .chain(rows.map(|row| row.map(|cell| plain(&cell))))
        .collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let padded: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        padded.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Text from elsewhere, which can then neither start a line nor drive the terminal.
pub(crate) fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub(crate) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub(crate) fn limits(Limits { iops, bandwidth }: Limits) -> String {
    let parts = [
        (iops > 0).then(|| format!("{iops} IOPS")),
        (bandwidth > 0).then(|| format!("{}/s", bytes(bandwidth))),
    ];
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
        .filter(|text| !text.is_empty())
        .unwrap_or("none".into())
}

/// One word of a command that a person may paste into a shell.
pub(crate) fn shell_word(text: impl AsRef<OsStr>) -> String {
    let text = text.as_ref();
    match text.to_str().filter(|text| !text.contains(char::is_control)) {
        Some(text)
            if !text.is_empty()
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:+=".contains(c)) =>
        {
            text.into()
        }
        Some(text) => format!("'{}'", text.replace('\'', r"'\''")),
        None => format!("$'{}'", text.as_bytes().escape_ascii()),
    }
}

pub(crate) fn command(words: &[String]) -> String {
    words.iter().map(shell_word).collect::<Vec<_>>().join(" ")
}

/// It shows only on a terminal.
pub(crate) fn progress(volume: &str, total: u64) -> Result<ProgressBar, Failure> {
    let style = ProgressStyle::with_template(
        "{msg} [{wide_bar}] {binary_bytes} of {binary_total_bytes}, {eta} left",
    )?;
    let bar =
        ProgressBar::new(total).with_style(style.progress_chars("=> ")).with_message(format!("{volume:?}"));
    Ok(bar.with_finish(indicatif::ProgressFinish::AndClear))
}

/// Only a person at a terminal is asked. A script has to say `--yes`.
pub(crate) fn confirm(purpose: impl Display) -> std::io::Result<bool> {
    let mut answer = String::new();
    if std::io::stdin().is_terminal() {
        write!(std::io::stderr(), "Type yes to {purpose}: ")?;
        std::io::stdin().read_line(&mut answer)?;
    }
    Ok(answer.trim().eq_ignore_ascii_case("yes"))
}

pub(crate) fn names(names: &[impl AsRef<str>]) -> String {
    or_dash((!names.is_empty()).then(|| names.iter().map(AsRef::as_ref).collect::<Vec<_>>().join(",")))
}

/// A number of bytes, rounded for people.
pub(crate) fn bytes(count: u64) -> impl Display {
    indicatif::BinaryBytes(count)
}

pub(crate) fn range(range: &Range<u64>) -> String {
    format!("bytes {}..{} ({})", range.start, range.end, bytes(range.end - range.start))
}

/// A moment in RFC 3339 form.
pub(crate) fn time(seconds_since_1970: u64) -> String {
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
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_each_word_back_as_it_was() {
        for text in [&b"/var/lib/hazel"[..], b"it's $(a) `b`; \\c", b"a\n'\x1b[2J\xff0"] {
            let word = shell_word(OsStr::from_bytes(text));
            assert!(!word.contains(char::is_control), "{word}");
            let output = Command::new("bash").args(["-c", &format!("printf %s {word}")]).output().unwrap();
            assert_eq!(output.stdout, text);
        }
    }

    #[test]
    fn times_print_in_utc_and_never_panic() {
        assert_eq!(super::time(951_782_461), "2000-02-29T00:01:01Z");
        assert_eq!(super::time(u64::MAX), "@18446744073709551615");
    }
}
