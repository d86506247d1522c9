//! What the device does with one task.

use std::time::Duration;

use aws_lc_rs::aead::{AES_128_GCM, AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

use crate::aes_gcm::{Key, largest_buffer, longest_list};
use crate::devices::Dev;
use crate::memory::{Buf, Span, addresses};
use crate::*;

pub(crate) struct Order {
    pub(crate) decrypts: bool,
    pub(crate) source: &'static Buf,
    pub(crate) destination: &'static Buf,
    pub(crate) key: &'static Key,
    pub(crate) iv: *const [u8],
    pub(crate) early_iv: Vec<u8>,
    pub(crate) tag_size: usize,
    pub(crate) aad_size: usize,
}

/// The bytes of a task's source and destination when it was submitted.
#[derive(PartialEq)]
pub(crate) struct Snapshot([Vec<u8>; 2]);

/// Why a task failed.
#[derive(PartialEq)]
pub(crate) enum Failure {
    Mismatch,
    Broken,
}

fn gather(spans: &[Span]) -> Vec<u8> {
    // SAFETY: a task's memory is the device's from its submission to its callback.
    spans.iter().map(|&span| unsafe { &*span }).collect::<Vec<_>>().concat()
}

impl Order {
    fn spans(&self, dev: &Dev) -> [Vec<Span>; 2] {
        [
            self.source.list().map(|buf| buf.data(dev)).collect(),
            self.destination.list().map(|buf| buf.room(dev)).collect(),
        ]
    }

    fn snapshot(&self, dev: &Dev) -> Snapshot {
        Snapshot(self.spans(dev).map(|spans| gather(&spans)))
    }

    /// Checks the task, and takes hold of what it uses.
    pub(crate) fn accept(&self, dev: &Dev) -> Snapshot {
        let ([source, room], answers) = (self.spans(dev), dev.behaviour.answers);
        let overlap = |a, b| addresses(a).start < addresses(b).end && addresses(b).start < addresses(a).end;
        rule(
            !source.iter().any(|&a| room.iter().any(|&b| overlap(a, b))),
            "source and destination are apart",
        );
        rule(source.len().max(room.len()) <= longest_list(answers) as usize, "a list is within the limit");
        rule(self.iv.len() <= 12 && matches!(self.tag_size, 12 | 16), "the IV and the tag have valid sizes");
        let [input, room] = [source, room].map(|spans| spans.iter().map(|span| span.len()).sum::<usize>());
        rule(input >= self.aad_size + if self.decrypts { self.tag_size } else { 0 }, "the source is whole");
        let output = if self.decrypts { input - self.tag_size } else { input + self.tag_size };
        rule(output <= room, "the destination has room for the output");
        rule(input.max(output) <= largest_buffer(dev.kind, answers), "a buffer is within the limit");
        rule(std::ptr::eq(self.key.context.dev, dev), "a key is used with the instance that made it");
        rule(answers.keys_survive || self.key.starts == dev.report.borrow().starts, "keys end with a stop");
        self.lives().into_iter().for_each(Life::hold);
        self.snapshot(dev)
    }

    /// Gives back what [`accept`](Self::accept) took.
    pub(crate) fn let_go(&self, dev: &Dev, accepted: &Snapshot) {
        rule(self.snapshot(dev) == *accepted, "a task's memory is left alone until its callback");
        self.lives().into_iter().for_each(Life::release);
    }

    fn lives(&self) -> [&Life; 3] {
        [&self.source.life, &self.destination.life, &self.key.life]
    }

    /// Writes to the destination for ten seconds, from a thread of its own.
    pub(crate) fn haunt(&self, dev: &Dev) {
        let span = self.destination.room(dev);
        let (start, len) = (span.expose_provenance(), span.len());
        std::thread::spawn(move || {
            for _ in 0..100_000 {
                // SAFETY: the task never comes back, so this memory is the device's for good.
                unsafe { std::ptr::with_exposed_provenance_mut::<u8>(start).write_bytes(0xEE, len) };
                std::thread::sleep(Duration::from_micros(100));
            }
        });
    }

    pub(crate) fn run(&self, dev: &Dev) -> Result<(), Failure> {
        let ([source, room], answers, fault) = (self.spans(dev), dev.behaviour.answers, dev.fault());
        let mut input = gather(&source);
        match fault {
            Some(Fault::WritesNothing) => return Ok(()),
            Some(Fault::FailsAll | Fault::Dies | Fault::StaysStopping) => return Err(Failure::Broken),
            Some(Fault::BrokenChains) if source.len().max(room.len()) > 1 => return Err(Failure::Broken),
            Some(Fault::FailsSome) if dev.report.borrow().tasks.is_multiple_of(7) => {
                self.scatter(dev, &input);
                return Err(Failure::Broken);
            }
            _ => {}
        }
        let tag = self.decrypts.then(|| input.split_off(input.len() - self.tag_size));
        let (aad, text) = input.split_at(self.aad_size);
        // GCM is a stream cipher, so sealing also turns ciphertext into plaintext.
        let (mut text, mut own_tag) = self.seal(answers, aad, text);
        let mut outcome = Ok(());
        if let Some(tag) = tag {
            let compared = match fault {
                Some(Fault::AcceptsAnyTag) => 0,
                Some(Fault::ChecksShortTag) => 12,
                _ => self.tag_size,
            };
            if self.seal(answers, aad, &text).1[..compared] != tag[..compared] {
                outcome = Err(Failure::Mismatch);
            }
            own_tag.clear();
        } else if fault == Some(Fault::WrongCiphertext) {
            text[100] ^= 1;
        }
        if outcome.is_ok() || answers.leaves_plaintext {
            let front = if answers.copies_aad { aad } else { &gather(&room)[..aad.len()] };
            self.scatter(dev, &[front, &text, &own_tag].concat());
        }
        outcome
    }

    fn seal(&self, answers: Answers, aad: &[u8], text: &[u8]) -> (Vec<u8>, Vec<u8>) {
        // SAFETY: where the IV is read late, the caller must keep it in place.
        let iv = if answers.reads_iv_late { unsafe { &*self.iv } } else { &self.early_iv };
        let mut nonce = [0; 12];
        nonce[if answers.pads_iv_in_front { 12 - iv.len() } else { 0 }..][..iv.len()].copy_from_slice(iv);
        let bytes = self.key.bytes.borrow();
        let algorithm = if bytes.len() == 16 { &AES_128_GCM } else { &AES_256_GCM };
        let (key, mut text) =
            (LessSafeKey::new(UnboundKey::new(algorithm, &bytes).expect("a key")), text.to_vec());
        let tag =
            key.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), Aad::from(aad), &mut text);
        (text, tag.expect("a short message").as_ref()[..self.tag_size].to_vec())
    }

    fn scatter(&self, dev: &Dev, mut output: &[u8]) {
        for buf in self.destination.list() {
            let room = buf.room(dev);
            let part = output.split_off(..room.len().min(output.len())).expect("it is within bounds");
            // SAFETY: the room is the device's until the callback, and the part fits.
            unsafe { room.cast::<u8>().copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            if dev.behaviour.answers.appends {
                buf.grow(part.len());
            }
        }
    }
}
