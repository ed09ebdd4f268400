//! Standard output, for data, and standard error, for all else. Every name passes through `text`.

pub(crate) mod layout;
pub(crate) mod log;
pub(crate) mod progress;
pub(crate) mod records;
mod reply;
mod table;
pub(crate) mod text;

use std::io::{self, BufWriter, ErrorKind, IsTerminal, StdoutLock, Write};

use podwire_model::text::{escape_json, is_plain, push_csv_cell};
use podwire_model::{Record, Renderer, Total, TotalColumns};
pub(crate) use podwire_report::messages::describe_scope;
use rustix::event::{PollFd, PollFlags, Timespec};

pub(crate) use self::layout::{Column, Need};
pub(crate) use self::reply::Reply;
pub(crate) use self::table::{Cell, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Table,
    Json,
    Csv,
}

/// What standard output can show.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Screen {
    /// None in a pipe, where nothing is cut or wrapped.
    width: Option<usize>,
    colour: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Style {
    #[default]
    Plain,
    Bold,
    Good,
    Doubtful,
    Bad,
}

impl Screen {
    pub(crate) fn detect() -> Self {
        if !io::stdout().is_terminal() {
            return Self::default();
        }
        let variable = |name| std::env::var(name).unwrap_or_default();
        let columns = rustix::termios::tcgetwinsize(io::stdout()).map_or(0, |size| size.ws_col);
        Self {
            width: Some(if columns == 0 { 80 } else { columns.into() }),
            colour: variable("NO_COLOR").is_empty() && variable("TERM") != "dumb",
        }
    }

    pub(crate) fn has_colour(self) -> bool {
        self.colour
    }

    fn paint(self, style: Style, text: &str) -> String {
        let code = match style {
            Style::Bold if self.colour => 1,
            Style::Bad if self.colour => 31,
            Style::Good if self.colour => 32,
            Style::Doubtful if self.colour => 33,
            _ => return text.to_owned(),
        };
        format!("\x1b[{code}m{text}\x1b[0m")
    }
}

/// Buffered standard output, whose errors say what failed.
pub(crate) struct Stdout(BufWriter<StdoutLock<'static>>);

impl Stdout {
    pub(crate) fn new() -> Self {
        Self(BufWriter::with_capacity(64 * 1024, io::stdout().lock()))
    }

    pub(crate) fn json(&mut self, value: &impl serde::Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        self.lines(&line)
    }

    pub(crate) fn csv(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> io::Result<()> {
        self.row(CsvRow::default().cells(cells))
    }

    pub(crate) fn row(&mut self, CsvRow(mut line): CsvRow) -> io::Result<()> {
        line.pop();
        line.push(b'\n');
        self.write_all(&line)
    }

    /// Whole lines of JSON, or of CSV whose cells have been escaped.
    pub(crate) fn lines(&mut self, lines: &[u8]) -> io::Result<()> {
        if is_plain(lines) {
            return self.write_all(lines);
        }
        String::from_utf8_lossy(lines)
            .split_terminator('\n')
            .try_for_each(|line| writeln!(self, "{}", escape_json(line)))
    }

    /// Notices a closed pipe while there is nothing to write, as in `flows -f | head -1`.
    pub(crate) fn check_reader(&self) -> io::Result<()> {
        let mut polled = [PollFd::new(self.0.get_ref(), PollFlags::empty())];
        let ready = rustix::event::poll(&mut polled, Some(&Timespec::default())).is_ok();
        let closed = ready && polled[0].revents().intersects(PollFlags::ERR | PollFlags::HUP);
        if closed { Err(ErrorKind::BrokenPipe.into()) } else { Ok(()) }
    }
}

/// Cells of CSV, each with a comma after it.
#[derive(Clone, Default)]
pub(crate) struct CsvRow(Vec<u8>);

impl CsvRow {
    pub(crate) fn cells(mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        for cell in cells {
            push_csv_cell(&mut self.0, cell.as_ref());
            self.0.push(b',');
        }
        self
    }

    pub(crate) fn total(mut self, columns: &TotalColumns, total: &Total) -> Self {
        columns.write_csv(total, &mut self.0);
        self.0.push(b',');
        self
    }

    pub(crate) fn record(mut self, renderer: &mut Renderer, record: &Record) -> Self {
        renderer.write(record, &mut self.0);
        self.0.push(b',');
        self
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        progress::make_way_for_data();
        self.0.write(bytes).map_err(name_stdout)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map_err(name_stdout)
    }
}

fn name_stdout(cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("cannot write to standard output: {cause}"))
}

/// Prints the whole of a short answer. A closed pipe must not change the exit status that goes with it.
pub(crate) fn print(write: impl FnOnce(&mut Stdout) -> io::Result<()>) -> io::Result<()> {
    let mut out = Stdout::new();
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub(crate) fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

/// One line on standard error. If that fails there is nowhere left to say so.
pub(crate) fn note(message: &str) {
    progress::clear();
    let _ = io::stderr().write_all(format!("podwire: {}\n", text::escape(message)).as_bytes());
}

pub(crate) fn describe_gap(gap: &podwire_model::Gap) -> String {
    format!("{}: {}", crate::time::span(gap.from, gap.to), gap.reason)
}

/// A CSV cell: empty where the value is unknown.
pub(crate) fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}
