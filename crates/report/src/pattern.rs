//! Regular expressions that are part of the source.

use regex_lite::Regex;

/// The value of a `static NAME: LazyLock<Regex>`.
macro_rules! pattern {
    ($source:literal) => {
        std::sync::LazyLock::new(|| $crate::pattern::compile($source))
    };
}
pub(crate) use pattern;

#[expect(clippy::expect_used, reason = "the patterns are literals, and the tests use every one")]
pub(crate) fn compile(source: &'static str) -> Regex {
    Regex::new(source).expect("a valid pattern")
}
