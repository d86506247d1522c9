//! A list of records that is cheap to copy, to look into, and to compare with an earlier copy.

use std::fmt;
use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A record that a [`Table`] can hold.
pub trait Row: Clone + Eq {
    /// What tells it from the others.
    type Key: Ord + Clone;

    /// It must not change while the record is in a table.
    fn primary_key(&self) -> Self::Key;
}

/// Orders the rows of a table. A row keeps it for as long as it exists.
pub type Position = u64;

/// What one position holds now.
pub type RowChange<T> = (Position, Option<T>);

/// Records with distinct keys, oldest first. Copies share every row that neither has changed.
#[derive(Clone)]
pub struct Table<T: Row> {
    rows: OrdMap<Position, Arc<T>>,
    positions: OrdMap<T::Key, Position>,
}

impl<T: Row> Table<T> {
    /// How many rows it has.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Oldest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> + Clone {
        self.rows().map(|(_, row)| &**row)
    }

    /// The oldest row.
    pub fn first(&self) -> Option<&T> {
        self.iter().next()
    }

    /// The row with this key.
    pub fn get(&self, key: &T::Key) -> Option<&T> {
        self.row(key).map(|(_, row)| &**row)
    }

    pub(crate) fn rows(&self) -> impl DoubleEndedIterator<Item = (Position, &Arc<T>)> + Clone {
        self.rows.iter().map(|(position, row)| (*position, row))
    }

    pub(crate) fn row(&self, key: &T::Key) -> Option<(Position, &Arc<T>)> {
        let position = self.positions.get(key)?;
        Some((*position, self.rows.get(position)?))
    }

    pub(crate) fn get_mut(&mut self, key: &T::Key) -> Option<&mut T> {
        self.rows.get_mut(self.positions.get(key)?).map(Arc::make_mut)
    }

    /// Adds a row at the end, or in place of the one with its key.
    pub(crate) fn insert(&mut self, row: T) {
        self.insert_for(&row.primary_key(), row);
    }

    /// Puts a row in place of the one with the key `old`, or else at the end.
    pub(crate) fn insert_for(&mut self, old: &T::Key, row: T) {
        let end = self.rows.get_max().map_or(0, |(last, _)| last.saturating_add(1));
        self.set(self.positions.get(old).copied().unwrap_or(end), Some(row.into()));
    }

    pub(crate) fn remove(&mut self, key: &T::Key) {
        if let Some(position) = self.positions.remove(key) {
            self.rows.remove(&position);
        }
    }

    /// The keys of the rows that pass a test.
    pub(crate) fn keys_where(&self, test: impl Fn(&T) -> bool) -> Vec<T::Key> {
        self.iter().filter(|row| test(row)).map(T::primary_key).collect()
    }

    pub(crate) fn retain(&mut self, is_kept: impl Fn(&T) -> bool) {
        self.keys_where(|row| !is_kept(row)).iter().for_each(|key| self.remove(key));
    }

    pub(crate) fn update_where(&mut self, test: impl Fn(&T) -> bool, mut update: impl FnMut(&mut T)) {
        for key in self.keys_where(test) {
            self.get_mut(&key).into_iter().for_each(&mut update);
        }
    }

    /// Fills or empties a position. A row that has the same key elsewhere goes.
    pub(crate) fn set(&mut self, position: Position, row: Option<Arc<T>>) {
        if let Some(old) = self.rows.remove(&position) {
            self.positions.remove(&old.primary_key());
        }
        if let Some(row) = row {
            self.remove(&row.primary_key());
            self.positions.insert(row.primary_key(), position);
            self.rows.insert(position, row);
        }
    }

    /// What [`apply`](Self::apply) needs to turn `old` into this.
    pub(crate) fn changes_since<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = RowChange<T>> {
        changes(&old.rows, &self.rows).map(|(position, row)| (position, row.map(Arc::unwrap_or_clone)))
    }

    pub(crate) fn apply(&mut self, changes: impl IntoIterator<Item = RowChange<T>>) {
        changes.into_iter().for_each(|(position, row)| self.set(position, row.map(Arc::new)));
    }

    /// The rows of `old` and of this that the other does not have as they are.
    pub(crate) fn differences<'a>(&'a self, old: &'a Self) -> [Vec<&'a T>; 2] {
        let positions: Vec<_> = changes(&old.rows, &self.rows).map(|(position, _)| position).collect();
        [old, self]
            .map(|table| positions.iter().filter_map(|it| table.rows.get(it)).map(|row| &**row).collect())
    }

    /// A table of these rows, whose positions rise. It shares with this one what is the same.
    pub(crate) fn with_rows(&self, rows: impl IntoIterator<Item = (Position, Arc<T>)>) -> Self {
        let (mut table, mut old) = (self.clone(), self.rows().peekable());
        for (position, row) in rows {
            while let Some((gone, _)) = old.next_if(|(earlier, _)| *earlier < position) {
                table.set(gone, None);
            }
            if old.next_if(|(same, _)| *same == position).is_none_or(|(_, old)| *old != row) {
                table.set(position, Some(row));
            }
        }
        old.for_each(|(gone, _)| table.set(gone, None));
        table
    }
}

