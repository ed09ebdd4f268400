//! Distinct counts that can be merged, in bounded memory.
//!
//! A sketch is the set of its values' fingerprints. When all the sketches of a query together are too large, the
//! largest keep only the fingerprints that begin with some zero bits, and scale their counts up.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::{Field, FieldValue, GroupId};
use crate::named_enum;

named_enum! {
    /// What a total can count the different values of.
    Distinct, "peers or ports" {
        Peers = "peers",
        Ports = "ports",
    }
}

impl Distinct {
    /// Of all the groups of a query together. Some 10 MB.
    pub const MAX_EXACT: usize = 500_000;

    pub fn field(self) -> Field {
        match self {
            Self::Peers => Field::Peer,
            Self::Ports => Field::Port,
        }
    }
}

impl FieldValue {
    /// The same on every node.
    pub fn fingerprint(&self) -> u64 {
        match self {
            Self::Number(number) => SipHasher13::new().hash(&number.to_le_bytes()),
            Self::Text(text) => SipHasher13::new().hash(text.as_bytes()),
        }
    }
}

/// The different values that one group has in one field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "(u8, String)", into = "(u8, String)")]
pub struct Sketch {
    /// How many bits a fingerprint must begin with that are zero.
    zeros: u8,
    fingerprints: HashSet<u64>,
    /// What ClickHouse has counted itself. It never travels.
    counted: u64,
}

impl Sketch {
    const MAX_ZEROS: u8 = 32;

    pub(super) fn counted(counted: u64) -> Self {
        Self { counted, ..Self::default() }
    }

    pub(super) fn count(&self) -> u64 {
        // One that was thinned out to nothing did have some.
        let held = self.fingerprints.len().max(self.is_estimate().into()) as u64;
        self.counted.saturating_add(held << self.zeros)
    }

    pub(super) fn is_estimate(&self) -> bool {
        self.zeros > 0
    }

    fn insert(&mut self, fingerprint: u64) -> bool {
        fingerprint.leading_zeros() >= self.zeros.into() && self.fingerprints.insert(fingerprint)
    }

    /// Returns how many fingerprints that frees.
    fn thin(&mut self, zeros: u8) -> usize {
        let before = self.fingerprints.len();
        if zeros > self.zeros {
            self.zeros = zeros.min(Self::MAX_ZEROS);
            self.fingerprints.retain(|fingerprint| fingerprint.leading_zeros() >= zeros.into());
            self.fingerprints.shrink_to_fit();
        }
        before - self.fingerprints.len()
    }
}

impl From<Sketch> for (u8, String) {
    fn from(sketch: Sketch) -> Self {
        (
            sketch.zeros,
            BASE64.encode(Vec::from_iter(sketch.fingerprints.iter().flat_map(|it| it.to_le_bytes()))),
        )
    }
}

impl TryFrom<(u8, String)> for Sketch {
    type Error = base64::DecodeError;

    fn try_from((zeros, text): (u8, String)) -> Result<Self, Self::Error> {
        let fingerprints =
            BASE64.decode(text)?.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Ok(Self { zeros: zeros.min(Self::MAX_ZEROS), fingerprints, counted: 0 })
    }
}

#[derive(Debug, Default)]
pub(super) struct Sketches {
    all: HashMap<(GroupId, Distinct), Sketch>,
    held: usize,
}

impl Sketches {
    pub(super) fn note(&mut self, group: GroupId, which: Distinct, fingerprint: u64) {
        if group != GroupId::OVERFLOW && self.all.entry((group, which)).or_default().insert(fingerprint) {
            self.held += 1;
            self.make_room();
        }
    }

    pub(super) fn merge(&mut self, group: GroupId, which: Distinct, other: Sketch) {
        let ours = self.all.entry((group, which)).or_default();
        ours.counted = ours.counted.saturating_add(other.counted);
        self.held -= ours.thin(other.zeros);
        other.fingerprints.into_iter().for_each(|fingerprint| self.note(group, which, fingerprint));
    }

    pub(super) fn count(&self, group: GroupId, which: Distinct) -> u64 {
        self.all.get(&(group, which)).map_or(0, Sketch::count)
    }

    pub(super) fn take(&mut self, group: GroupId, which: Distinct) -> Sketch {
        self.all.remove(&(group, which)).unwrap_or_default()
    }

    /// Frees a quarter at a time, so that it is seldom needed.
    fn make_room(&mut self) {
        if self.held <= Distinct::MAX_EXACT {
            return;
        }
        while self.held > Distinct::MAX_EXACT / 4 * 3 {
            let largest = self.all.values().map(|it| it.fingerprints.len()).max().unwrap_or(0);
            let large = self.all.values_mut().filter(|it| it.fingerprints.len() > largest / 2);
            // Fingerprints that were made to begin with zeros cannot be thinned, and go.
            self.held -= large
                .map(|it| it.thin(if it.zeros < Sketch::MAX_ZEROS { it.zeros + 1 } else { u8::MAX }))
                .sum::<usize>();
        }
    }
}
