//! How a command ended.

use std::fmt;

const CODE: u16 = 0x07ff;
const RETRY_DELAY: u16 = 0x1800;
const DO_NOT_RETRY: u16 = 0x4000;

/// The status of a completion: a code, a retry delay and the Do Not Retry bit.
///
/// Hosts go by that bit and not by the code, so each constant says whether it is worth a retry.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Status(u16);

/// How long a host should wait before it retries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryDelay {
    /// A tenth of a second.
    Short = 1,
    /// One second.
    Medium = 2,
    /// Five seconds.
    Long = 3,
}

impl RetryDelay {
    /// The delays in tenths of a second, as Identify lists them.
    pub(crate) const TENTHS: [u16; 3] = [1, 10, 50];
}

macro_rules! statuses {
    ($($visibility:vis $name:ident = $bits:expr, $text:literal;)*) => {
        impl Status {
            $(#[doc = concat!("The status \"", $text, "\".")] $visibility const $name: Self = Self($bits);)*

            fn name(self) -> &'static str {
                $(if self.code() == Self::$name.code() { return $text; })*
                "unknown status"
            }
        }
    };
}

statuses! {
    pub SUCCESS = 0x000, "success";
    pub INVALID_OPCODE = 0x001 | DO_NOT_RETRY, "invalid opcode";
    pub INVALID_FIELD = 0x002 | DO_NOT_RETRY, "invalid field";
    pub INTERNAL_ERROR = 0x006 | DO_NOT_RETRY, "internal error";
    pub INVALID_NAMESPACE = 0x00b | DO_NOT_RETRY, "invalid namespace";
    pub COMMAND_SEQUENCE_ERROR = 0x00c | DO_NOT_RETRY, "command sequence error";
    pub INVALID_DATA_LENGTH = 0x00f | DO_NOT_RETRY, "invalid data length";
    pub(crate) INVALID_SGL_TYPE = 0x011 | DO_NOT_RETRY, "invalid SGL type";
    pub(crate) INVALID_SGL_OFFSET = 0x016 | DO_NOT_RETRY, "invalid SGL offset";
    pub WRITE_PROTECTED = 0x020 | DO_NOT_RETRY, "namespace is write protected";
    pub INTERRUPTED = 0x021, "command interrupted";
    pub TRANSIENT_TRANSPORT_ERROR = 0x022, "transient transport error";
    pub LBA_OUT_OF_RANGE = 0x080 | DO_NOT_RETRY, "LBA out of range";
    pub CAPACITY_EXCEEDED = 0x081 | DO_NOT_RETRY, "capacity exceeded";
    pub NOT_READY = 0x082, "namespace not ready";
    pub RESERVATION_CONFLICT = 0x083 | DO_NOT_RETRY, "reservation conflict";
    pub(crate) ASYNC_EVENT_LIMIT = 0x105 | DO_NOT_RETRY, "too many event requests";
    pub(crate) INVALID_LOG_PAGE = 0x109 | DO_NOT_RETRY, "invalid log page";
    pub(crate) FEATURE_NOT_SAVEABLE = 0x10d | DO_NOT_RETRY, "feature not saveable";
    pub(crate) FEATURE_NOT_CHANGEABLE = 0x10e | DO_NOT_RETRY, "feature not changeable";
    pub(crate) INCOMPATIBLE_FORMAT = 0x180 | DO_NOT_RETRY, "incompatible Connect format";
    pub CONTROLLER_BUSY = 0x181, "controller busy";
    pub INVALID_CONNECT_PARAMETERS = 0x182 | DO_NOT_RETRY, "invalid Connect parameters";
    pub HOST_NOT_ALLOWED = 0x184 | DO_NOT_RETRY, "host not allowed";
    pub AUTHENTICATION_REQUIRED = 0x191 | DO_NOT_RETRY, "authentication required";
    pub WRITE_FAULT = 0x280 | DO_NOT_RETRY, "write fault";
    pub UNRECOVERED_READ_ERROR = 0x281 | DO_NOT_RETRY, "unrecovered read error";
    pub ACCESS_DENIED = 0x286 | DO_NOT_RETRY, "access denied";
}

impl Status {
    /// The status with these 15 bits: the code in 10:0, the retry delay in 12:11, Do Not Retry in 14.
    pub const fn from_bits(bits: u16) -> Self {
        Self(bits & 0x7fff)
    }

    /// The inverse of [`Self::from_bits`]. Every bit reaches the host unchanged.
    pub const fn bits(self) -> u16 {
        self.0
    }

    /// The code and its type, without any advice about retrying.
    pub const fn code(self) -> u16 {
        self.0 & CODE
    }

    /// Whether the command did what it was asked.
    pub const fn is_success(self) -> bool {
        self.code() == 0
    }

    /// Whether this is an error without Do Not Retry.
    pub const fn is_retryable(self) -> bool {
        !self.is_success() && self.0 & DO_NOT_RETRY == 0
    }

    /// The same code, with Do Not Retry set.
    #[must_use]
    #[cfg(test)]
    const fn do_not_retry(self) -> Self {
        Self(self.code() | DO_NOT_RETRY)
    }

    /// The same code, inviting a retry after `delay`.
    #[must_use]
    pub const fn retry_after(self, delay: RetryDelay) -> Self {
        Self(self.code() | (delay as u16) << RETRY_DELAY.trailing_zeros())
    }

    /// Whether the medium or the integrity of its data is at fault. The other codes of this type report a failed
    /// comparison, a denied access or an unwritten block.
    pub(crate) fn is_media_error(self) -> bool {
        self.code() >> 8 == 2 && !matches!(self.code() & 0xff, 0x85..=0x87)
    }

    /// The wire keeps the phase tag, which fabrics do not use, below the status.
    pub(crate) fn from_wire(field: u16) -> Self {
        Self(field >> 1)
    }

    pub(crate) fn to_wire(self) -> u16 {
        self.0 << 1
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:#x})", self.name(), self.0)
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Status {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_damage_is_a_media_error() {
        let is_media_error = |bits| Status::from_bits(bits).is_media_error();
        assert!([0x280, 0x4281, 0x1281, 0x282, 0x284].into_iter().all(is_media_error));
        assert!(![0, 0x020, 0x081, 0x181, 0x285, 0x4286, 0x287, 0x381].into_iter().any(is_media_error));
    }

    #[test]
    fn advice_about_retrying_replaces_the_earlier_advice() {
        let delayed = Status::WRITE_FAULT.retry_after(RetryDelay::Medium);
        assert_eq!((delayed.bits(), delayed.is_retryable()), (0x1280, true));
        assert_eq!(delayed.do_not_retry(), Status::WRITE_FAULT);
        assert_eq!(Status::from_wire(delayed.to_wire() | 1), delayed);
        assert_eq!(delayed.to_string(), "write fault (0x1280)");
    }
}
