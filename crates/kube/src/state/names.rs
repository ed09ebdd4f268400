//! One copy of each thing that many objects share.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use podwire_model::{Labels, NamedPort};

use super::facts::{Owner, Service};

/// Stands for an object's UID, in less than half the room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Uid([u64; 2]);

impl Uid {
    pub(crate) fn of(text: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write(text.as_bytes());
        let first = hasher.finish();
        hasher.write_u8(0);
        Self([first, hasher.finish()])
    }
}

#[derive(Default)]
pub(crate) struct Names {
    texts: HashSet<Arc<str>>,
    labels: HashSet<Labels>,
    ports: HashSet<Arc<Vec<NamedPort>>>,
    owners: HashSet<Arc<Owner>>,
    services: HashSet<Arc<Service>>,
}

impl Names {
    pub(crate) fn text(&mut self, text: &str) -> Arc<str> {
        intern(&mut self.texts, text)
    }

    pub(crate) fn labels(&mut self, labels: Option<&BTreeMap<String, String>>) -> Labels {
        let labels: Labels = labels.into_iter().flatten().collect();
        self.labels.get(&labels).cloned().unwrap_or_else(|| {
            self.labels.insert(labels.clone());
            labels
        })
    }

    pub(crate) fn ports(&mut self, ports: Vec<NamedPort>) -> Arc<Vec<NamedPort>> {
        intern(&mut self.ports, ports)
    }

    pub(crate) fn owner(&mut self, owner: Owner) -> Arc<Owner> {
        intern(&mut self.owners, owner)
    }

    pub(crate) fn service(&mut self, service: Service) -> Arc<Service> {
        intern(&mut self.services, service)
    }

    /// Drops what no fact uses any more.
    pub(crate) fn sweep(&mut self) {
        self.labels.retain(Labels::is_shared);
        self.ports.retain(is_used);
        self.owners.retain(is_used);
        self.services.retain(is_used);
        self.texts.retain(is_used);
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.texts.len() + self.labels.len() + self.ports.len() + self.owners.len() + self.services.len()
    }
}

fn intern<T: Hash + Eq + ?Sized>(pool: &mut HashSet<Arc<T>>, value: impl Borrow<T> + Into<Arc<T>>) -> Arc<T> {
    if let Some(known) = pool.get(value.borrow()) {
        return known.clone();
    }
    let new = value.into();
    pool.insert(new.clone());
    new
}

fn is_used<T: ?Sized>(value: &Arc<T>) -> bool {
    Arc::strong_count(value) > 1
}
