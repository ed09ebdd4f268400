//! Keeps names as text. Any process can choose its own, so none may steer a terminal or a spreadsheet.

use std::borrow::Cow;

/// For tables and standard error.
pub fn escape(text: &str) -> Cow<'_, str> {
    replace_unsafe(text, |c| c.escape_default().to_string())
}

/// For serialised JSON, which has escaped C0 already, and holds the rest only inside strings.
pub fn escape_json(text: &str) -> Cow<'_, str> {
    replace_unsafe(text, |c| format!("\\u{:04x}", u32::from(c)))
}

/// Appends a cell of CSV, in quotes if it needs them.
#[inline]
pub fn push_csv_cell(out: &mut Vec<u8>, text: &str) {
    let is_plain = |byte| matches!(byte, b'#'..=b'+' | b'-'..=b'~');
    if text.bytes().all(is_plain) && !text.starts_with(['=', '+', '-', '@']) {
        return out.extend_from_slice(text.as_bytes());
    }
    // A leading apostrophe makes a spreadsheet take a cell as text. Some also act on full-width signs.
    let is_formula = text.trim_start_matches(' ').starts_with(['\t', '\r'])
        || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let apostrophe = if is_formula { "'" } else { "" };
    let quote = if text.contains([',', '"']) { "\"" } else { "" };
    out.extend(format!("{quote}{apostrophe}{}{quote}", escape(text).replace('"', "\"\"")).bytes());
}

/// Whether it is all printable ASCII or line feeds, and so has nothing to escape.
pub fn is_plain(lines: &[u8]) -> bool {
    // With no early way out, the compiler tests many bytes at once.
    lines.iter().fold(true, |is_plain, byte| is_plain & (matches!(byte, b' '..=b'~') | (*byte == b'\n')))
}

fn replace_unsafe(text: &str, spell: fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars().map(|c| if is_unsafe(c) { spell(c) } else { c.to_string() }).collect()
}

/// C0, DEL and C1; the marks, overrides and isolates that reorder text; line breaks and blanks
/// that do not show.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cell(text: &str) -> String {
        let mut out = Vec::new();
        push_csv_cell(&mut out, text);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn only_what_can_steer_is_escaped() {
        assert_eq!(escape("a\x1b[2J\n\u{9b}\u{202e}é日'"), r"a\u{1b}[2J\n\u{9b}\u{202e}é日'");
    }

    #[test]
    fn formulas_become_text() {
        let cells = ["=1+1", "  @x", "-bash", "+1", "\tx", " \rx", "a=b", ""].map(cell);
        assert_eq!(cells, ["'=1+1", "'  @x", "'-bash", "'+1", r"'\tx", r"' \rx", "a=b", ""]);
    }

    #[test]
    fn a_comma_or_a_quote_stays_in_its_cell() {
        assert_eq!(["a,b", "=\"a\"", "a b"].map(cell), [r#""a,b""#, r#""'=""a""""#, "a b"]);
    }
}
