//! `hazelctl audit`: the broker's trail, a record at a time, so that its length does not matter.

use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};

use hazel_control::{Broker, Role};
use hazel_deploy::Target;
use hazel_service::Failure;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::report;

const MAX_LINE_LEN: u64 = 64 << 10;

/// It knows no event by name, so it also shows those of a later release.
#[derive(Serialize, Deserialize)]
struct Record<Time> {
    time: Time,
    event: String,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// Fetches the trail a page at a time, as it is read.
struct Trail {
    broker: Broker,
    page: io::Cursor<Vec<u8>>,
    cursor: Vec<u8>,
}

impl Read for Trail {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.page.fill_buf()?.is_empty() {
            let page = futures_lite::future::block_on(self.broker.audit(self.cursor.clone()))
                .map_err(io::Error::other)?;
            (self.page, self.cursor) = (io::Cursor::new(page.text), page.cursor);
        }
        self.page.read(buffer)
    }
}

pub(crate) async fn run(target: &Target, json: bool) -> Result<(), Failure> {
    let broker = target.session(&[Role::Admin]).await?.broker.clone();
    crate::output::take_stdout();
    let unreadable = |error| Failure::new(error).context("cannot show the audit trail");
    let trail = BufReader::new(Trail { broker, page: io::Cursor::default(), cursor: Vec::new() });
    match show(trail, BufWriter::new(io::stdout().lock()), json) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(unreadable(error)),
        _ => Ok(()),
    }
}

fn show(mut trail: impl BufRead, mut out: impl Write, json: bool) -> io::Result<()> {
    let [start, end] = if json { ["{\"records\": [", "\n]}\n"] } else { ["", ""] };
    out.write_all(start.as_bytes())?;
    for number in 1u64.. {
        let mut line = Vec::new();
        if trail.by_ref().take(MAX_LINE_LEN).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        if !line.ends_with(b"\n") {
            trail.skip_until(b'\n')?;
        }
        let record = match serde_json::from_slice(&line) {
            Ok(Record { time, event, fields }) => Record { time: Some(report::time(time)), event, fields },
            Err(_) => Record {
                time: None,
                event: "unreadable".into(),
                fields: Map::from_iter([("line".into(), number.into())]),
            },
        };
        if json {
            write!(out, "{}\n  {}", if number == 1 { "" } else { "," }, serde_json::to_string(&record)?)?;
        } else {
            print(&mut out, &record)?;
        }
    }
    out.write_all(end.as_bytes())?;
    out.flush()
}

fn print(out: &mut impl Write, Record { time, event, fields }: &Record<Option<String>>) -> io::Result<()> {
    write!(out, "{:20} {}", time.as_deref().unwrap_or("?"), event.escape_debug())?;
    for (name, value) in fields.iter().filter(|(name, _)| *name != "version") {
        match value {
            Value::Null => {}
            Value::String(text) => write!(out, " {}={text:?}", name.escape_debug())?,
            other => write!(out, " {}={other}", name.escape_debug())?,
        }
    }
    writeln!(out)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn shown(trail: &str, json: bool) -> String {
        let mut out = Vec::new();
        show(trail.as_bytes(), &mut out, json).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn text_stays_text_and_a_bad_line_hides_no_other() {
        let trail =
            "x".repeat(100_000) + "\n" + r#"{"time":0,"event":"new","a":"1\n\u001b2","b":null,"c":3}"#;
        assert_eq!(
            shown(&trail, false),
            "?                    unreadable line=1\n1970-01-01T00:00:00Z new a=\"1\\n\\u{1b}2\" c=3\n"
        );
        let records = json!({"records": [
            {"time": null, "event": "unreadable", "line": 1},
            {"time": "1970-01-01T00:00:00Z", "event": "new", "a": "1\n\u{1b}2", "b": null, "c": 3},
        ]});
        for (trail, expected) in [(trail.as_str(), records), ("", json!({"records": []}))] {
            assert_eq!(serde_json::from_str::<Value>(&shown(trail, true)).unwrap(), expected);
        }
    }
}
