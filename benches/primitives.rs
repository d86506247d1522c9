//! What each sector costs in the cipher, on the link and in the tree.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use futures_lite::future::block_on;
use hazel_buf::Buf;
use hazel_core::link::{Body, Receiver, Request, Sender};
use hazel_core::{
    Cipher, Key, KeyId, MAX_TRANSFER, OpenJob, SECTOR_SIZE, Seal, SoftwareCipher, Tag, Version,
};

fn sealing(criterion: &mut Criterion) {
    // The key is thrown away, so repeating its nonces does no harm.
    let nonce = |index: usize| Version { generation: 0, key_id: KeyId(0), counter: 0 }.nonce(index as u64);
    for cipher in SoftwareCipher::ALL {
        let (mut group, key) =
            (criterion.benchmark_group(format!("{cipher:?}")), cipher.load_key(&Key::random()));
        for sectors in [1, MAX_TRANSFER] {
            let (len, tags) = (sectors * SECTOR_SIZE, &mut vec![Tag::default(); sectors]);
            group.throughput(Throughput::Bytes(len as u64));
            group.bench_function(format!("seal {sectors}"), |bencher| {
                bencher.iter(|| block_on(cipher.seal(&key, nonce, Buf::recycled(len), tags)));
            });
            let sealed = block_on(cipher.seal(&key, nonce, Buf::zeroed(len), tags));
            let job = |index| Some(OpenJob { key: key.clone(), nonce: nonce(index), tag: tags[index] });
            group.bench_function(format!("copy and open {sectors}"), |bencher| {
                bencher.iter(|| block_on(cipher.open(job, Buf::copy_from(&sealed))).expect("the tags match"));
            });
        }
    }
}

fn link(criterion: &mut Criterion) {
    let session = Key::random();
    let (mut sender, mut receiver) = (Sender::new(&session, 1), Receiver::new(&session, 1));
    for count in [1, 32] {
        let (request, seals) =
            (Request { opcode: 1, flags: 0, first: 0, count }, vec![0; count as usize * size_of::<Seal>()]);
        let sectors = vec![1; count as usize * SECTOR_SIZE];
        let (body, empty) = (Body { fields: &seals, sectors: &sectors }, Body::default());
        criterion.bench_function(&format!("link/all four MACs of a write of {count}"), |bencher| {
            bencher.iter(|| {
                let signature = sender.sign(request, body)?;
                let admitted = receiver.admit(request, body, signature)?;
                sender.check_reply(&signature, 0, empty, receiver.sign_reply(admitted, 0, empty)?)
            });
        });
    }
}

fn set_hashing(criterion: &mut Criterion) {
    let sector = [7; SECTOR_SIZE];
    criterion.bench_function("hash a set sector", |bencher| {
        bencher.iter(|| blake3::keyed_hash(&[1; 32], black_box(&sector)))
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for benchmark in [sealing, link, set_hashing] {
        benchmark(&mut criterion);
    }
    criterion.final_summary();
}
