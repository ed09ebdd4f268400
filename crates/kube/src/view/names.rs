//! One copy of each thing that many objects share.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use podwire_model::NamedPort;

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

/// Written `key=value,key=value`: a label can hold neither sign.
#[derive(Clone, PartialEq)]
pub(crate) struct Labels(Arc<str>);

impl Labels {
    pub(crate) fn to_map(&self) -> BTreeMap<String, String> {
        let pairs = self.0.split(',').filter_map(|pair| pair.split_once('='));
        pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }
}

#[derive(Default)]
pub(crate) struct Names {
    texts: HashSet<Arc<str>>,
    ports: HashSet<Arc<Vec<NamedPort>>>,
    owners: HashSet<Arc<Owner>>,
    services: HashSet<Arc<Service>>,
}

impl Names {
    pub(crate) fn text(&mut self, text: &str) -> Arc<str> {
        intern(&mut self.texts, text)
    }

    pub(crate) fn labels(&mut self, labels: Option<&BTreeMap<String, String>>) -> Labels {
        let pairs = labels.into_iter().flatten().flat_map(|(key, value)| [key, "=", value, ","]);
        Labels(self.text(&pairs.collect::<String>()))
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
        self.ports.retain(is_used);
        self.owners.retain(is_used);
        self.services.retain(is_used);
        self.texts.retain(is_used);
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        self.texts.len() + self.ports.len() + self.owners.len() + self.services.len()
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
