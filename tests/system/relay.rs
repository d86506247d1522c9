//! An adversary on the link between the daemons. It knows NVMe/TCP's framing, so it can repair the digests.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use fastrand::Rng;
use hazel_tests::{MARKER, Port, wait_for};
use parking_lot::Mutex;

const COMMON_HEADER: usize = 8;
const DIGEST: usize = 4;

/// What happens to one PDU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    FlipHeader,
    FlipData,
    /// In the 64 bytes that follow the last sector.
    FlipMetadata,
    Repeat,
    /// An earlier PDU takes its place.
    Replay,
    /// Some of its data is cut out.
    Shorten,
    Drop,
    /// The connection ends in the middle of it.
    Cut,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Towards {
    Remote,
    Local,
}

/// How the link treats all bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Link {
    #[default]
    Open,
    /// Connections are closed.
    Broken,
    /// Connections stay, and nothing arrives.
    Silent,
    /// Each connection carries about a megabyte a second.
    Slow,
}

#[derive(Default)]
struct State {
    link: Link,
    fault: Option<(Fault, Towards)>,
    rng: Option<Rng>,
    saw_plaintext: bool,
    /// While it is set, a write waits on its way to the server. It says whether one does.
    holding: Option<bool>,
    connections: usize,
    ended: bool,
}

pub(crate) struct Relay {
    pub(crate) port: Port,
    state: Arc<Mutex<State>>,
}

impl Relay {
    pub(crate) fn to(remote: SocketAddr) -> Self {
        let (port, state) = (Port::free(), Arc::<Mutex<State>>::default());
        let mut listener = None;
        // A child that is being started holds a copy of the socket that probed the port.
        wait_for("the port", || listener.insert(TcpListener::bind(port.address())).is_ok());
        let (listener, shared) = (listener.and_then(Result::ok).expect("a listener"), state.clone());
        thread::spawn(move || {
            for local in listener.incoming().flatten().take_while(|_| !shared.lock().ended) {
                shared.lock().connections += 1;
                let Ok(remote) = TcpStream::connect(remote) else { continue };
                let (local, remote) = (Arc::new(local), Arc::new(remote));
                for (from, to, towards) in
                    [(&local, &remote, Towards::Remote), (&remote, &local, Towards::Local)]
                {
                    let (from, to, state) = (from.clone(), to.clone(), shared.clone());
                    thread::spawn(move || {
                        let _ = forward(&from, &to, towards, &state);
                        let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
                    });
                }
            }
        });
        Self { port, state }
    }

    /// Waits until the fault has met a PDU that it fits.
    pub(crate) fn inject(&self, fault: Fault, towards: Towards) {
        self.state.lock().fault = Some((fault, towards));
        wait_for("a PDU to damage", || self.state.lock().fault.is_none());
    }

    /// Holds up the write that `start` causes, and whatever follows on its connection, until [`Self::release`].
    pub(crate) fn hold<T>(&self, start: impl FnOnce() -> T) -> T {
        self.state.lock().holding = Some(false);
        let started = start();
        wait_for("a write to hold up", || self.state.lock().holding == Some(true));
        started
    }

    pub(crate) fn release(&self) {
        self.state.lock().holding = None;
    }

    pub(crate) fn set(&self, link: Link) {
        self.state.lock().link = link;
    }

    pub(crate) fn saw_plaintext(&self) -> bool {
        self.state.lock().saw_plaintext
    }

    pub(crate) fn connections(&self) -> usize {
        self.state.lock().connections
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.state.lock().ended = true;
        drop(TcpStream::connect(self.port.address()));
    }
}

fn forward(
    mut from: &TcpStream,
    mut to: &TcpStream,
    towards: Towards,
    state: &Mutex<State>,
) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut previous = Vec::new();
    loop {
        let mut pdu = vec![0; COMMON_HEADER];
        from.read_exact(&mut pdu)?;
        pdu.resize(u32::from_le_bytes([pdu[4], pdu[5], pdu[6], pdu[7]]) as usize, 0);
        from.read_exact(&mut pdu[COMMON_HEADER..])?;
        while towards == Towards::Remote
            && fits(Fault::FlipData, &pdu)
            && state.lock().holding.as_mut().map(|it| *it = true).is_some()
        {
            thread::sleep(std::time::Duration::from_millis(5));
        }

        let mut state = state.lock();
        state.saw_plaintext |= crate::contains(&pdu, MARKER);
        let fault = state.fault.take_if(|&mut (fault, wanted)| wanted == towards && fits(fault, &pdu));
        let (link, mut rng) = (state.link, state.rng.get_or_insert(Rng::with_seed(1)).fork());
        drop(state);
        match (link, fault.map(|(fault, _)| fault)) {
            (Link::Broken, _) => return Ok(()),
            (Link::Silent, _) | (_, Some(Fault::Drop)) => {}
            (_, Some(Fault::Cut)) => return to.write_all(&pdu[..rng.usize(1..pdu.len())]),
            (_, Some(Fault::Repeat)) => to.write_all(&pdu.repeat(2))?,
            (_, Some(Fault::Replay)) => to.write_all(&previous)?,
            (_, Some(fault)) => to.write_all(&alter(pdu.clone(), fault, &mut rng))?,
            (Link::Slow, None) => {
                thread::sleep(std::time::Duration::from_micros(pdu.len() as u64));
                to.write_all(&pdu)?;
            }
            (_, None) => to.write_all(&pdu)?,
        }
        previous = pdu;
    }
}

/// PDUs that open a connection have no digests, and only some others have data.
fn fits(fault: Fault, pdu: &[u8]) -> bool {
    let needs_sectors = matches!(fault, Fault::FlipData | Fault::FlipMetadata | Fault::Shorten);
    pdu[1] & 1 != 0 && (!needs_sectors || pdu.len() > hazel_tests::SECTOR + 64)
}

fn alter(mut pdu: Vec<u8>, fault: Fault, rng: &mut Rng) -> Vec<u8> {
    let has_data_digest = pdu[1] & 2 != 0;
    pdu.truncate(pdu.len() - DIGEST * usize::from(has_data_digest));
    let (header_len, data_start, data_end) = (usize::from(pdu[2]), usize::from(pdu[3]), pdu.len());
    match fault {
        Fault::FlipHeader => pdu[rng.usize(COMMON_HEADER..header_len)] ^= 1 << rng.u8(..8),
        Fault::FlipData => pdu[rng.usize(data_start..data_end)] ^= 1 << rng.u8(..8),
        Fault::FlipMetadata => pdu[rng.usize(data_end - 64..data_end)] ^= 1 << rng.u8(..8),
        _ => drop(pdu.drain(data_start..data_start + 4 * rng.usize(1..1000))),
    }
    if has_data_digest {
        pdu.extend(crc_fast::crc32_iscsi(&pdu[data_start..]).to_le_bytes());
    }
    let len = pdu.len();
    pdu[4..COMMON_HEADER].copy_from_slice(&u32::try_from(len).expect("it did not grow").to_le_bytes());
    let digest = crc_fast::crc32_iscsi(&pdu[..header_len]);
    pdu[header_len..][..DIGEST].copy_from_slice(&digest.to_le_bytes());
    pdu
}
