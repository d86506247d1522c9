//! The test that an engine must pass before it is given data.

use hazel_buf::Buf;
use sha2::{Digest, Sha256};

use super::{Cipher, OpenJob};
use crate::{Key, KeyId, Nonce, SECTOR_SIZE, Tag, Version};

const SECTORS: usize = 3;
/// SHA-256 of the ciphertext and then the tags, as OpenSSL computes them.
const ANSWER: &str = "0c177dc4da328fff80a1e34308b22c97431c28c0b90ab2d47bbc0232ae73f164";

fn nonce(index: usize) -> Nonce {
    let version = Version { generation: 0, key_id: KeyId(0), counter: 0x0102_0304_0506_0708 };
    version.nonce(0x21_2223_2425 + index as u64)
}

pub(super) async fn check<C: Cipher + ?Sized>(cipher: &C) -> Result<(), &'static str> {
    let key = cipher.load_key(&Key::from_bytes(&std::array::from_fn(|index| index.to_le_bytes()[0])));
    let plaintext: Vec<u8> = (0..251).cycle().take(SECTORS * SECTOR_SIZE).collect();
    let mut tags = [Tag::default(); SECTORS];
    let sealed = cipher.seal(&key, nonce, Buf::copy_from(&plaintext), &mut tags).await;
    let digest = Sha256::new().chain_update(&*sealed).chain_update(tags.as_flattened()).finalize();
    if digest.iter().map(|byte| format!("{byte:02x}")).collect::<String>() != ANSWER {
        return Err("it seals to the wrong ciphertext or tag");
    }

    let job = |nonce, tag| Some(OpenJob { key: key.clone(), nonce, tag });
    let opens = async || {
        let opened = cipher.open(|index| job(nonce(index), tags[index]), Buf::copy_from(&sealed)).await;
        opened.is_ok_and(|opened| *opened == *plaintext)
    };
    if !opens().await {
        return Err("it does not open what it sealed");
    }

    let (sector, tag) = (&sealed[..SECTOR_SIZE], tags[0]);
    let forgeries = [
        ("it accepts a wrong tag", nonce(0), flipped(tag, 0), sector.to_vec()),
        // DOCA also has tags of 12 bytes.
        ("it ignores the end of the tag", nonce(0), flipped(tag, 15), sector.to_vec()),
        ("it accepts altered ciphertext", nonce(0), tag, flipped(sector.to_vec(), SECTOR_SIZE - 1)),
        ("it accepts a moved sector", nonce(1), tag, sector.to_vec()),
    ];
    for (fault, nonce, tag, sector) in forgeries {
        if cipher.open(|_| job(nonce, tag), Buf::copy_from(&sector)).await.is_ok() {
            return Err(fault);
        }
    }
    opens().await.then_some(()).ok_or("it stops working once it has refused a tag")
}

fn flipped<T: AsMut<[u8]>>(mut bytes: T, at: usize) -> T {
    bytes.as_mut()[at] ^= 1;
    bytes
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;

    use crate::{Cipher, SoftwareCipher};

    #[test]
    fn every_software_cipher_passes() {
        for cipher in SoftwareCipher::ALL {
            assert_eq!(block_on(cipher.check_known_answer()), Ok(()), "{cipher}");
        }
    }
}
