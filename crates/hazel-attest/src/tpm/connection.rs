//! One operation's use of a TPM: it frames commands, repeats those that must be, and flushes what it loads.

use std::time::{Duration, Instant};
use std::{io, thread};

use zeroize::Zeroizing;

use super::codes::{RC_OBJECT_MEMORY, RC_RETRY, RC_SESSION_MEMORY, RC_TESTING, RC_YIELDED};
use super::device::{Tpm, Transport};
use super::response::HEADER_LEN;
use crate::AttestError;
use crate::wire::Reader;

const TIME_LIMIT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(10);

const ST_NO_SESSIONS: u16 = 0x8001;
const ST_SESSIONS: u16 = 0x8002;
const CONTINUE_SESSION: u8 = 1;
const CAP_HANDLES: u32 = 1;
const FIRST_LOADED_SESSION: u32 = 0x0200_0000;
const FIRST_TRANSIENT: u32 = 0x8000_0000;

#[derive(Clone, Copy)]
pub(super) struct Command {
    pub(super) name: &'static str,
    pub(super) code: u32,
    /// Whether it answers with the handle of something that must be flushed.
    pub(super) loads: bool,
}

const FLUSH_CONTEXT: Command = Command { name: "TPM2_FlushContext", code: 0x165, loads: false };
const GET_CAPABILITY: Command = Command { name: "TPM2_GetCapability", code: 0x17a, loads: false };

pub(super) struct Response {
    command: Command,
    /// Zero unless the command loads something.
    pub(super) handle: u32,
    parameters: Zeroizing<Vec<u8>>,
}

impl Response {
    pub(super) fn parse<T>(&self, parse: impl FnOnce(&mut Reader) -> Option<T>) -> Result<T, AttestError> {
        parse(&mut Reader(&self.parameters)).ok_or_else(|| malformed(self.command))
    }
}

fn malformed(command: Command) -> AttestError {
    AttestError::Unusable(format!("the TPM's answer to {} is malformed", command.name))
}

pub(super) struct Connection<'a> {
    tpm: &'a Tpm,
    /// Gone after a failure of I/O, since a late answer would be taken for the next command's.
    transport: Option<Transport>,
    deadline: Instant,
    loaded: Vec<u32>,
}

impl<'a> Connection<'a> {
    pub(super) fn open(tpm: &'a Tpm) -> Result<Self, AttestError> {
        Self::open_until(tpm, Instant::now() + TIME_LIMIT)
    }

    pub(super) fn open_until(tpm: &'a Tpm, deadline: Instant) -> Result<Self, AttestError> {
        let transport = Transport::open(&tpm.0, deadline).map_err(AttestError::at(&tpm.0))?;
        Ok(Self { tpm, transport: Some(transport), deadline, loaded: Vec::new() })
    }

    /// Runs `command`, with `session` authorising the first of its `handles`.
    pub(super) fn run(
        &mut self,
        command: Command,
        handles: &[u32],
        session: Option<u32>,
        parameters: &[&[u8]],
    ) -> Result<Response, AttestError> {
        let request = frame(command, handles, session, parameters);
        // Any command may need room, as TPM2_Create does, but those of `reclaim` must not start it again.
        let mut may_reclaim = matches!(self.transport, Some(Transport::Socket(_)))
            && ![GET_CAPABILITY.code, FLUSH_CONTEXT.code].contains(&command.code);
        loop {
            let response = self.exchange(&request).map_err(AttestError::at(&self.tpm.0))?;
            let mut reader = Reader(&response);
            match reader.bytes(HEADER_LEN - 4).and_then(|_| reader.u32()).ok_or_else(|| malformed(command))? {
                0 => {
                    return self.accept(command, session.is_some(), reader).ok_or_else(|| malformed(command));
                }
                RC_RETRY | RC_YIELDED | RC_TESTING if Instant::now() + 2 * RETRY_PAUSE < self.deadline => {
                    thread::sleep(RETRY_PAUSE);
                }
                code @ (RC_OBJECT_MEMORY | RC_SESSION_MEMORY) if may_reclaim => {
                    may_reclaim = false;
                    self.reclaim(if code == RC_OBJECT_MEMORY {
                        FIRST_TRANSIENT
                    } else {
                        FIRST_LOADED_SESSION
                    })?;
                }
                code => return Err(AttestError::TpmRefused { command: command.name, code }),
            }
        }
    }

    pub(super) fn flush(&mut self, handle: u32) -> Result<(), AttestError> {
        self.loaded.retain(|loaded| *loaded != handle);
        self.run(FLUSH_CONTEXT, &[], None, &[&handle.to_be_bytes()]).map(drop)
    }

    fn exchange(&mut self, request: &[u8]) -> io::Result<Zeroizing<Vec<u8>>> {
        let mut transport = self.transport.take().ok_or(io::ErrorKind::NotConnected)?;
        let response = transport.exchange(request, self.deadline)?;
        self.transport = Some(transport);
        Ok(response)
    }

    fn accept(&mut self, command: Command, has_session: bool, mut body: Reader) -> Option<Response> {
        let handle = if command.loads { body.u32()? } else { 0 };
        self.loaded.extend(command.loads.then_some(handle));
        let len = if has_session { body.u32()? as usize } else { body.0.len() };
        Some(Response { command, handle, parameters: Zeroizing::new(body.bytes(len)?.to_vec()) })
    }

    /// swtpm serves one client at a time and has no resource manager, so whatever else fills it was left
    /// by a client that has gone. Three killed daemons would otherwise make it useless until it restarts.
    fn reclaim(&mut self, first: u32) -> Result<(), AttestError> {
        let query = [CAP_HANDLES, first, 64].map(u32::to_be_bytes);
        let handles: Vec<u32> =
            self.run(GET_CAPABILITY, &[], None, &[query.as_flattened()])?.parse(|answer| {
                let _more_and_capability = answer.bytes(5)?;
                (0..answer.u32()?).map(|_| answer.u32()).collect()
            })?;
        for handle in handles {
            if !self.loaded.contains(&handle) {
                self.flush(handle)?;
            }
        }
        Ok(())
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        while let Some(handle) = self.loaded.pop() {
            // What stays is flushed by the kernel, or by a later `reclaim`.
            let _ = self.flush(handle);
        }
    }
}

fn frame(
    command: Command,
    handles: &[u32],
    session: Option<u32>,
    parameters: &[&[u8]],
) -> Zeroizing<Vec<u8>> {
    let mut head: Vec<u8> = handles.iter().flat_map(|handle| handle.to_be_bytes()).collect();
    if let Some(session) = session {
        // Nine bytes: the handle, an empty nonce, the attributes, and an empty password or HMAC.
        head.extend(
            [&9u32.to_be_bytes()[..], &session.to_be_bytes(), &[0, 0, CONTINUE_SESSION, 0, 0]].concat(),
        );
    }
    let parameters = Zeroizing::new(parameters.concat());
    let tag = if session.is_some() { ST_SESSIONS } else { ST_NO_SESSIONS };
    let len = u32::try_from(HEADER_LEN + head.len() + parameters.len()).expect("commands are short");
    let parts = [&tag.to_be_bytes()[..], &len.to_be_bytes(), &command.code.to_be_bytes(), &head, &parameters];
    Zeroizing::new(parts.concat())
}
