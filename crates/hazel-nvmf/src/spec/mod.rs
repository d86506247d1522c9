//! The structures that NVMe defines for every transport.

pub(crate) mod command;
pub(crate) mod fabrics;
pub(crate) mod identify;
pub(crate) mod status;

/// The opcodes of an I/O queue. Those from 0x80 up are left to vendors.
///
/// The two low bits of any opcode give the direction of its data: 1 to the target, 2 to the host.
pub mod opcode {
    /// Makes completed writes durable.
    pub const FLUSH: u8 = 0x00;
    /// Writes blocks.
    pub const WRITE: u8 = 0x01;
    /// Reads blocks.
    pub const READ: u8 = 0x02;
    /// Zeroes blocks without sending any.
    pub const WRITE_ZEROES: u8 = 0x08;
    /// Deallocates a list of ranges, or gives hints about them.
    pub const DATASET_MANAGEMENT: u8 = 0x09;
}

pub(crate) mod admin_opcode {
    pub(crate) const GET_LOG_PAGE: u8 = 0x02;
    pub(crate) const IDENTIFY: u8 = 0x06;
    pub(crate) const ABORT: u8 = 0x08;
    pub(crate) const SET_FEATURES: u8 = 0x09;
    pub(crate) const GET_FEATURES: u8 = 0x0a;
    pub(crate) const ASYNC_EVENT_REQUEST: u8 = 0x0c;
    pub(crate) const KEEP_ALIVE: u8 = 0x18;
    pub(crate) const FABRICS: u8 = 0x7f;
    pub(crate) const SECURITY_SEND: u8 = 0x81;
    pub(crate) const SECURITY_RECEIVE: u8 = 0x82;
}

pub(crate) mod feature {
    pub(crate) const ARBITRATION: u8 = 0x01;
    pub(crate) const POWER_MANAGEMENT: u8 = 0x02;
    pub(crate) const TEMPERATURE_THRESHOLD: u8 = 0x04;
    pub(crate) const ERROR_RECOVERY: u8 = 0x05;
    pub(crate) const VOLATILE_WRITE_CACHE: u8 = 0x06;
    pub(crate) const NUMBER_OF_QUEUES: u8 = 0x07;
    pub(crate) const WRITE_ATOMICITY: u8 = 0x0a;
    pub(crate) const ASYNC_EVENTS: u8 = 0x0b;
    pub(crate) const KEEP_ALIVE_TIMER: u8 = 0x0f;
    pub(crate) const HOST_BEHAVIOR: u8 = 0x16;
    pub(crate) const HOST_IDENTIFIER: u8 = 0x81;
}

pub(crate) mod log_page {
    pub(crate) const ERRORS: u8 = 0x01;
    pub(crate) const SMART: u8 = 0x02;
    pub(crate) const FIRMWARE: u8 = 0x03;
    pub(crate) const CHANGED_NAMESPACES: u8 = 0x04;
    pub(crate) const EFFECTS: u8 = 0x05;
    pub(crate) const ANA: u8 = 0x0c;
    pub(crate) const DISCOVERY: u8 = 0x70;
}

/// The data that an admin capsule can carry, whatever the controller says about I/O capsules.
pub(crate) const ADMIN_CAPSULE_DATA: usize = 8192;
/// The namespace ID that stands for all of them.
pub(crate) const ALL_NAMESPACES: u32 = u32::MAX;

/// A text field that holds as much of `text` as fits, filled up with `padding`.
pub(crate) fn text_field<const N: usize>(text: &str, padding: u8) -> [u8; N] {
    let mut field = [padding; N];
    field.iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte);
    field
}

/// The text of a field that is padded with zeroes or spaces.
pub(crate) fn field_text(field: &[u8]) -> String {
    let text = field.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text.trim_ascii_end()).into_owned()
}

/// A length that the limits have already bounded, as the wire holds it.
pub(crate) fn wire_len(len: usize) -> u32 {
    u32::try_from(len).unwrap_or(u32::MAX)
}

/// The low and the high half of a dword.
pub(crate) fn halves(dword: u32) -> (u16, u16) {
    ((dword & 0xffff) as u16, (dword >> 16) as u16)
}
