//! These spell out the protocol's numbers, so that they also check the constants.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const ACK: u32 = 1;
const ERROR: u32 = 1 << 31;
const CONTEXT: &[u8] = b"base:allocation";

struct Client(Handshake, Option<Conclusion>);

fn exports() -> [Listing<()>; 2] {
    [("first", 4096), ("second", 1 << 40)].map(|(name, size)| Listing {
        name: name.into(),
        size,
        is_read_only: name == "second",
        is_default: name == "first",
        export: (),
    })
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&u32::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat()
}

fn option(number: u32, data: &[u8]) -> Vec<u8> {
    [b"IHAVEOPT", &number.to_be_bytes()[..], &string(data)].concat()
}

fn go(name: &str) -> Vec<u8> {
    [string(name.as_bytes()), vec![0, 0]].concat()
}

fn queries(name: &str, queries: &[&[u8]]) -> Vec<u8> {
    let count = u32::try_from(queries.len()).unwrap().to_be_bytes().to_vec();
    [string(name.as_bytes()), count]
        .into_iter()
        .chain(queries.iter().map(|query| string(query)))
        .flatten()
        .collect()
}

impl Client {
    fn new(flags: u32) -> Result<Self, Violation> {
        Self::with(Tls::Unavailable, flags)
    }

    fn with(tls: Tls, flags: u32) -> Result<Self, Violation> {
        let mut greeting = Vec::new();
        let mut client = Self(Handshake::new(tls, &mut greeting), None);
        assert_eq!(greeting, b"NBDMAGICIHAVEOPT\0\x03");
        assert_eq!(client.send(&flags.to_be_bytes(), 3)?, []);
        Ok(client)
    }

    fn send(&mut self, bytes: &[u8], step: usize) -> Result<Vec<u8>, Violation> {
        let mut output = Vec::new();
        for mut input in bytes.chunks(step) {
            while !input.is_empty() && self.1.is_none() {
                self.1 = self.0.receive(&mut input, &exports(), &mut output)?;
            }
        }
        Ok(output)
    }

    /// The type and data of each reply.
    fn ask(&mut self, number: u32, data: &[u8]) -> Vec<(u32, Vec<u8>)> {
        let output = self.send(&option(number, data), 5).unwrap();
        let (mut rest, mut replies) = (&output[..], Vec::new());
        while !rest.is_empty() {
            let [high, low, option, kind, len] =
                [(); 5].map(|()| u32::from_be_bytes(wire::take(&mut rest, 4).try_into().unwrap()));
            assert_eq!((high, low, option), (0x3e889, 0x0455_65a9, number));
            replies.push((kind, rest.split_off(..len as usize).unwrap().to_vec()));
        }
        replies
    }

    fn kinds(&mut self, number: u32, data: &[u8]) -> Vec<u32> {
        self.ask(number, data).into_iter().map(|(kind, _)| kind).collect()
    }
}

#[test]
fn exports_are_listed_described_and_chosen() {
    let mut client = Client::new(3).unwrap();
    assert_eq!(client.ask(3, &[]), [(2, string(b"first")), (2, string(b"second")), (ACK, vec![])]);
    let described = [
        (3, vec![0, 0, 0, 0, 0, 0, 0, 0, 16, 0, 0b1, 0b0110_1101]),
        (3, vec![0, 3, 0, 0, 0, 1, 0, 0, 16, 0, 2, 0, 0, 0]),
        (3, b"\0\x01first".to_vec()),
        (ACK, vec![]),
    ];
    assert_eq!(client.ask(6, &[0, 0, 0, 0, 0, 2, 0, 1, 0, 99]), described);
    assert_eq!(client.1, None);
    assert_eq!(client.kinds(7, &go("second")), [3, 3, ACK]);
    let terms = Terms { size: 1 << 40, is_read_only: true, structured: false, block_status: false };
    assert_eq!(client.1, Some(Conclusion::Chose(1, terms)));
}

#[test]
fn a_read_only_export_says_so_however_it_is_chosen() {
    let flags = [0b1, 0b0110_1111];
    assert!(Client::new(3).unwrap().ask(7, &go("second"))[0].1.ends_with(&flags));
    assert!(Client::new(3).unwrap().send(&option(1, b"second"), 1).unwrap().ends_with(&flags));
}

#[test]
fn export_name_pads_its_answer_unless_asked_not_to() {
    for (flags, padding) in [(0, 124), (1, 124), (3, 0)] {
        let answer = Client::new(flags).unwrap().send(&option(1, b""), 1).unwrap();
        assert_eq!(answer, [vec![0, 0, 0, 0, 0, 0, 16, 0, 0b1, 0b0110_1101], vec![0; padding]].concat());
    }
}

