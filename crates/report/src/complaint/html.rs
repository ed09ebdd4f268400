//! The text of a mail that comes only as HTML.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::label::has;
use crate::pattern::scanner;

static PAGE: LazyLock<Regex> = scanner!(r"^\s*<(?:!doctype html|html)");
static MARKUP: LazyLock<Regex> = scanner!(r"</?[a-z!][^<>]*>|&#?\w{1,8};|\n");

pub(super) fn is_page(text: &str) -> bool {
    PAGE.is_match(text.as_bytes())
}

/// A table's row becomes a line, and so does each line of `<pre>`.
pub(super) fn text(html: &str) -> String {
    let (mut text, mut from, mut is_preformatted, mut is_hidden) = (String::new(), 0, false, false);
    for found in MARKUP.find_iter(html.as_bytes()) {
        if !is_hidden {
            text += &html[from..found.start()];
        }
        from = found.end();
        let markup = &html[found.range()];
        let name =
            markup.split(|c: char| !c.is_ascii_alphanumeric()).find(|it| !it.is_empty()).unwrap_or_default();
        let is_end = markup.starts_with("</");
        match markup {
            "\n" => text.push(if is_preformatted { '\n' } else { ' ' }),
            _ if markup.starts_with('&') => {
                text += &quick_xml::escape::unescape(markup).unwrap_or(" ".into())
            }
            _ if has("style script title", name) => is_hidden = !is_end,
            _ if has("p pre table blockquote h1 h2 h3 h4", name) => {
                is_preformatted = has("pre", name) && !is_end;
                text += "\n\n";
            }
            _ if has("br", name) || is_end && has("tr div li", name) => text.push('\n'),
            _ if has("div", name) && !text.ends_with('\n') => text.push('\n'),
            _ if is_end && has("td th", name) => text.push('\t'),
            _ => {}
        }
    }
    text + &html[from..]
}
