//! Configuration files: TOML that starts with `version = 1`.
//!
//! This module reads and writes the `version` key, so a configuration type has no field for it. The
//! type should carry `#[serde(deny_unknown_fields)]`, so that a misspelt key is named.

mod settings;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use toml::de::{DeTable, Deserializer};

pub use self::settings::{BadSetting, trace};
use crate::files::{self, FileError};

const VERSION: u64 = 1;
const MAX_LEN: u64 = 1 << 20;

/// Why a configuration file cannot be used. It ends a program with the usage status.
#[derive(Debug, thiserror::Error)]
#[error("config file {path:?}")]
pub struct ConfigError {
    path: PathBuf,
    #[source]
    fault: Fault,
}

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Read(#[from] io::Error),
    #[error(
        "`hazelctl bundle` has split this deployment, which would now serve old data and ruin the bundle's disks; use \
         the bundle. Only if that has never run, delete it, and take `.bundled` off the names of the files here"
    )]
    Bundled,
    #[error("it is larger than 1 MiB, which no config file is")]
    TooLarge,
    #[error("it is not UTF-8 or UTF-16 text")]
    NotText,
    #[error("the key `version` is missing; start the file with `version = {VERSION}`")]
    NoVersion,
    #[error("it has version {0}, which is newer than this Hazel reads (version {VERSION}); upgrade Hazel")]
    NewerVersion(u64),
    #[error("line {0}: `version` must be the number {VERSION}")]
    BadVersion(usize),
    #[error("{}{message}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
    Invalid { line: Option<usize>, message: String },
}

/// Why a configuration file was not written.
#[derive(Debug, thiserror::Error)]
pub enum CreateError {
    /// A value has no TOML form, such as a path that is not UTF-8.
    #[error("cannot write the settings of {0:?} as TOML")]
    Unwritable(PathBuf, #[source] toml::ser::Error),
    /// The file system refused.
    #[error(transparent)]
    File(#[from] FileError),
}

/// Reads a configuration file, also one that a Windows editor saved.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<T, ConfigError> {
    refuse_bundled(path)?;
    read(path)
        .and_then(decode)
        .and_then(|text| parse(&text))
        .map_err(|fault| ConfigError { path: path.into(), fault })
}

/// A configuration file's text, for changing it.
pub fn text(path: &Path) -> Result<String, ConfigError> {
    read(path).and_then(decode).map_err(|fault| ConfigError { path: path.into(), fault })
}

/// The name that `hazelctl bundle` gives a configuration file, so that its service no longer starts from there.
pub fn bundled(path: &Path) -> PathBuf {
    path.with_added_extension("bundled")
}

/// Fails if a configuration file is absent because it has that name.
pub fn refuse_bundled(path: &Path) -> Result<(), ConfigError> {
    if !path.exists() && bundled(path).exists() {
        Err(ConfigError { path: path.into(), fault: Fault::Bundled })
    } else {
        Ok(())
    }
}

/// Durably writes a new configuration file. Fails if the file exists.
pub fn create(path: &Path, config: &impl Serialize) -> Result<(), CreateError> {
    let text = to_text(config).map_err(|error| CreateError::Unwritable(path.into(), error))?;
    Ok(files::create(path, text.as_bytes(), 0o644)?)
}

/// What a configuration file with these settings holds.
pub fn to_text(config: &impl Serialize) -> Result<String, toml::ser::Error> {
    Ok(format!("version = {VERSION}\n{}", toml::to_string(config)?))
}

/// Where a path that was written in `config_file` points. A relative one starts at the file's
/// directory, so that a deployment can be moved.
pub fn resolve(config_file: &Path, path: &Path) -> PathBuf {
    config_file.parent().unwrap_or(Path::new("")).join(path)
}

fn read(path: &Path) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take(MAX_LEN + 1);
    file.read_to_end(&mut bytes)?;
    if file.limit() == 0 { Err(Fault::TooLarge) } else { Ok(bytes) }
}

