//! A headline with labelled lines under it: the table form of `status` and `whois`.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::{Screen, Stdout, Style, text};

/// Two spaces, and room for the longest label.
const INDENT: usize = 14;

pub(crate) struct Reply<'a> {
    out: &'a mut Stdout,
    screen: Screen,
}

impl<'a> Reply<'a> {
    pub(crate) fn new(out: &'a mut Stdout) -> Self {
        Self { out, screen: Screen::detect() }
    }

    pub(crate) fn headline(&mut self, text: &str, style: Style) -> io::Result<()> {
        self.wrapped(text, 0, style)
    }

    pub(crate) fn line(&mut self, label: &str, text: &str) -> io::Result<()> {
        self.styled_line(label, text, Style::Plain)
    }

    pub(crate) fn styled_line(&mut self, label: &str, text: &str, style: Style) -> io::Result<()> {
        write!(self.out, "  {:1$} ", text::escape(label), INDENT - 3)?;
        self.wrapped(text, INDENT, style)
    }

    pub(crate) fn blank(&mut self) -> io::Result<()> {
        writeln!(self.out)
    }

    /// Breaks only at spaces, so that an address or a path stays in one piece.
    fn wrapped(&mut self, text: &str, indent: usize, style: Style) -> io::Result<()> {
        let room = self.screen.width.map_or(usize::MAX, |width| width.saturating_sub(indent));
        let mut line = String::new();
        for word in text::escape(text).split_inclusive(' ') {
            if !line.is_empty() && line.width() + word.trim_end().width() > room {
                write!(self.out, "{}\n{:indent$}", self.screen.paint(style, line.trim_end()), "")?;
                line.clear();
            }
            line.push_str(word);
        }
        writeln!(self.out, "{}", self.screen.paint(style, &line))
    }
}
