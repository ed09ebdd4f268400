//! The number under which the other side files its complaint.

use std::sync::LazyLock;

use regex::Regex;

use super::scan::{Scan, addresses, times};
use crate::pattern::scanner;

static REFERENCE: LazyLock<Regex> = scanner!(concat!(
    r#"(?:\b(?:ticket|case|issue|incident|reference|ref|rid)(?:[-_ ]?(?:id|no\.?|number)|>\s*<id)?"#,
    r#"|\b(?:report|reportercase|notice|abuse)[-_ ]?(?:id|no\.?|number))[ \t":#>]+[a-z0-9][\w.@:+-]{2,80}"#,
    r"|\[[a-z ]+#\d{3,40}"
));

pub(super) fn find(text: &str) -> Option<String> {
    REFERENCE.find_iter(text).take(100).find_map(|found| {
        let (_, value) = found
            .as_str()
            .rsplit_once([' ', '\t', '"', '#', '>'])
            .or_else(|| found.as_str().split_once(':'))?;
        let value = value.trim_end_matches(['.', ':', '-']);
        let is_number = value.bytes().filter(u8::is_ascii_digit).count() >= 3
            && addresses::find(value).next().is_none()
            && times::find(value).iter().all(|stamp| stamp.is_unix);
        // In a log's line it may be the client's text, which must not get into our reply.
        let lead = text[..found.start()].rsplit('\n').next().unwrap_or_default();
        let is_logged =
            || !lead.trim_start().starts_with(['{', '<']) && (lead.len() > 1000 || Scan::of(lead).is_log);
        (is_number && !is_logged()).then(|| value.to_owned())
    })
}