/// Each key whose value differs, with the new one. This skips what the two maps share.
pub(crate) fn changes<'a, K: Ord + Clone, V: PartialEq + Clone>(
    old: &'a OrdMap<K, V>,
    new: &'a OrdMap<K, V>,
) -> impl Iterator<Item = (K, Option<V>)> {
    old.diff(new).map(|item| match item {
        DiffItem::Add(key, value) | DiffItem::Update { new: (key, value), .. } => {
            (key.clone(), Some(value.clone()))
        }
        DiffItem::Remove(key, _) => (key.clone(), None),
    })
}

impl<T: Row> Default for Table<T> {
    fn default() -> Self {
        Self { rows: OrdMap::new(), positions: OrdMap::new() }
    }
}

/// Only the rows and their order count, since a list that is read back has other positions.
impl<T: Row> PartialEq for Table<T> {
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && (self.rows == other.rows || self.rows.values().eq(other.rows.values()))
    }
}

impl<T: Row> Eq for Table<T> {}

impl<T: Row + fmt::Debug> fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl<T: Row> FromIterator<T> for Table<T> {
    fn from_iter<I: IntoIterator<Item = T>>(rows: I) -> Self {
        let mut table = Self::default();
        rows.into_iter().for_each(|row| table.insert(row));
        table
    }
}

impl<T: Row + Serialize> Serialize for Table<T> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.iter())
    }
}

impl<'a, T: Row + Deserialize<'a>> Deserialize<'a> for Table<T> {
    fn deserialize<D: Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        Vec::deserialize(input).map(Self::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    impl Row for (u16, u8) {
        type Key = u16;

        fn primary_key(&self) -> u16 {
            self.0
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn it_acts_as_a_list_and_an_old_copy_can_catch_up(
            len in 0..2000u16, steps in prop::collection::vec((0..3u8, 0..2000u16, 0..2000u16, any::<u8>()), 0..40),
        ) {
            let mut list: Vec<_> = (0..len).map(|key| (key, 0)).collect();
            let old: Table<_> = list.iter().copied().collect();
            let mut table = old.clone();
            for (kind, key, other, value) in steps {
                if kind == 0 {
                    table.remove(&key);
                    list.retain(|row| row.0 != key);
                    continue;
                }
                let replaced = if kind == 1 { key } else { other };
                table.insert_for(&replaced, (key, value));
                list.retain(|row| row.0 != key || key == replaced);
                match list.iter_mut().find(|row| row.0 == replaced) {
                    Some(row) => *row = (key, value),
                    None => list.push((key, value)),
                }
            }
            let mut changed = old.clone();
            changed.apply(table.changes_since(&old));
            let rebuilt = old.with_rows(table.rows().map(|(position, row)| (position, row.clone())));
            for copy in [&table, &changed, &rebuilt] {
                prop_assert!(copy.iter().eq(&list) && copy.positions.len() == list.len());
                prop_assert!(list.iter().all(|row| copy.get(&row.0) == Some(row)));
            }
        }
    }
}
