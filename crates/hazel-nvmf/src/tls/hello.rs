//! Finds the names of the pre-shared keys that a client offers. The TLS library checks the rest of its hello.

const PRE_SHARED_KEY: [u8; 2] = [0, 41];

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Option<&'a [u8]> {
    bytes.split_off(..len)
}

/// A field that follows its length, which has `width` bytes.
fn take_counted<'a>(bytes: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let len = take(bytes, width)?.iter().fold(0, |len, &byte| len << 8 | usize::from(byte));
    take(bytes, len)
}

fn extension(mut hello: &[u8], wanted: [u8; 2]) -> Option<&[u8]> {
    // The version and the random number, and then the session ID, the ciphers and the compression methods.
    take(&mut hello, 2 + 32)?;
    [1, 2, 1].into_iter().try_for_each(|width| take_counted(&mut hello, width).map(drop))?;
    let mut extensions = take_counted(&mut hello, 2)?;
    loop {
        let (kind, body) = (take(&mut extensions, 2)?, take_counted(&mut extensions, 2)?);
        if kind == wanted {
            return Some(body);
        }
    }
}

/// The identities in the body of a ClientHello, as far as it is well formed.
pub(super) fn identities(hello: &[u8]) -> impl Iterator<Item = &[u8]> {
    let offered = extension(hello, PRE_SHARED_KEY).and_then(|mut body| take_counted(&mut body, 2));
    let mut offered = offered.unwrap_or_default();
    std::iter::from_fn(move || {
        let identity = take_counted(&mut offered, 2)?;
        // A ticket's age follows each.
        take(&mut offered, 4).map(|_| identity)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn counted(bytes: &[u8]) -> Vec<u8> {
        [&u16::try_from(bytes.len()).unwrap().to_be_bytes()[..], bytes].concat()
    }

    proptest! {
        #![proptest_config(crate::tcp::tests::seeded())]

        #[test]
        fn a_whole_hello_gives_its_identities_and_a_cut_one_none(offered: Vec<Vec<u8>>, cut: prop::sample::Index) {
            let list: Vec<u8> = offered.iter().flat_map(|name| [counted(name), vec![0; 4]].concat()).collect();
            let extensions = [&[0, 43][..], &counted(&[2, 3, 4]), &PRE_SHARED_KEY, &counted(&counted(&list))].concat();
            let hello = [&[3; 34][..], &[1, 7], &counted(&[0x13, 1]), &[1, 0], &counted(&extensions)].concat();
            prop_assert_eq!(identities(&hello).collect::<Vec<_>>(), offered);
            prop_assert_eq!(identities(&hello[..cut.index(hello.len())]).count(), 0);
        }
    }
}
