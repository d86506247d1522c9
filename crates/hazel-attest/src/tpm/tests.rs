//! Tests against swtpm, with tpm2-tools as a second opinion.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use tempfile::TempDir;

use super::commands::{OWNER, PASSWORD};
use super::connection::Connection;
use super::*;
use crate::hex::Hex;
use crate::wire::{self, sized};
use crate::{AttestError, Attester, Binding, Claims, EvidenceError, Kind, Rule, evidence, testing};

const BINDING: Binding = [7; 64];
const SECRET: [u8; 32] = [42; 32];

const CC_QUOTE: u32 = 0x158;
const CC_UNSEAL: u32 = 0x15e;
const CC_FLUSH_CONTEXT: u32 = 0x165;
const RC_RETRY: u32 = 0x922;

struct Swtpm {
    dir: TempDir,
    process: Child,
    tpm: Tpm,
}

impl Swtpm {
    fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let started = Self { process: Self::spawn(&dir), tpm: Tpm(dir.path().join("tpm")), dir };
        started.wait_until_up();
        started
    }

    fn spawn(dir: &TempDir) -> Child {
        let arguments = "socket --tpm2 --tpmstate dir=. --log file=log --flags not-need-init,startup-clear \
                         --server type=unixio,path=tpm --ctrl type=unixio,path=tpm.ctrl";
        let process = Command::new("swtpm").args(arguments.split(' ')).current_dir(dir).spawn();
        process.expect("these tests need swtpm")
    }

    fn wait_until_up(&self) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while UnixStream::connect(&self.tpm.0).is_err() {
            assert!(Instant::now() < deadline, "swtpm did not start");
            thread::sleep(Duration::from_millis(5));
        }
    }

    fn stop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    fn cut_power(&mut self) {
        self.stop();
        self.process = Self::spawn(&self.dir);
        self.wait_until_up();
    }

    fn tool(&self, line: &str) -> String {
        let mut words = line.split(' ');
        let output = Command::new(words.next().unwrap())
            .args(words)
            .current_dir(&self.dir)
            .env("TPM2TOOLS_TCTI", format!("swtpm:path={}", self.tpm))
            .output()
            .expect("these tests need tpm2-tools");
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Returns the PCR's new value, if it was zero.
    fn extend(&self, pcr: u8) -> Hex<32> {
        self.tool(&format!("tpm2_pcrextend {pcr}:sha256={}", Hex([pcr; 32])));
        Hex::sha256(&[&[0; 32], &[pcr; 32]])
    }

    fn claims(&self, pcrs: &str) -> Claims {
        check(&quote(&self.tpm, pcrs)).unwrap()
    }

    fn assert_nothing_loaded(&self) {
        assert_eq!(self.tool("tpm2_getcap handles-transient"), "");
        assert_eq!(self.tool("tpm2_getcap handles-loaded-session"), "");
    }

    /// Runs `operation` through a relay, which lets `meddle` see each command's code and answer in its place.
    fn relayed<T>(
        &self,
        mut meddle: impl FnMut(u32) -> Option<u32> + Send,
        operation: impl FnOnce(&Tpm) -> T,
    ) -> T {
        let dir = tempfile::tempdir().unwrap();
        let relay = Tpm(dir.path().join("relay"));
        let listener = UnixListener::bind(&relay.0).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                let (mut client, _) = listener.accept().unwrap();
                while let Some(command) = read_message(&mut client) {
                    let response = match meddle(u32::from_be_bytes(command[6..10].try_into().unwrap())) {
                        Some(code) => [&[0x80, 1, 0, 0, 0, 10][..], &code.to_be_bytes()].concat(),
                        None => {
                            let mut tpm = UnixStream::connect(&self.tpm.0).unwrap();
                            tpm.write_all(&command).unwrap();
                            read_message(&mut tpm).unwrap()
                        }
                    };
                    client.write_all(&response).unwrap();
                }
            });
            operation(&relay)
        })
    }
}

impl Drop for Swtpm {
    fn drop(&mut self) {
        self.stop();
    }
}

fn read_message(stream: &mut UnixStream) -> Option<Vec<u8>> {
    let mut message = vec![0; 10];
    stream.read_exact(&mut message).ok()?;
    message.resize(u32::from_be_bytes(message[2..6].try_into().unwrap()) as usize, 0);
    stream.read_exact(&mut message[10..]).ok().map(|()| message)
}

fn try_quote(tpm: &Tpm, pcrs: &str) -> Result<Vec<u8>, AttestError> {
    TpmAttester { device: tpm.clone(), pcrs: pcrs.parse().unwrap() }.evidence(&BINDING)
}