#[test]
fn a_refused_option_leaves_the_handshake_usable() {
    let mut client = Client::new(1).unwrap();
    assert_eq!(client.kinds(5, &[]), [ERROR + 1]);
    assert_eq!(client.kinds(99, &[0; 100_000]), [ERROR + 1]);
    assert_eq!(client.kinds(3, &[0]), [ERROR + 3]);
    assert_eq!(client.kinds(8, &[0]), [ERROR + 3]);
    assert_eq!(client.kinds(7, &[0xFF; 6]), [ERROR + 3]);
    assert_eq!(client.kinds(10, &queries("", &[CONTEXT])), [ERROR + 3]);
    assert_eq!(client.kinds(7, &go("third")), [ERROR + 6]);
    assert_eq!(client.kinds(7, &[0; 100_000]), [ERROR + 9]);
    assert_eq!(client.kinds(2, b"ignored"), [ACK]);
    assert_eq!(client.1, Some(Conclusion::Aborted));
}

#[test]
fn what_cannot_be_refused_ends_the_connection() {
    assert_eq!(Client::new(7).err(), Some(Violation::ClientFlags(7)));
    assert_eq!(Client::new(1).unwrap().send(&[0; 16], 16), Err(Violation::Magic));
    assert_eq!(Client::new(1).unwrap().send(&option(1, b"third"), 16), Err(Violation::UnknownExport));
}

#[test]
fn a_wildcard_lists_the_context_but_does_not_select_it() {
    let mut client = Client::new(1).unwrap();
    assert_eq!(client.kinds(8, &[]), [ACK]);
    assert_eq!(client.kinds(9, &queries("", &[])), [4, ACK]);
    assert_eq!(client.kinds(9, &queries("", &[b"base:"])), [4, ACK]);
    assert_eq!(client.kinds(9, &queries("", &[b"qemu:"])), [ACK]);
    assert_eq!(client.kinds(10, &queries("", &[b"base:"])), [ACK]);
    assert_eq!(client.ask(10, &queries("", &[b"x-y:z", CONTEXT]))[0], (4, [&[0, 0, 0, 1], CONTEXT].concat()));
}

#[test]
fn block_status_needs_the_last_selection_to_be_for_the_chosen_export() {
    let cases: [(&[&str], bool); 4] =
        [(&[""], true), (&["second"], false), (&["second", "first"], true), (&["first", "third"], false)];
    for (selections, block_status) in cases {
        let mut client = Client::new(1).unwrap();
        client.ask(8, &[]);
        selections.iter().for_each(|name| drop(client.ask(10, &queries(name, &[CONTEXT]))));
        client.ask(7, &go("first"));
        assert_eq!(
            client.1,
            Some(Conclusion::Chose(
                0,
                Terms { size: 4096, is_read_only: false, structured: true, block_status }
            ))
        );
    }
}

#[test]
fn a_selection_follows_its_export_when_the_list_changes() {
    for (selected, block_status) in [("first", false), ("second", true)] {
        let mut client = Client::new(1).unwrap();
        client.ask(8, &[]);
        client.ask(10, &queries(selected, &[CONTEXT]));
        let chosen = client.0.receive(&mut &option(7, &go("second"))[..], &exports()[1..], &mut Vec::new());
        assert!(
            matches!(chosen, Ok(Some(Conclusion::Chose(0, terms))) if terms.block_status == block_status)
        );
    }
}

#[test]
fn a_server_with_tls_agrees_to_nothing_before_it() {
    let mut client = Client::with(Tls::Due, 3).unwrap();
    for (number, data) in [(3, vec![]), (6, go("")), (7, go("")), (8, vec![]), (10, queries("", &[CONTEXT]))]
    {
        assert!(matches!(client.ask(number, &data)[..], [(kind, _)] if kind == ERROR + 5));
    }
    assert_eq!((client.ask(5, &[]), client.1.take()), (vec![(ACK, vec![])], Some(Conclusion::StartTls)));
    assert_eq!(client.ask(5, &[])[0].0, ERROR + 3);
    client.ask(7, &go(""));
    assert!(matches!(client.1, Some(Conclusion::Chose(0, Terms { structured: false, .. }))));

    for early in [option(1, b"first"), [option(5, &[]), option(7, &go(""))].concat()] {
        assert_eq!(Client::with(Tls::Due, 3).unwrap().send(&early, 100), Err(Violation::Plaintext));
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_options_get_the_same_answers_however_they_are_split(
        options in vec((2..12u32, vec(prop_oneof![8 => Just(0), 1 => 0..3u8, 1 => any::<u8>()], 0..14)), 0..8),
        step in 1..40usize,
    ) {
        let bytes: Vec<_> = options.iter().flat_map(|(number, data)| option(*number, data)).collect();
        let (mut whole, mut split) = (Client::new(3).unwrap(), Client::new(3).unwrap());
        prop_assert_eq!(whole.send(&bytes, usize::MAX).unwrap(), split.send(&bytes, step).unwrap());
        prop_assert_eq!(whole.1, split.1);
    }
}
