//! Where a command's lines, its result and its failure go, with and without `--json`.
//!
//! With `--json`, standard output gets one object, and a failure is one more on the last line of standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use hazel_service::Failure;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Map, Value, json};

/// There is one standard output, so there is one of these.
static OUTPUT: Mutex<Output> = Mutex::new(Output { is_json: false, result: None, is_taken: false });

struct Output {
    is_json: bool,
    /// The fields of the object that is printed at the end, once there are any.
    result: Option<Map<String, Value>>,
    /// Whether the command has put something of its own on standard output.
    is_taken: bool,
}

pub(crate) fn use_json() {
    OUTPUT.lock().is_json = true;
}

pub(crate) fn is_json() -> bool {
    OUTPUT.lock().is_json
}

/// Leaves standard output to the caller. Lines for people go to standard error from now on.
pub(crate) fn take_stdout() {
    OUTPUT.lock().is_taken = true;
}

/// Prints a line for people. In the JSON, it is one of the `messages`.
pub(crate) fn say(line: impl Display) {
    match &mut *OUTPUT.lock() {
        Output { is_taken: true, .. } => drop(writeln!(io::stderr(), "{line}")),
        Output { is_json: false, .. } => hazel_service::announce(line),
        Output { result, .. } => {
            if let Value::Array(messages) =
                result.get_or_insert_default().entry("messages").or_insert(json!([]))
            {
                messages.push(line.to_string().into());
            }
        }
    }
}

/// Gives the JSON a field.
pub(crate) fn set(key: &str, value: impl Serialize) {
    OUTPUT.lock().result.get_or_insert_default().insert(key.into(), json!(value));
}

/// Prints a whole report as the JSON.
pub(crate) fn print_json(report: &impl Serialize) -> Result<(), Failure> {
    hazel_service::announce(serde_json::to_string_pretty(report)?);
    take_stdout();
    Ok(())
}

/// Prints the JSON of a command that has succeeded, unless it has printed its own.
pub(crate) fn finish() -> Result<(), Failure> {
    let result = match &mut *OUTPUT.lock() {
        Output { is_json: true, is_taken: false, result } => result.take().unwrap_or_default(),
        _ => return Ok(()),
    };
    print_json(&result)
}

/// Prints a failure, and gives what `main` should return.
pub(crate) fn report(failure: &Failure, is_json: bool) -> ExitCode {
    if !is_json {
        return failure.report(crate::PROGRAM);
    }
    let mut error = json!({ "code": failure.code(), "message": failure.to_string() });
    // What a command has said before it failed may be all that tells how far it came.
    if let Some(messages) = OUTPUT.lock().result.as_mut().and_then(|result| result.remove("messages")) {
        error["messages"] = messages;
    }
    // With standard error closed, the status is all that can be said.
    drop(writeln!(io::stderr(), "{}", json!({ "error": error })));
    ExitCode::from(failure.status())
}
