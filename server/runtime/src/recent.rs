use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A few shared values that are found by a test and not by a key. The least recently used goes first.
pub(crate) struct Recent<T> {
    capacity: usize,
    /// The most recently used is last.
    items: Mutex<Vec<Arc<T>>>,
}

impl<T> Recent<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        let items = Mutex::default();
        Self { capacity, items }
    }

    /// The first answer that `test` gives, with the item that gave it.
    pub(crate) fn find<R>(&self, test: impl Fn(&T) -> Option<R>) -> Option<(Arc<T>, R)> {
        let mut items = self.lock();
        let mut newest_first = items.iter().enumerate().rev();
        let (position, answer) = newest_first.find_map(|(i, item)| Some((i, test(item)?)))?;
        let item = items[position].clone();
        items[position..].rotate_left(1);
        Some((item, answer))
    }

    pub(crate) fn insert(&self, item: T) -> Arc<T> {
        let item = Arc::new(item);
        let mut items = self.lock();
        items.push(item.clone());
        let evicted = (items.len() > self.capacity).then(|| items.remove(0));

        // Freeing weights takes a while, and requests wait for this lock.
        drop(items);
        drop(evicted);
        item
    }

    pub(crate) fn remove_oldest(&self) -> Option<Arc<T>> {
        let mut items = self.lock();
        (!items.is_empty()).then(|| items.remove(0))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<T>>> {
        self.items.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_item_that_was_found_outlasts_one_that_was_not() {
        let recent = Recent::new(2);
        let has = |wanted| {
            recent
                .find(|&item| (item == wanted).then_some(()))
                .is_some()
        };
        recent.insert(1);
        recent.insert(2);
        assert!(has(1));

        recent.insert(3);
        assert_eq!([1, 2, 3].map(has), [true, false, true]);
    }
}
