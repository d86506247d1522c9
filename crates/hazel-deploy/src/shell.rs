//! Text for a shell.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// One word of a command that a person may paste into a shell.
pub fn shell_word(text: impl AsRef<OsStr>) -> String {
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
}
