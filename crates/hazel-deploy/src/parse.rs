//! Parsers of values that people type.

use std::path::PathBuf;

use hazel_core::{MAX_SECTORS, SECTOR_SIZE};
use hazel_local::NbdAddress;
use hazel_service::{Address, Size};

/// Why a value is refused.
pub type ParseError = Box<dyn std::error::Error + Send + Sync>;

/// A size that a volume can have.
pub fn volume_size(text: &str) -> Result<Size, ParseError> {
    let size: Size = text.parse()?;
    let sector = SECTOR_SIZE as u64;
    if !(sector..=MAX_SECTORS * sector).contains(&size.bytes()) {
        return Err("a volume has from 4K to 1P".into());
    }
    if !size.bytes().is_multiple_of(sector) {
        let next = Size::new(size.bytes().next_multiple_of(sector));
        return Err(
            format!("a volume is a whole number of 4096-byte sectors; the next such size is {next}").into()
        );
    }
    Ok(size)
}

pub(crate) fn usable_address(text: &str) -> Result<Address, ParseError> {
    let address: Address = text.parse()?;
    address.check_transport()?;
    Ok(address)
}

pub(crate) fn nbd_address(text: &str) -> Result<NbdAddress, ParseError> {
    Ok(text.parse::<NbdAddress>()?.absolute()?)
}

/// A path, whatever the working directory becomes.
pub fn absolute(text: &str) -> Result<PathBuf, ParseError> {
    Ok(std::path::absolute(text)?)
}

pub(crate) fn control_address(text: &str) -> Result<Address, ParseError> {
    text.parse::<Address>()?.check_tcp()?;
    daemon_address(text)
}

/// An address that others can dial.
pub fn daemon_address(text: &str) -> Result<Address, ParseError> {
    let address = usable_address(text)?;
    if address.port() == 0 {
        return Err("others have to know the port, so it cannot be 0".into());
    }
    Ok(address)
}
