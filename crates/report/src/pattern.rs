//! Regular expressions that are part of the source.

use std::fmt::Debug;
use std::str::FromStr;

/// The value of a `static NAME: LazyLock<Regex>`.
macro_rules! pattern {
    ($source:literal) => {
        std::sync::LazyLock::new(|| $crate::pattern::compile($source))
    };
}
pub(crate) use pattern;

#[expect(clippy::expect_used, reason = "the patterns are literals, and the tests use every one")]
pub(crate) fn compile<Regex: FromStr<Err: Debug>>(source: &'static str) -> Regex {
    source.parse::<Regex>().expect("a valid pattern")
}

/// The same for a pattern that runs over whole logs, where the `regex` crate is many times as fast, though
/// slower to compile. It knows ASCII alone, and ignores case.
macro_rules! scanner {
    ($source:expr) => {
        std::sync::LazyLock::new(|| $crate::pattern::compile(concat!("(?i-u)", $source)))
    };
}
pub(crate) use scanner;
