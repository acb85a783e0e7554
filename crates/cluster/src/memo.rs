//! What has been worked out from a watched object, for as long as that version of it is around.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

/// A watch replaces an object that changes, so its address stands for its content. The weak
/// reference keeps that address from being used again.
pub struct Memo<K, V>(HashMap<usize, (Weak<K>, V)>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K, V> Memo<K, V> {
    pub fn get(&mut self, object: &Arc<K>, make: impl FnOnce(&K) -> V) -> &mut V {
        let entry = self.0.entry(Arc::as_ptr(object).addr());
        &mut entry.or_insert_with(|| (Arc::downgrade(object), make(object))).1
    }

    pub fn forget_the_gone(&mut self) {
        self.0.retain(|_, (object, _)| object.strong_count() > 0);
    }
}