fn quote(tpm: &Tpm, pcrs: &str) -> Vec<u8> {
    try_quote(tpm, pcrs).unwrap()
}

fn check(evidence: &[u8]) -> Result<Claims, EvidenceError> {
    crate::verify(evidence, &BINDING, SystemTime::now())
}

fn parts(evidence: &[u8]) -> [Vec<u8>; 4] {
    wire::split(&evidence[6..]).unwrap().map(<[u8]>::to_vec)
}

fn check_parts(parts: &[Vec<u8>; 4]) -> Result<Claims, EvidenceError> {
    check(&evidence::wrap(Kind::Tpm, &parts.each_ref().map(Vec::as_slice)).unwrap())
}

fn rule(fields: &str) -> Rule {
    toml::from_str(&format!("kind = 'tpm'\n{fields}")).unwrap()
}

#[test]
fn tpm2_tools_agree_with_a_quote() {
    let swtpm = Swtpm::start();
    let (seven, last) = (swtpm.extend(7), swtpm.extend(23));
    let evidence = quote(&swtpm.tpm, &(0..24).map(|pcr| pcr.to_string()).collect::<Vec<_>>().join(","));
    let expected = rule(&format!("pcrs = {{ 7 = '{seven}', 23 = '{last}' }}"));
    assert_eq!(check(&evidence).unwrap().check(&[expected]), Ok(()));

    let [public, signed, signature, _] = parts(&evidence);
    for (name, content) in [("key", sized(&public)), ("quote", signed), ("signature", signature)] {
        fs::write(swtpm.dir.path().join(name), content).unwrap();
    }
    swtpm.tool(&format!(
        "tpm2_checkquote -u key -m quote -s signature -g sha256 -q {}",
        quote::nonce(&BINDING)
    ));
    let key = swtpm.tool("tpm2_print -t TPM2B_PUBLIC key");
    assert!(
        key.contains("fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|sign"),
        "{key}"
    );
    swtpm.assert_nothing_loaded();
}

#[test]
fn the_key_is_this_tpms_own_and_outlasts_power_cuts_and_a_clear() {
    let mut swtpm = Swtpm::start();
    let key = swtpm.claims("0").attestation_key();
    // More than the three that would lock out a key that is subject to it.
    for _ in 0..5 {
        swtpm.cut_power();
        assert_eq!(swtpm.claims("0").attestation_key(), key);
    }
    swtpm.tool("tpm2_clear");
    assert_eq!(swtpm.claims("0").attestation_key(), key);
    assert_ne!(Swtpm::start().claims("0").attestation_key(), key);
}

#[test]
fn the_templates_never_change() {
    let hex = |template: Vec<u8>| base16ct::lower::encode_string(&template);
    let attestation =
        "0023000b00050472000000100018000b00030010001568617a656c206174746573746174696f6e206b65790000";
    assert_eq!(hex(templates::attestation_key()), attestation);
    let storage = "0023000b000304720000000600800043001000030010001168617a656c2073746f72616765206b65790000";
    assert_eq!(hex(templates::storage_key()), storage);
}

#[test]
fn a_refusal_names_the_pcr_of_the_closest_rule() {
    let swtpm = Swtpm::start();
    let oldest = swtpm.claims("4,7").to_rule();
    swtpm.extend(4);
    let old = swtpm.claims("4,7").to_rule();
    let (found, zero) = (swtpm.extend(7), Hex([0; 32]));
    let claims = swtpm.claims("4,7");
    let refusal = claims.check(&[oldest.clone(), old.clone(), oldest]).unwrap_err();
    assert_eq!(refusal.to_string(), format!("PCR 7 is {found}, expected {zero}"));
    assert_eq!(claims.check(&[old.clone(), claims.to_rule()]), Ok(()));
    assert_eq!(claims.check(&[Rule::Certificate {}]), Ok(()));
    assert!(swtpm.claims("4").check(&[old]).unwrap_err().to_string().starts_with("PCR 7 is not quoted"));

    let with_keys = |keys: String| claims.check(&[rule(&format!("keys = [{keys}]\npcrs.7 = '{found}'"))]);
    assert_eq!(with_keys(format!("'{zero}', '{}'", Hex(claims.attestation_key().unwrap()))), Ok(()));
    assert!(with_keys(format!("'{zero}'")).unwrap_err().to_string().contains("attestation key"));
    assert!(with_keys(String::new()).is_err());
}

