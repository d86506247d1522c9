//! The documented format, computed from scratch with nothing shared with the real tree.

use std::collections::BTreeMap;

use hazel_hmt::Hash;

pub(crate) const KEY: [u8; 32] = [0x5a; 32];

pub(crate) fn keyed(level: u8, input: &[u8]) -> Hash {
    let key = blake3::keyed_hash(&KEY, &[level]);
    let full = blake3::keyed_hash(key.as_bytes(), input);
    Hash::from_bytes(std::array::from_fn(|index| full.as_bytes()[index]))
}

#[derive(Default)]
pub(crate) struct Reference {
    pub(crate) leaves: BTreeMap<u64, Hash>,
    pub(crate) grafts: BTreeMap<u64, Hash>,
}

impl Reference {
    pub(crate) fn set_leaf(&mut self, position: u64, hash: Hash) {
        self.grafts.remove(&(position / 256));
        self.leaves.insert(position, hash);
    }

    pub(crate) fn pages(&self) -> BTreeMap<u64, Hash> {
        let mut pages = parents(2, parents(1, self.leaves.clone()));
        pages.extend(&self.grafts);
        pages
    }

    pub(crate) fn root(&self) -> Hash {
        let top = (3..=12).fold(self.pages(), |nodes, level| parents(level, nodes));
        top.get(&0).copied().unwrap_or(Hash::EMPTY)
    }
}

fn parents(level: u8, children: BTreeMap<u64, Hash>) -> BTreeMap<u64, Hash> {
    let mut inputs = BTreeMap::new();
    for (index, hash) in children.into_iter().filter(|&(_, hash)| hash != Hash::EMPTY) {
        inputs.entry(index / 16).or_insert([[0; 16]; 16])[(index % 16) as usize] = hash.to_bytes();
    }
    inputs.into_iter().map(|(index, input)| (index, keyed(level, input.as_flattened()))).collect()
}
