//! Diffie-Hellman in the groups of RFC 7919. It keeps an eavesdropper from testing guesses of a secret.

use crypto_bigint::modular::{BoxedMontyForm, BoxedMontyParams};
use crypto_bigint::{BoxedUint, Odd};
use rustls::ffdhe_groups::{FFDHE2048, FFDHE3072, FFDHE4096, FfdheGroup};
use zeroize::Zeroizing;

/// The preferred one first, by their IDs. Larger ones would let a stranger hold up a worker for too long.
pub(super) const GROUPS: [(u8, FfdheGroup<'static>); 3] = [(1, FFDHE2048), (2, FFDHE3072), (3, FFDHE4096)];
/// The RFC asks for 325 bits in the largest of them.
const EXPONENT_LEN: usize = 48;

/// One end's private value, for one exchange.
pub(super) struct Exponent {
    group: FfdheGroup<'static>,
    modulus: BoxedMontyParams,
    value: Zeroizing<BoxedUint>,
}

impl Exponent {
    pub(super) fn random(group: FfdheGroup<'static>) -> Self {
        let mut bytes = Zeroizing::new([0; EXPONENT_LEN]);
        super::fill_randomly(&mut *bytes);
        let prime = Odd::new(BoxedUint::from_be_slice_vartime(group.p)).expect("the primes are odd");
        let value = BoxedUint::from_be_slice_truncated(&*bytes, 8 * crate::spec::wire_len(EXPONENT_LEN));
        Self { group, modulus: BoxedMontyParams::new_vartime(prime), value: Zeroizing::new(value) }
    }

    pub(super) fn public_value(&self) -> Zeroizing<Box<[u8]>> {
        self.raise(self.number(self.group.g))
    }

    /// The shared value, unless the peer's is outside 2..p-1 and so would make it a known one.
    pub(super) fn agree(&self, theirs: &[u8]) -> Option<Zeroizing<Box<[u8]>>> {
        let (one, number) = (self.number(&[1]), self.number(theirs));
        let last = self.number(self.group.p).wrapping_sub(&one);
        (theirs.len() <= self.group.p.len() && one < number && number < last).then(|| self.raise(number))
    }

    fn number(&self, bytes: &[u8]) -> BoxedUint {
        BoxedUint::from_be_slice_truncated(bytes, self.modulus.bits_precision())
    }

    /// The result is as long as the prime, with its leading zeroes.
    fn raise(&self, base: BoxedUint) -> Zeroizing<Box<[u8]>> {
        let power = Zeroizing::new(BoxedMontyForm::new(base, &self.modulus).pow(&self.value));
        Zeroizing::new(Zeroizing::new(power.retrieve()).to_be_bytes())
    }
}
