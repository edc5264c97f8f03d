//! A map that can go back to where a branch began, at a cost that grows only with what changed.

use std::collections::BTreeMap;

/// What some keys hold, or `None` where they hold nothing.
pub(crate) type Changes<K, V> = BTreeMap<K, Option<V>>;

pub(crate) struct Journaled<K, V> {
    now: BTreeMap<K, V>,
    /// For each branch that has begun, what the keys that it changed held before.
    before: Vec<Changes<K, V>>,
}

impl<K: Ord + Copy, V> Journaled<K, V> {
    pub(crate) fn new() -> Self {
        Self {
            now: BTreeMap::new(),
            before: Vec::new(),
        }
    }

    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        self.now.get(key)
    }

    pub(crate) fn last_before(&self, key: K) -> Option<(&K, &V)> {
        self.now.range(..key).next_back()
    }

    pub(crate) fn set(&mut self, key: K, value: Option<V>) {
        let old = self.replace(key, value);
        if let Some(before) = self.before.last_mut() {
            before.entry(key).or_insert(old);
        }
    }

    pub(crate) fn begin(&mut self) {
        self.before.push(Changes::new());
    }

    /// Undoes the innermost branch, and gives what it had left.
    pub(crate) fn rewind(&mut self) -> Changes<K, V> {
        let before = self.before.pop().unwrap_or_default().into_iter();
        (before.map(|(key, old)| (key, self.replace(key, old)))).collect()
    }

    fn replace(&mut self, key: K, value: Option<V>) -> Option<V> {
        match value {
            Some(value) => self.now.insert(key, value),
            None => self.now.remove(&key),
        }
    }
}
