//! Versions of the specification.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Version(u32, u32, u32);

impl Version {
    pub(crate) const OLDEST: Self = Self(0, 1, 0);
    /// Brings chains, and results with `ips`.
    pub(crate) const V0_3: Self = Self(0, 3, 0);
    /// Brings CHECK, and `prevResult` on DEL.
    pub(crate) const V0_4: Self = Self(0, 4, 0);
    /// Drops `version` from each address.
    pub(crate) const V1_0: Self = Self(1, 0, 0);
    /// Brings GC and STATUS.
    pub(crate) const V1_1: Self = Self(1, 1, 0);
    pub(crate) const SUPPORTED: [Self; 7] =
        [Self::OLDEST, Self(0, 2, 0), Self::V0_3, Self(0, 3, 1), Self::V0_4, Self::V1_0, Self::V1_1];

    /// `None` for one that we do not speak.
    pub(crate) fn supported(text: &str) -> Option<Self> {
        Self::SUPPORTED.into_iter().find(|version| version.to_string() == text)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}.{}", self.0, self.1, self.2)
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::supported(&text).ok_or_else(|| format!("unknown CNI version {text:?}"))
    }
}
