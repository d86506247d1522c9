//! A map from small numbers that stores no keys: a bitmap says which are present, and counting bits finds
//! the value. It stays small when sparse, and a lookup touches one value.

/// A set of numbers below 64 times `WORDS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bits<const WORDS: usize = 3>([u64; WORDS]);

impl<const WORDS: usize> Default for Bits<WORDS> {
    fn default() -> Self {
        Self([0; WORDS])
    }
}

impl<const WORDS: usize> Bits<WORDS> {
    pub(crate) fn contains(&self, key: usize) -> bool {
        self.0[key / 64] >> (key % 64) & 1 == 1
    }

    pub(crate) fn insert(&mut self, key: usize) {
        self.0[key / 64] |= 1 << (key % 64);
    }

    pub(crate) fn remove(&mut self, key: usize) {
        self.0[key / 64] &= !(1 << (key % 64));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        self.0.into_iter().enumerate().flat_map(|(index, mut word)| {
            std::iter::from_fn(move || {
                let key = (word != 0).then(|| index * 64 + word.trailing_zeros() as usize)?;
                word &= word - 1;
                Some(key)
            })
        })
    }

    /// How many members are below `key`.
    fn rank(&self, key: usize) -> usize {
        let whole: u32 = self.0[..key / 64].iter().map(|word| word.count_ones()).sum();
        (whole + (self.0[key / 64] & ((1 << (key % 64)) - 1)).count_ones()) as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RankMap<V, const WORDS: usize = 3> {
    keys: Bits<WORDS>,
    values: Vec<V>,
}

impl<V, const WORDS: usize> Default for RankMap<V, WORDS> {
    fn default() -> Self {
        Self { keys: Bits::default(), values: Vec::new() }
    }
}

impl<V, const WORDS: usize> RankMap<V, WORDS> {
    pub(crate) fn keys(&self) -> Bits<WORDS> {
        self.keys
    }

    pub(crate) fn get(&self, key: usize) -> Option<&V> {
        self.keys.contains(key).then(|| &self.values[self.keys.rank(key)])
    }

    pub(crate) fn get_mut(&mut self, key: usize) -> Option<&mut V> {
        self.keys.contains(key).then(|| &mut self.values[self.keys.rank(key)])
    }

    pub(crate) fn insert(&mut self, key: usize, value: V) -> &mut V {
        let rank = self.keys.rank(key);
        if self.keys.contains(key) {
            self.values[rank] = value;
        } else {
            // Doubling would waste up to half of the memory budget.
            if self.values.len() == self.values.capacity() {
                self.values.reserve_exact(2 + self.values.len() / 4);
            }
            self.keys.insert(key);
            self.values.insert(rank, value);
        }
        &mut self.values[rank]
    }

    pub(crate) fn remove(&mut self, key: usize) -> Option<V> {
        let value = self.keys.contains(key).then(|| self.values.remove(self.keys.rank(key)))?;
        self.keys.remove(key);
        if self.values.len() <= self.values.capacity() / 4 {
            self.values.shrink_to_fit();
        }
        Some(value)
    }

    pub(crate) fn len(&self) -> usize {
        self.values.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// Gives back the room for values that it does not have.
    pub(crate) fn shrink(&mut self) {
        self.values.shrink_to_fit();
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, &V)> {
        self.keys.iter().zip(&self.values)
    }

    pub(crate) fn heap_bytes(&self) -> usize {
        self.values.capacity() * size_of::<V>()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_behaves_as_a_map(steps in prop::collection::vec((0..192usize, any::<Option<u8>>()), 0..300)) {
            let (mut map, mut model) = (RankMap::<u8>::default(), BTreeMap::new());
            for (key, value) in steps {
                prop_assert_eq!(map.get(key), model.get(&key));
                match value {
                    Some(value) => prop_assert_eq!(map.insert(key, value), model.entry(key).insert_entry(value).into_mut()),
                    None => prop_assert_eq!(map.remove(key), model.remove(&key)),
                }
            }
            prop_assert_eq!(map.keys().len(), model.len());
            prop_assert!(map.iter().map(|(key, value)| (key, *value)).eq(model));
        }
    }
}
