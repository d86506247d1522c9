//! What a server of pipelined requests needs, whatever its protocol: accepting connections, moving their bytes,
//! running their requests without allocating, and bounding what a peer can take.

mod accept;
mod budget;
mod descriptors;
mod peers;
mod receive;
mod slots;
mod socket;
mod throttle;

pub use self::accept::{Acceptor, NoSeat, Seat};
pub use self::budget::{Budget, Loan, Pool};
pub use self::descriptors::Claimant;
pub use self::peers::{Diagnostics, PeerSocket, UserCheck};
pub use self::receive::{Arrivals, BURST_LEN, Source, receive};
pub use self::slots::Slots;
pub use self::socket::{BATCH_LEN, Signal, Sink, finish_sending};
pub use self::throttle::{Rates, Throttle, Turn};
