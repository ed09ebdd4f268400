//! Names as text that fits.

use std::borrow::Cow;

pub(crate) use podwire_model::text::escape;
use unicode_width::UnicodeWidthStr;

/// Cuts the middle out, since the pods of one workload differ at their ends.
pub(crate) fn shorten(text: &str, width: usize) -> Cow<'_, str> {
    if text.width() <= width {
        return text.into();
    }
    let cuts = || text.char_indices().map(|(at, _)| at);
    let tail = cuts().rev().map(|at| &text[at..]).take_while(|tail| tail.width() <= width * 2 / 5).last();
    let tail = tail.unwrap_or_default();
    let head = cuts().map(|at| &text[..at]).take_while(|head| head.width() + tail.width() < width).last();
    format!("{}…{tail}", head.unwrap_or_default()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shortening_goes_by_display_width() {
        assert_eq!(shorten("shop/cart-7d9f8b6c5-x2k4p", 16), "shop/cart…-x2k4p");
        for width in 1..20 {
            assert!(shorten("日本語のプロセス名です", width).width() <= width);
        }
    }
}
