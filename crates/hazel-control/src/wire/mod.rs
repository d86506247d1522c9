//! The generated messages, and the one place where they are checked and turned into Hazel's types.

mod records;
mod refusal;
mod scalars;
#[cfg(test)]
mod tests;

use hazel_catalog::{Row, Table, View};
use prost::Message;
pub use refusal::{refusal_in, refuse};
use tonic::Status;

use crate::BrokerError;

#[allow(unreachable_pub, reason = "generated code")]
pub(crate) mod pb {
    tonic::include_proto!("hazel.v1");
}

/// A view as the broker sends it.
pub fn encode_view(view: View) -> Vec<u8> {
    Wire::<pb::View>::send(view).encode_to_vec()
}

/// The reverse of [`encode_view`].
pub fn decode_view(bytes: &[u8]) -> Option<View> {
    View::receive(pb::View::decode(bytes).ok()?).ok()
}

/// Names the part of a message that is missing or out of range.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed {0}")]
pub(crate) struct Malformed(pub(crate) &'static str);

impl From<Malformed> for Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

impl From<Malformed> for BrokerError {
    fn from(error: Malformed) -> Self {
        Self::Refused(hazel_catalog::Refusal::invalid(format!("a message has a {error}")))
    }
}

/// A type that travels as `M`.
pub(crate) trait Wire<M>: Sized {
    fn send(self) -> M;

    fn receive(message: M) -> Result<Self, Malformed>;
}

impl<M, T: Wire<M>> Wire<Vec<M>> for Vec<T> {
    fn send(self) -> Vec<M> {
        self.into_iter().map(T::send).collect()
    }

    fn receive(messages: Vec<M>) -> Result<Self, Malformed> {
        messages.into_iter().map(T::receive).collect()
    }
}

impl<M, T: Wire<M> + Ord> Wire<Vec<M>> for std::collections::BTreeSet<T> {
    fn send(self) -> Vec<M> {
        self.into_iter().map(T::send).collect()
    }

    fn receive(messages: Vec<M>) -> Result<Self, Malformed> {
        messages.into_iter().map(T::receive).collect()
    }
}

impl<M, T: Wire<M> + Row> Wire<Vec<M>> for Table<T> {
    fn send(self) -> Vec<M> {
        self.iter().cloned().map(T::send).collect()
    }

    fn receive(messages: Vec<M>) -> Result<Self, Malformed> {
        messages.into_iter().map(T::receive).collect()
    }
}

impl<M, T: Wire<M>> Wire<Option<M>> for Option<T> {
    fn send(self) -> Option<M> {
        self.map(T::send)
    }

    fn receive(message: Option<M>) -> Result<Self, Malformed> {
        message.map(T::receive).transpose()
    }
}

/// Implements [`Wire`] from two closures. The second returns an `Option`.
macro_rules! convert {
    ($type:ty as $message:ty, $name:expr, $send:expr, $receive:expr) => {
        impl Wire<$message> for $type {
            fn send(self) -> $message {
                let send: fn($type) -> $message = $send;
                send(self)
            }

            fn receive(message: $message) -> Result<Self, Malformed> {
                let receive: fn($message) -> Option<$type> = $receive;
                receive(message).ok_or(Malformed($name))
            }
        }
    };
}
use convert;
