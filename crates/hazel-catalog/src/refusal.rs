//! Why a change or a call is refused.

use hazel_service::Code;

/// A cause in words that the caller may see, and a code that a program can act on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// The kind of cause.
    #[source]
    pub code: Code,
    /// The cause itself.
    pub message: String,
}

macro_rules! constructors {
    ($($name:ident: $code:ident,)*) => {
        impl Refusal {$(
            #[doc = concat!("One with [`Code::", stringify!($code), "`].")]
            pub fn $name(message: impl Into<String>) -> Self {
                Self { code: Code::$code, message: message.into() }
            }
        )*}
    };
}

constructors! {
    not_found: NotFound,
    exists: Exists,
    in_use: InUse,
    no_space: NoSpace,
    denied: Denied,
    unavailable: Unavailable,
    conflict: Conflict,
    invalid: Invalid,
    failed: Failed,
}