#[test]
fn refuses_a_quote_that_is_replayed_relabelled_or_damaged() {
    let swtpm = Swtpm::start();
    let evidence = quote(&swtpm.tpm, "16");
    assert_eq!(crate::verify(&evidence, &[8; 64], SystemTime::now()), Err(EvidenceError::AnotherSession));
    let mut relabelled = parts(&evidence);
    relabelled[3][..3].copy_from_slice(&[1 << 7, 0, 0]);
    assert!(check_parts(&relabelled).unwrap_err().to_string().contains("not those that were quoted"));
    testing::never_changes_claims(&evidence, 2000, check);
}

#[test]
fn refuses_a_well_signed_message_that_is_no_quote_or_is_by_an_unfit_key() {
    let genuine = parts(&quote(&Swtpm::start().tpm, "7"));
    let (algorithm, rng) = (&ECDSA_P256_SHA256_FIXED_SIGNING, SystemRandom::new());
    let pkcs8 = EcdsaKeyPair::generate_pkcs8(algorithm, &rng).unwrap();
    let key = EcdsaKeyPair::from_pkcs8(algorithm, pkcs8.as_ref(), &rng).unwrap();
    let halves = |pair: &[u8]| [sized(&pair[..32]), sized(&pair[32..])].concat();
    let flipped = |part: usize, byte: usize, bits: u8| {
        let mut parts = genuine.clone();
        parts[0] = [templates::attestation_key_head(), halves(&key.public_key().as_ref()[1..])].concat();
        parts[part][byte] ^= bits;
        parts[2] = [&genuine[2][..4], &halves(key.sign(&rng, &parts[1]).unwrap().as_ref())].concat();
        check_parts(&parts)
    };
    assert_ne!(flipped(0, 0, 0).unwrap().attestation_key(), check_parts(&genuine).unwrap().attestation_key());
    for (restricted_or_fixed, bit) in [(5, 1), (7, 2)] {
        assert!(flipped(0, restricted_or_fixed, bit).unwrap_err().to_string().contains("not a restricted"));
    }
    for magic_or_type in [0, 5] {
        assert!(flipped(1, magic_or_type, 1).unwrap_err().to_string().contains("not a TPM's quote"));
    }
}

#[test]
fn starts_over_when_the_tpm_is_busy_or_a_pcr_moves() {
    let swtpm = Swtpm::start();
    let disturb = |command: u32| {
        let (swtpm, mut seen) = (&swtpm, 0);
        move |code| {
            seen += u32::from(code == command);
            match (code == command, seen) {
                (true, 1) => return Some(RC_RETRY),
                (true, 2) => drop(swtpm.tool(&format!("tpm2_pcrextend 10:sha256={}", Hex([1; 32])))),
                _ => {}
            }
            None
        }
    };
    let evidence = swtpm.relayed(disturb(CC_QUOTE), |tpm| quote(tpm, "10"));
    assert_eq!(check(&evidence).unwrap(), swtpm.claims("10"));
    let blob = swtpm.tpm.seal(&Pcrs::default(), &SECRET).unwrap();
    assert_eq!(*swtpm.relayed(disturb(CC_UNSEAL), |tpm| tpm.unseal(&blob)).unwrap(), SECRET);

    let failure = swtpm.relayed(|code| (code == CC_QUOTE).then_some(0x101), |tpm| try_quote(tpm, "7"));
    assert_eq!(failure.unwrap_err().to_string(), "the TPM refused TPM2_Quote with code 0x101");
    swtpm.assert_nothing_loaded();
}

#[test]
fn recovers_from_what_killed_clients_left_loaded() {
    let swtpm = Swtpm::start();
    let blob = swtpm.tpm.seal(&Pcrs::default(), &SECRET).unwrap();
    for _ in 0..5 {
        let mut unsealed = false;
        let skip_last_flushes = |code| {
            unsealed |= code == CC_UNSEAL;
            (unsealed && code == CC_FLUSH_CONTEXT).then_some(0)
        };
        assert_eq!(*swtpm.relayed(skip_last_flushes, |tpm| tpm.unseal(&blob)).unwrap(), SECRET);
    }
}

#[test]
fn seals_however_many_objects_killed_clients_left_loaded() {
    let swtpm = Swtpm::start();
    for left in 1..=3 {
        swtpm.tool("tpm2_flushcontext --transient-object");
        for _ in 0..left {
            swtpm.relayed(|code| (code == CC_FLUSH_CONTEXT).then_some(0), |tpm| quote(tpm, "7"));
        }
        let blob = swtpm.tpm.seal(&Pcrs::default(), &SECRET).unwrap();
        assert_eq!(*swtpm.tpm.unseal(&blob).unwrap(), SECRET);
    }
}

