//! Authentication of the commands and replies between `hazel-local` and `hazel-remote`.
//!
//! A session's secret gives a key to each queue and direction. Keyed BLAKE3 covers a message's few fields, and
//! the GMAC of its sectors. Their own tags would not do: the server has no key to check those, and would store
//! altered ciphertext over the only good copy.

mod window;

use subtle::ConstantTimeEq;
use window::ReplayWindow;

use crate::{Cipher, Key, MAX_TRANSFER, Nonce, Seal, SoftwareCipher, SoftwareKey, Tag};

/// Command counters have 48 bits. A queue that has used them all needs a new session.
const COUNTER_LIMIT: u64 = 1 << 48;
const HEADER_LEN: usize = 24;
/// The seals of the largest transfer.
const MAX_FIELDS: usize = MAX_TRANSFER * size_of::<Seal>();

/// What a command or a reply carries.
#[derive(Clone, Copy, Debug, Default)]
pub struct Body<'a> {
    /// Seals, a flush mark or the answer to a query: no more bytes than the seals of the largest transfer.
    pub fields: &'a [u8],
    /// The data of a read or a write.
    pub sectors: &'a [u8],
}

impl<'a> Body<'a> {
    /// A body with no sectors.
    pub fn of_fields(fields: &'a [u8]) -> Self {
        Self { fields, sectors: &[] }
    }
}

/// What a command asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The NVMe opcode.
    pub opcode: u8,
    /// The command's flags.
    pub flags: u16,
    /// The first sector.
    pub first: u64,
    /// How many sectors.
    pub count: u32,
}

/// What proves a command to be authentic and new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    /// Counts the commands of one queue.
    pub counter: u64,
    /// Covers the counter, the request and its body.
    pub mac: [u8; 16],
}

/// Why a message was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuthError {
    /// It was altered, or made for another queue or session.
    #[error("its MAC is wrong")]
    BadMac,
    /// It is authentic, but was seen before or is too old to tell.
    #[error("it is a replay")]
    Replayed,
    /// The queue has signed all the commands that it may.
    #[error("the queue's counter is used up")]
    Exhausted,
}

struct QueueKeys {
    command: DirectionKeys,
    reply: DirectionKeys,
}

impl QueueKeys {
    fn derive(session: &Key, queue: u16) -> Self {
        let key = |direction: &[u8]| DirectionKeys::new(session.derive(&[direction, &queue.to_le_bytes()]));
        Self { command: key(b"hazel link command"), reply: key(b"hazel link reply") }
    }

    fn command_mac(&self, counter: u64, request: Request, body: Body<'_>) -> Result<[u8; 16], AuthError> {
        let mut header = [0; HEADER_LEN];
        header[..8].copy_from_slice(&counter.to_le_bytes());
        header[8..16].copy_from_slice(&request.first.to_le_bytes());
        header[16..20].copy_from_slice(&request.count.to_le_bytes());
        header[20..22].copy_from_slice(&request.flags.to_le_bytes());
        header[22] = request.opcode;
        self.command.mac(counter, header, body)
    }

    fn reply_mac(&self, counter: u64, status: u16, body: Body<'_>) -> Result<u64, AuthError> {
        let mut header = [0; HEADER_LEN];
        header[..8].copy_from_slice(&counter.to_le_bytes());
        header[8..10].copy_from_slice(&status.to_le_bytes());
        self.reply.mac(counter, header, body).map(u64::from_le_bytes)
    }
}

struct DirectionKeys {
    fields: Key,
    sectors: SoftwareKey,
}

impl DirectionKeys {
    fn new(secret: Key) -> Self {
        let sectors = SoftwareCipher::default().load_key(&secret.derive(&[b"sectors"]));
        Self { fields: secret.derive(&[b"fields"]), sectors }
    }

