//! The TPM commands that Hazel uses.

use zeroize::Zeroizing;

use super::connection::{Command, Connection};
use super::pcrs::{PcrValues, Pcrs};
use super::templates::{ALG_NULL, ALG_SHA256, words};
use crate::AttestError;
use crate::hex::Hex;
use crate::wire::sized;

pub(super) const OWNER: u32 = 0x4000_0001;
const NULL: u32 = 0x4000_0007;
pub(super) const PASSWORD: u32 = 0x4000_0009;
pub(super) const ENDORSEMENT: u32 = 0x4000_000b;
const POLICY_SESSION: u8 = 1;

const EMPTY: &[u8] = &[0; 2];
const NO_PCRS: &[u8] = &[0; 4];

const CREATE_PRIMARY: Command = Command { name: "TPM2_CreatePrimary", code: 0x131, loads: true };
const CREATE: Command = Command { name: "TPM2_Create", code: 0x153, loads: false };
const LOAD: Command = Command { name: "TPM2_Load", code: 0x157, loads: true };
const QUOTE: Command = Command { name: "TPM2_Quote", code: 0x158, loads: false };
const UNSEAL: Command = Command { name: "TPM2_Unseal", code: 0x15e, loads: false };
const START_AUTH_SESSION: Command = Command { name: "TPM2_StartAuthSession", code: 0x176, loads: true };
const PCR_READ: Command = Command { name: "TPM2_PCR_Read", code: 0x17e, loads: false };
const POLICY_PCR: Command = Command { name: "TPM2_PolicyPCR", code: 0x17f, loads: false };

pub(super) struct Primary {
    pub(super) handle: u32,
    pub(super) public: Vec<u8>,
}

/// The digest that [`Connection::start_pcr_policy`] arrives at while the PCRs have these values.
pub(super) fn pcr_policy(values: &PcrValues) -> Hex<32> {
    Hex::sha256(&[&[0; 32], &POLICY_PCR.code.to_be_bytes(), &values.pcrs().selection(), &values.digest().0])
}

impl Connection<'_> {
    pub(super) fn create_primary(&mut self, hierarchy: u32, template: &[u8]) -> Result<Primary, AttestError> {
        let no_password_or_data = sized(&[EMPTY, EMPTY].concat());
        let parameters = [&no_password_or_data[..], &sized(template), EMPTY, NO_PCRS];
        let response = self.run(CREATE_PRIMARY, &[hierarchy], Some(PASSWORD), &parameters)?;
        response.parse(|answer| Some(Primary { handle: response.handle, public: answer.sized()?.to_vec() }))
    }

    /// Returns the private and public areas of a new object that holds `secret`.
    pub(super) fn create(
        &mut self,
        parent: u32,
        template: &[u8],
        secret: &[u8; 32],
    ) -> Result<[Vec<u8>; 2], AttestError> {
        let lengths_of_all_password_and_secret = words(&[2 + 2 + 32, 0, 32]);
        let parameters = [&lengths_of_all_password_and_secret[..], secret, &sized(template), EMPTY, NO_PCRS];
        self.run(CREATE, &[parent], Some(PASSWORD), &parameters)?
            .parse(|answer| Some([answer.sized()?.to_vec(), answer.sized()?.to_vec()]))
    }

    pub(super) fn load(&mut self, parent: u32, private: &[u8], public: &[u8]) -> Result<u32, AttestError> {
        Ok(self.run(LOAD, &[parent], Some(PASSWORD), &[&sized(private), &sized(public)])?.handle)
    }

    /// Returns a `TPMS_ATTEST` and its `TPMT_SIGNATURE`.
    pub(super) fn quote(
        &mut self,
        key: u32,
        nonce: Hex<32>,
        pcrs: &Pcrs,
    ) -> Result<[Vec<u8>; 2], AttestError> {
        let keys_own_scheme = ALG_NULL.to_be_bytes();
        self.run(QUOTE, &[key], Some(PASSWORD), &[&sized(&nonce.0), &keys_own_scheme, &pcrs.selection()])?
            .parse(|answer| Some([answer.sized()?.to_vec(), answer.0.to_vec()]))
    }

    pub(super) fn read_pcrs(&mut self, pcrs: &Pcrs) -> Result<PcrValues, AttestError> {
        // A TPM answers with as many PCRs as it likes, but always with one.
        PcrValues::read(pcrs, |index| {
            let value =
                self.run(PCR_READ, &[], None, &[&Pcrs::only(index).selection()])?.parse(|answer| {
                    let _update_counter = answer.u32()?;
                    let selected = answer.literal(&Pcrs::only(index).selection());
                    Some(selected.and_then(|()| {
                        answer.literal(&1u32.to_be_bytes())?;
                        answer.sized()?.try_into().ok()
                    }))
                })?;
            value
                .ok_or_else(|| AttestError::Unusable(format!("the TPM has no PCR {index} in a SHA-256 bank")))
        })
    }

    /// Starts a session that attests to the present values of `pcrs`.
    pub(super) fn start_pcr_policy(&mut self, pcrs: &Pcrs) -> Result<u32, AttestError> {
        // The session computes no HMAC, so nothing depends on the nonce.
        let parameters = [&sized(&[0; 32])[..], EMPTY, &[POLICY_SESSION], &words(&[ALG_NULL, ALG_SHA256])];
        let session = self.run(START_AUTH_SESSION, &[NULL, NULL], None, &parameters)?.handle;
        self.run(POLICY_PCR, &[session], None, &[EMPTY, &pcrs.selection()])?;
        Ok(session)
    }

    pub(super) fn unseal(&mut self, object: u32, session: u32) -> Result<Zeroizing<[u8; 32]>, AttestError> {
        self.run(UNSEAL, &[object], Some(session), &[])?
            .parse(|answer| answer.sized()?.try_into().ok().map(Zeroizing::new))
    }
}