#[test]
fn keeps_its_turn_for_a_busy_socket_across_a_signal() {
    let dir = tempfile::tempdir().unwrap();
    let busy = Tpm(dir.path().join("socket"));
    let listener = UnixListener::bind(&busy.0).unwrap();
    socket2::SockRef::from(&listener).listen(0).unwrap();
    let _ahead = UnixStream::connect(&busy.0).unwrap();
    thread::scope(|scope| {
        let waiting = scope.spawn(|| Connection::open(&busy).map(drop));
        // This interrupts every thread, and needs no handler.
        let script = "sleep 0.1; kill -STOP $PPID; sleep 0.05; kill -CONT $PPID; sleep 0.05";
        assert!(Command::new("sh").args(["-c", script]).status().unwrap().success());
        listener.accept().unwrap();
        waiting.join().unwrap().unwrap();
    });
}

#[test]
fn several_clients_share_one_swtpm() {
    let swtpm = Swtpm::start();
    let expected = swtpm.claims("0,7");
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| (0..5).for_each(|_| assert_eq!(swtpm.claims("0,7"), expected)));
        }
    });
}

#[test]
fn a_secret_comes_back_only_on_the_same_tpm_after_the_same_boot() {
    let mut swtpm = Swtpm::start();
    let sealed_to = swtpm.extend(7);
    let blob = swtpm.tpm.seal(&Pcrs::default(), &SECRET).unwrap();
    assert!(!blob.windows(32).any(|window| window == SECRET));
    assert!(matches!(Swtpm::start().tpm.unseal(&blob), Err(AttestError::AnotherTpm)));

    swtpm.cut_power();
    let refusal = swtpm.tpm.unseal(&blob).unwrap_err().to_string();
    assert!(refusal.ends_with(&format!(": PCR 7 is {}, expected {sealed_to}", Hex([0; 32]))), "{refusal}");
    swtpm.assert_nothing_loaded();
    swtpm.extend(7);
    swtpm.extend(10);
    assert_eq!(*swtpm.tpm.unseal(&blob).unwrap(), SECRET);
}

#[test]
fn no_password_unseals_a_secret() {
    const RC_AUTH_UNAVAILABLE: u32 = 0x12f;
    let swtpm = Swtpm::start();
    let blob = swtpm.tpm.seal(&Pcrs::default(), &SECRET).unwrap();
    let [_, _, private, public] = wire::split(&blob[seal::HEADER.len()..]).unwrap();
    let mut tpm = Connection::open(&swtpm.tpm).unwrap();
    let parent = tpm.create_primary(OWNER, &templates::storage_key()).unwrap();
    let object = tpm.load(parent.handle, private, public).unwrap();
    assert!(matches!(
        tpm.unseal(object, PASSWORD),
        Err(AttestError::TpmRefused { code: RC_AUTH_UNAVAILABLE, .. })
    ));
}

#[test]
fn a_damaged_blob_is_called_damaged() {
    let swtpm = Swtpm::start();
    let mut blob = swtpm.tpm.seal(&Pcrs::default(), &SECRET).unwrap();
    for len in 0..blob.len() {
        assert!(matches!(swtpm.tpm.unseal(&blob[..len]), Err(AttestError::DamagedBlob)));
    }
    *blob.last_mut().unwrap() ^= 1;
    assert!(matches!(swtpm.tpm.unseal(&blob), Err(AttestError::DamagedBlob)));
    swtpm.assert_nothing_loaded();
}

#[test]
fn names_a_missing_bank_and_a_password() {
    let mut swtpm = Swtpm::start();
    swtpm.tool("tpm2_pcrallocate sha1:all+sha256:none");
    swtpm.cut_power();
    assert_eq!(try_quote(&swtpm.tpm, "7").unwrap_err().to_string(), "the TPM has no PCR 7 in a SHA-256 bank");
    swtpm.tool("tpm2_changeauth -c endorsement word");
    assert!(try_quote(&swtpm.tpm, "7").unwrap_err().to_string().ends_with("has a password"));
}

#[test]
fn gives_up_on_a_silent_socket_and_leaves_a_file_alone() {
    let dir = tempfile::tempdir().unwrap();
    let (silent, file) = (Tpm(dir.path().join("socket")), Tpm(dir.path().join("file")));
    let _listener = UnixListener::bind(&silent.0).unwrap();
    let connection = Connection::open_until(&silent, Instant::now() + Duration::from_millis(100));
    let failure = connection.and_then(|mut tpm| tpm.read_pcrs(&Pcrs::default())).unwrap_err();
    assert!(failure.to_string().ends_with("timed out"), "{failure}");

    fs::write(&file.0, "precious").unwrap();
    assert!(try_quote(&file, "7").unwrap_err().to_string().ends_with("not a TPM"));
    assert_eq!(fs::read(&file.0).unwrap(), b"precious");
}
