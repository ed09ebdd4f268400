//! The vocabulary of podwire: addresses, owners, records, filters and gaps, and the rules for a
//! verdict and for counting each byte once. Nothing here does I/O.
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

mod clock;
mod cluster;
mod column;
mod filter;
mod gap;
mod group;
mod health;
mod labels;
mod locality;
pub mod nat;
mod net;
mod order;
mod owner;
mod profile;
mod query;
mod range;
mod reach;
mod record;
mod render;
mod scope;
mod selector;
mod share;
pub mod sockets;
mod status;
pub mod survey;
pub mod text;
mod time;
mod whois;

pub use clock::Clock;
pub use cluster::{FarEnd, Finding, Findings, Lookups, Relabelled};
pub use column::{Cardinality, Column, Merge, Type, Value};
pub use filter::{Attribute, Clause, Condition, Filter, Side, Test};
pub use gap::Gap;
pub use group::{
    Distinct, Field, FieldValue, GroupBy, GroupHealth, GroupId, Grouping, Histogram, Measure, Meter, Sketch,
    Step, Sum, Total, TotalColumns, Totals, Vitals,
};
pub use health::{DnsError, EndedBy, Micros, Signs, is_a_resolvers_port};
pub use labels::Labels;
pub use locality::{AddressClass, Locality, PRIVATE_RANGES};
pub use net::{Endpoint, Proto, Tuple};
pub use order::{Basis, Order, Rank, Ranking, RecordOrder};
pub use owner::{Identity, Kind, NamedPort, Party, Program};
pub use profile::{PASSING_LABELS, PeerNetwork, Profile};
pub use query::{Query, QueryError, Term};
pub use range::{NamedRange, Ranges};
pub use reach::{Call, Holders, Listener, Reach, Sighting, Unplaced};
pub use record::{Change, Counts, Direction, FlowId, Interval, Outcome, Record, Unfinished};
pub use render::{Renderer, Syntax};
pub use scope::Scope;
pub use selector::{LabelTest, Selector, is_label_key, is_label_value};
pub use share::{Counted, Share};
pub use status::{ClusterStatus, ExportStatus, Health, Losses, SourceStatus, Status};
pub use time::{Timestamp, Window};
pub use whois::{
    Answer, Doubt, Fit, Holder, Inquiry, Match, Matches, OwnerKey, PublicAddress, Question, Reading, Tenure,
    Verdict, When,
};

/// The record's columns as each export shows them.
pub mod export {
    pub use crate::column::{Cell, Export, Field, PartyField, Role};
}

/// Text that is not in the form that its place needs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct ParseError {
    text: String,
    expected: &'static str,
}

impl ParseError {
    /// `expected` completes "… is not …", and shows the right form.
    pub fn new(text: &str, expected: &'static str) -> Self {
        Self { text: text.chars().take(80).collect(), expected }
    }
}

/// Gives a type the JSON form of its `Display` and `FromStr`.
macro_rules! serde_as_text {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use serde_as_text;

/// Defines an enum whose variants each have one name, in JSON and in text alike.
macro_rules! named_enum {
    ($(#[$doc:meta])* $type:ident, $expected:literal { $($(#[$about:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $type { $($(#[$about])* $variant,)+ }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::ParseError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let found = Self::ALL.iter().find(|each| each.name().eq_ignore_ascii_case(text.trim()));
                found.copied().ok_or_else(|| $crate::ParseError::new(text, $expected))
            }
        }

        $crate::serde_as_text!($type);
    };
}
pub(crate) use named_enum;

fn is_false(value: &bool) -> bool {
    !value
}
