//! How results are printed.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::ops::Range;

use hazel_catalog::Limits;
pub(crate) use hazel_client::format_time as time;
pub(crate) use hazel_deploy::shell_word;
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

/// Fails with `otherwise` unless `--yes` was given, or a person confirms.
pub(crate) fn require_consent(yes: bool, purpose: impl Display, otherwise: &str) -> Result<(), Failure> {
    match yes || confirm(purpose)? {
        true => Ok(()),
        false => Err(Failure::new(format!("{otherwise}; to confirm without being asked, give --yes"))),
    }
}

/// Names within a sentence: the first few, and how many more there are.
pub(crate) fn quoted<T: std::fmt::Debug>(names: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let mut names = names.into_iter();
    let shown = Vec::from_iter(names.by_ref().take(SHOWN).map(|name| format!("{name:?}"))).join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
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