fn decode(bytes: Vec<u8>) -> Result<String, Fault> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect(),
        _ => None,
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(String::from),
    };
    text.ok_or(Fault::NotText)
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Fault> {
    // A newer file may use syntax that is an error here, so its version is judged first.
    let (mut table, syntax_errors) = DeTable::parse_recoverable(text);
    let version = table.get_mut().remove("version").map(|value| {
        let number = value.get_ref().as_integer().map(|n| u64::from_str_radix(n.as_str(), n.radix()));
        (number.and_then(Result::ok), line_of(text, value.span().start))
    });
    match (version, syntax_errors.into_iter().next()) {
        (Some((Some(newer), _)), _) if newer > VERSION => Err(Fault::NewerVersion(newer)),
        (_, Some(error)) => Err(invalid(text, error)),
        (None, None) => Err(Fault::NoVersion),
        (Some((Some(VERSION), _)), None) => {
            let config = T::deserialize(Deserializer::from(table)).map_err(|error| invalid(text, error))?;
            settings::refuse_empty(text).map(|()| config)
        }
        (Some((_, line)), None) => Err(Fault::BadVersion(line)),
    }
}

fn invalid(text: &str, mut error: toml::de::Error) -> Fault {
    // A key that is missing from the top level belongs to no line.
    let line = error.span().filter(|span| span.end > 0).map(|span| line_of(text, span.start));
    // Without its input, the error prints the key's path in place of an excerpt.
    error.set_input(None);
    Fault::Invalid { line, message: error.to_string().trim_end().replace('\n', ", ") }
}

fn line_of(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde::Deserialize;

    use super::*;
    use crate::{Address, Causes, Size};

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Sample {
        name: String,
        size: Size,
        peer: Option<Peer>,
    }

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Peer {
        address: Address,
    }

    fn load_bytes(bytes: impl AsRef<[u8]>) -> Result<Sample, String> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.toml");
        std::fs::write(&path, bytes).unwrap();
        load(&path).map_err(|error| Causes(&error).to_string())
    }

    #[test]
    fn files_saved_on_windows_load() {
        let text = "\u{feff}version = 1\r\nname = \"é\"\r\nsize = 4096\r\n";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &big] {
            assert_eq!(load_bytes(bytes), Ok(Sample { name: "é".into(), size: Size::new(4096), peer: None }));
        }
        assert!(load_bytes(&little[..little.len() - 1]).unwrap_err().contains("not UTF-8 or UTF-16"));
    }

    #[test]
    fn errors_name_file_line_and_key() {
        for (text, expected) in [
            ("version = 1\nname = 'a'\nsise = 1", &["line 3", "unknown field `sise`"][..]),
            ("version = 1\nname = 'a'\nsize = -1", &["line 3", "`size`"]),
            (
                "version = 1\nname = 'a'\nsize = 1\n[peer]\naddress = 'x'",
                &["line 5", "`peer.address`", "no port"],
            ),
            ("version = 1\nname = 'a'", &["\": missing field `size`"]),
            ("version = 1\nname = 'a", &["line 2"]),
            ("name = 'a'", &["`version` is missing"]),
            ("\nversion = '1'", &["line 2", "`version` must be"]),
            ("version = 2\nnovel = ???", &["version 2", "newer"]),
        ] {
            let message = load_bytes(text).unwrap_err();
            assert!(message.contains("a.toml"), "{message}");
            assert!(expected.iter().all(|part| message.contains(part)), "{message}");
        }
    }

    #[test]
    fn a_huge_file_is_refused() {
        assert!(load_bytes(vec![b'#'; 2 << 20]).unwrap_err().contains("larger than 1 MiB"));
    }

    #[test]
    fn written_text_stays_text() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.toml");
        let peer = Some(Peer { address: "[::1]:9".parse().unwrap() });
        let sample = Sample { name: "\"\nversion = 9\n'''\\".into(), size: Size::new(1 << 30), peer };
        create(&path, &sample).unwrap();
        assert_eq!(load::<Sample>(&path).unwrap(), sample);
    }

    #[test]
    fn relative_paths_start_at_the_file() {
        assert_eq!(resolve(Path::new("a b/c.toml"), Path::new("disk")), Path::new("a b/disk"));
        assert_eq!(resolve(Path::new("c.toml"), Path::new("disk")), Path::new("disk"));
        assert_eq!(resolve(Path::new("a/c.toml"), Path::new("/disk")), Path::new("/disk"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_survives_being_written_and_read_in_each_encoding(name in "(?s).{1,40}", size in 0..1u64 << 62) {
            let sample = Sample { name, size: Size::new(size), peer: None };
            let text = format!("\u{feff}version = 1\n{}", toml::to_string(&sample).unwrap());
            let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
            for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                prop_assert_eq!(&parse::<Sample>(&decode(bytes).unwrap()).unwrap(), &sample);
            }
        }
    }
}