    /// The counter is the GMAC's nonce. Checking a forgery repeats one, which is harmless since no GMAC is ever sent.
    fn mac<const N: usize>(
        &self,
        counter: u64,
        header: [u8; HEADER_LEN],
        Body { fields, sectors }: Body<'_>,
    ) -> Result<[u8; N], AuthError> {
        const FIELDS_AT: usize = HEADER_LEN + size_of::<Tag>();
        // The parts are joined on the stack, since BLAKE3's incremental hasher costs more to set up than to run.
        let mut message = [0; FIELDS_AT + MAX_FIELDS];
        let message = message.get_mut(..FIELDS_AT + fields.len()).ok_or(AuthError::BadMac)?;
        message[..HEADER_LEN].copy_from_slice(&header);
        if !sectors.is_empty() {
            let mut nonce = Nonce([0; _]);
            nonce.0[..8].copy_from_slice(&counter.to_le_bytes());
            message[HEADER_LEN..FIELDS_AT].copy_from_slice(&self.sectors.gmac(nonce, sectors));
        }
        message[FIELDS_AT..].copy_from_slice(fields);
        let hash = blake3::keyed_hash(self.fields.expose(), message);
        Ok(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}

/// The sending end of one queue. There must be only one for a session and queue number.
pub struct Sender {
    keys: QueueKeys,
    next_counter: u64,
}

impl Sender {
    /// The sender for `queue` of the session with this secret.
    pub fn new(session: &Key, queue: u16) -> Self {
        Self { keys: QueueKeys::derive(session, queue), next_counter: 0 }
    }

    /// Signs a command.
    pub fn sign(&mut self, request: Request, body: Body<'_>) -> Result<Signature, AuthError> {
        let counter = self.next_counter;
        if counter == COUNTER_LIMIT {
            return Err(AuthError::Exhausted);
        }
        self.next_counter += 1;
        Ok(Signature { counter, mac: self.keys.command_mac(counter, request, body)? })
    }

    /// Checks that a reply answers the command that was signed as `command`.
    pub fn check_reply(
        &self,
        command: &Signature,
        status: u16,
        body: Body<'_>,
        mac: u64,
    ) -> Result<(), AuthError> {
        let authentic = self.keys.reply_mac(command.counter, status, body)?.ct_eq(&mac);
        bool::from(authentic).then_some(()).ok_or(AuthError::BadMac)
    }
}

/// The receiving end of one queue. There must be only one for a session and queue number.
pub struct Receiver {
    keys: QueueKeys,
    window: ReplayWindow,
}

/// Proof that a command is authentic and new. It is good for one reply.
#[derive(Debug)]
#[must_use]
pub struct Admitted {
    counter: u64,
}

impl Receiver {
    /// The receiver for `queue` of the session with this secret.
    pub fn new(session: &Key, queue: u16) -> Self {
        Self { keys: QueueKeys::derive(session, queue), window: ReplayWindow::new() }
    }

    /// Checks a command's MAC, and then that its counter is new.
    pub fn admit(
        &mut self,
        request: Request,
        body: Body<'_>,
        signature: Signature,
    ) -> Result<Admitted, AuthError> {
        let Signature { counter, mac } = signature;
        if !bool::from(self.keys.command_mac(counter, request, body)?.ct_eq(&mac)) {
            return Err(AuthError::BadMac);
        }
        self.window.admit(counter).then_some(Admitted { counter }).ok_or(AuthError::Replayed)
    }

    /// The MAC of the reply to `command`.
    pub fn sign_reply(&self, command: Admitted, status: u16, body: Body<'_>) -> Result<u64, AuthError> {
        self.keys.reply_mac(command.counter, status, body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITE: Request = Request { opcode: 1, flags: 0, first: 7, count: 1 };

    const BODY: Body<'_> = Body { fields: b"seal", sectors: b"data" };

    fn pair() -> (Sender, Receiver) {
        let session = Key::from_bytes(&[9; 32]);
        (Sender::new(&session, 1), Receiver::new(&session, 1))
    }

    #[test]
    fn a_command_is_admitted_once_even_out_of_order() {
        let (mut sender, mut receiver) = pair();
        let [first, second] = [(); 2].map(|()| sender.sign(WRITE, BODY).unwrap());
        assert!(receiver.admit(WRITE, BODY, second).is_ok());
        assert!(receiver.admit(WRITE, BODY, first).is_ok());
        assert_eq!(receiver.admit(WRITE, BODY, first).unwrap_err(), AuthError::Replayed);
    }

    #[test]
    fn every_part_of_a_command_is_covered() {
        let (mut sender, mut receiver) = pair();
        let signature = sender.sign(WRITE, BODY).unwrap();
        let altered: [(Request, Body<'_>, Signature); 9] = [
            (Request { opcode: 2, ..WRITE }, BODY, signature),
            (Request { flags: 1, ..WRITE }, BODY, signature),
            (Request { first: 8, ..WRITE }, BODY, signature),
            (Request { count: 2, ..WRITE }, BODY, signature),
            (WRITE, Body { fields: b"seam", ..BODY }, signature),
            (WRITE, Body { fields: &[0; MAX_FIELDS + 1], ..BODY }, signature),
            (WRITE, Body { sectors: b"date", ..BODY }, signature),
            (WRITE, Body { sectors: b"", ..BODY }, signature),
            (WRITE, BODY, Signature { counter: 1 << 40, ..signature }),
        ];
        for (request, body, signature) in altered {
            assert_eq!(receiver.admit(request, body, signature).unwrap_err(), AuthError::BadMac);
        }
        assert!(receiver.admit(WRITE, BODY, signature).is_ok(), "forgeries must not move the window");
    }

    #[test]
    fn a_command_is_good_for_one_queue_of_one_session() {
        let signature = pair().0.sign(WRITE, Body::default()).unwrap();
        for (session, queue) in [([9; 32], 2), ([8; 32], 1)] {
            let mut other = Receiver::new(&Key::from_bytes(&session), queue);
            assert_eq!(other.admit(WRITE, Body::default(), signature).unwrap_err(), AuthError::BadMac);
        }
    }

    #[test]
    fn a_reply_is_bound_to_its_command_status_and_body() {
        let (mut sender, mut receiver) = pair();
        let [command, other] = [(); 2].map(|()| sender.sign(WRITE, Body::default()).unwrap());
        let admitted = receiver.admit(WRITE, Body::default(), command).unwrap();
        let mac = receiver.sign_reply(admitted, 0x81, BODY).unwrap();
        assert_eq!(sender.check_reply(&command, 0x81, BODY, mac), Ok(()));
        assert_eq!(sender.check_reply(&other, 0x81, BODY, mac), Err(AuthError::BadMac));
        assert_eq!(sender.check_reply(&command, 0, BODY, mac), Err(AuthError::BadMac));
        for altered in [Body { fields: b"seam", ..BODY }, Body { sectors: b"date", ..BODY }] {
            assert_eq!(sender.check_reply(&command, 0x81, altered, mac), Err(AuthError::BadMac));
        }
    }

    #[test]
    fn a_queue_stops_before_its_counter_wraps() {
        let mut sender = Sender { next_counter: COUNTER_LIMIT, ..pair().0 };
        assert_eq!(sender.sign(WRITE, Body::default()), Err(AuthError::Exhausted));
    }
}
