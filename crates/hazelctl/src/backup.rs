//! `hazelctl backup` and `restore`: asks for the passphrase.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use clap::Args;
use hazel_deploy::{Target, backup};
use hazel_service::{Failure, files};
use zeroize::Zeroizing;

#[derive(Args)]
pub(crate) struct Options {
    /// The backup
    file: PathBuf,
    /// Read the passphrase from a file of one line, instead of asking for it
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
}

impl Options {
    fn passphrase(&self) -> Result<Zeroizing<String>, Failure> {
        passphrase(self.passphrase_file.as_deref())
    }

    fn new_passphrase(&self) -> Result<Zeroizing<String>, Failure> {
        let passphrase = self.passphrase()?;
        backup::check_passphrase(&passphrase)?;
        if self.passphrase_file.is_none() && ask("The same again: ")? != passphrase {
            return Err(Failure::usage("the two passphrases differ"));
        }
        Ok(passphrase)
    }
}

/// From a file, or else from the terminal.
pub(crate) fn passphrase(file: Option<&Path>) -> Result<Zeroizing<String>, Failure> {
    let Some(path) = file else { return ask("Passphrase: ") };
    files::read_secret_line(path)
        .map_err(|error| Failure::usage(error).context(format!("cannot use {path:?}")))
}

fn ask(prompt: &str) -> Result<Zeroizing<String>, Failure> {
    if !std::io::stdin().is_terminal() {
        return Err(Failure::usage("there is no terminal to ask for the passphrase; give --passphrase-file"));
    }
    Ok(rpassword::prompt_password(prompt)?.into())
}

pub(crate) fn create(target: &Target, options: &Options, retire_older: bool) -> Result<(), Failure> {
    backup::create(target, &options.file, || options.new_passphrase(), retire_older)
}

pub(crate) fn restore(
    target: &Target,
    options: &Options,
    key_is_lost: bool,
    place: Option<&Path>,
) -> Result<(), Failure> {
    backup::restore(target, &options.file, || options.passphrase(), key_is_lost, place)
}
