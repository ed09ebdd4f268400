//! The screen. Nothing is told by colour alone, and every name passes through `text`.

mod table;

use clap::ValueEnum;
use podwire_api::SourceKind;
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Wrap};

use self::table::{Table, per_second, size};
use super::feed::{Reading, State};
use super::meter::Traffic;
use super::view::{Navigation, Tables};
use crate::args::{TopBy, TopSort};
use crate::output::records::owner_name;
use crate::output::{describe_scope, or_empty, text};
use crate::{time, units};

const HELP: &str = "\
1 to 5, Tab     rows by workload, pod, process, peer or DNS name
s               sort by bytes (b), or by new connections (c)
Up, Down        choose a row; also j, k, PgUp, PgDn, Home and End
Enter, Esc      open a row: whom it talks with, then the connections; go back
/               filter by words of a name, and by conditions named as the
                flags are: to-port=5432 not-namespace=kube-system
Space           pause
q               quit

The first screen counts each byte once: at its sender, or at its receiver if
no agent watches the sender. So a database has the bytes of its replies, and
its clients have the new connections. An opened row counts both directions.

[name] is a process, and a name with ? is not confirmed by the runtime.";

pub(super) struct Scene<'a> {
    pub(super) view: &'a Navigation,
    pub(super) tables: Tables,
    pub(super) reading: &'a Reading,
    pub(super) source: SourceKind,
    pub(super) has_colour: bool,
}

impl Scene<'_> {
    pub(super) fn draw(&self, frame: &mut Frame) {
        let (notes, details) = (self.notes(), self.details());
        let lines = |count: usize| Constraint::Length(count as u16);
        let heights = [
            lines(1),
            lines(1),
            lines(notes.len().max(1)),
            Constraint::Fill(1),
            lines(details.len()),
            lines(1),
        ];
        let [title, place, noted, body, detailed, footer] = Layout::vertical(heights).areas(frame.area());
        two_sided(frame, title, self.title(), self.totals());
        two_sided(frame, place, self.place(place.width.into()), self.order());
        frame.render_widget(Paragraph::new(notes), noted);
        self.body(frame, body);
        frame.render_widget(Paragraph::new(details), detailed);
        self.footer(frame, footer);
    }

    fn tint(&self, colour: Color) -> Style {
        if self.has_colour { Style::new().fg(colour) } else { Style::new() }
    }

    fn title(&self) -> Line<'static> {
        let period = match &self.reading.state {
            State::Live => format!("live, last {}s", self.reading.meter.span().as_secs()),
            State::Past(window) => {
                format!("{} to {}", time::in_brief(window.since), time::in_brief(window.until))
            }
            State::Asking => "asking".to_owned(),
            State::Failed(_) => "no answer".to_owned(),
        };
        let paused = if self.view.is_paused { " PAUSED ".reversed() } else { Span::default() };
        Line::from(vec![" podwire top".bold(), format!("  {}, {period}  ", self.source).into(), paused])
    }

    fn totals(&self) -> Line<'static> {
        if self.view.path.len() > 1 {
            return format!("{} listed ", self.tables.rows.len()).into();
        }
        let mut sum = Traffic::default();
        self.tables.rows.iter().for_each(|row| sum += row.rate);
        Line::from(vec![
            size(sum.bytes()).bold(),
            "/s  ".into(),
            per_second(sum.opened).bold(),
            " new/s ".into(),
        ])
    }

    fn place(&self, width: usize) -> Line<'static> {
        let opened = self.view.opened();
        if !opened.is_empty() {
            let path = opened.join(" > ").replace("to   ", "to ");
            let path = format!(" {}", text::shorten(&text::escape(&path), width.saturating_sub(2)));
            return Line::styled(path, self.tint(Color::Cyan).bold());
        }
        let tab = |(number, by): (usize, &TopBy)| match *by == self.view.by {
            true => Span::styled(format!("[{number} {}]", name(*by)), self.tint(Color::Cyan).bold()),
            false => Span::raw(format!(" {number} {} ", name(*by))),
        };
        Line::from_iter([Span::raw(" ")].into_iter().chain((1..).zip(TopBy::value_variants()).map(tab)))
    }

    fn order(&self) -> Line<'static> {
        let is_by_bytes = self.view.sort == TopSort::Bytes || self.view.path.len() > 1;
        Line::from(vec!["by ".into(), if is_by_bytes { "bytes " } else { "new connections " }.bold()])
    }

    fn notes(&self) -> Vec<Line<'static>> {
        let filter = self.view.filter();
        let parts: Vec<_> =
            filter.conditions().map(ToString::to_string).chain(self.view.level.words.clone()).collect();
        let crowded = "(others) has peers too many to tell apart, which a filter shows, or evicted records";
        let notes = [
            ((!parts.is_empty()).then(|| format!("filter: {}", parts.join(" "))), Color::Reset),
            (self.reading.meter.namespaces.as_ref().map(describe_scope), Color::Reset),
            (self.reading.absences().map(|absent| format!("! {absent}")), Color::Yellow),
            (self.reading.gap.as_ref().map(|gap| format!("! {gap}")), Color::Yellow),
            (self.reading.meter.is_crowded().then(|| format!("! {crowded}")), Color::Yellow),
            (self.view.mistake.as_ref().map(|mistake| format!("! {mistake}")), Color::Red),
        ];
        let line = |(note, colour): (Option<String>, _)| {
            Some(Line::styled(format!(" {}", text::escape(&note?)), self.tint(colour)))
        };
        notes.into_iter().filter_map(line).collect()
    }

    fn body(&self, frame: &mut Frame, area: Rect) {
        if let Some(message) = self.message() {
            let inner = area.inner(ratatui::layout::Margin::new(1, 1));
            return frame.render_widget(Paragraph::new(message).wrap(Wrap { trim: false }), inner);
        }
        let Tables { rows, selected, preview } = &self.tables;
        let title = if self.view.path.is_empty() {
            name(self.view.by).to_uppercase()
        } else {
            "TALKS WITH".to_owned()
        };
        let table =
            Table { rows, selected: Some(*selected), title: &title, sort: self.view.sort, scene: self };
        let Some(preview) = preview else { return table.draw(frame, area) };
        let height = (rows.len() + 1).min(usize::from(area.height / 2)) as u16;
        let [above, below] =
            Layout::vertical([Constraint::Length(height), Constraint::Fill(1)]).spacing(1).areas(area);
        table.draw(frame, above);
        Table { rows: preview, selected: None, ..table }.draw(frame, below);
    }

    /// What stands in the place of the table.
    fn message(&self) -> Option<String> {
        let is_filtered = self.view.filter() != Default::default() || !self.view.level.words.is_empty();
        let what = match self.view.by {
            _ if is_filtered || self.view.typing.is_some() => "No traffic matches the filter",
            TopBy::Dns => "No traffic has a DNS name",
            _ => "No traffic",
        };
        Some(match &self.reading.state {
            _ if self.view.shows_help => HELP.to_owned(),
            _ if !self.tables.rows.is_empty() => return None,
            State::Failed(cause) => format!("{}\n\nTrying again.", text::escape(cause)),
            State::Asking => "Reading…".to_owned(),
            State::Live if self.reading.meter.span().as_secs() < 3 => "Listening…".to_owned(),
            State::Live => format!("{what} right now."),
            State::Past(_) => format!("{what} in that time. --since and --until choose another."),
        })
    }

    /// What the columns have no room for, of the selected connection.
    fn details(&self) -> Vec<Line<'static>> {
        let selected = self.tables.rows.get(self.tables.selected).filter(|_| !self.view.shows_help);
        let Some(record) = selected.and_then(|row| row.record.as_ref()) else { return Vec::new() };
        let labelled =
            |label, value: String| if value.is_empty() { value } else { format!("{label} {value}  ") };
        let lines = [
            String::new(),
            format!("{}  ", owner_name(record))
                + &labelled("process", or_empty(record.owner.process.as_ref()))
                + &labelled("pid", or_empty(record.owner.pid))
                + &labelled("node", record.node.to_string()),
            format!("{} {}  ", record.proto, record.local)
                + &labelled("seen as", or_empty(record.outside))
                + &labelled("age", units::duration(record.end.unwrap_or_else(time::now).since(record.start))),
            labelled("peer", or_empty(record.peer.full_name()))
                + &labelled("at", record.true_remote().to_string())
                + &labelled("as", or_empty(record.dns.as_ref())),
        ];
        lines.iter().map(|line| Line::raw(format!(" {}", text::escape(line)))).collect()
    }

    fn footer(&self, frame: &mut Frame, area: Rect) {
        if let Some(typed) = &self.view.typing {
            let room = usize::from(area.width).saturating_sub(3);
            let line = Line::raw(format!(" /{}", text::shorten(&text::escape(typed), room)));
            frame.set_cursor_position((area.x + line.width() as u16, area.y));
            return two_sided(frame, area, line, "a word, or as in to-port=5432 ".dim().into());
        }
        let depth = self.view.path.len();
        let keys = [
            (depth < 2).then_some(("Enter", if depth == 0 { "open" } else { "connections" })),
            Some(if depth == 0 { ("1-5", "rows") } else { ("Esc", "back") }),
            (depth < 2).then_some(("s", "sort")),
            Some(("/", "filter")),
            Some(("Space", "pause")),
            Some(("?", "help")),
            Some(("q", "quit")),
        ];
        let key = |(key, what)| {
            [Span::styled(format!(" {key}"), self.tint(Color::Cyan).bold()), format!(" {what} ").into()]
        };
        let count = self.tables.rows.len();
        let place = if count == 0 { String::new() } else { format!("{}/{count} ", self.tables.selected + 1) };
        two_sided(frame, area, Line::from_iter(keys.into_iter().flatten().flat_map(key)), place.into());
    }
}

/// The right side gives way.
fn two_sided(frame: &mut Frame, area: Rect, left: Line, right: Line) {
    if left.width() + right.width() <= area.width.into() {
        frame.render_widget(right.right_aligned(), area);
    }
    let width = area.width.min(left.width() as u16);
    frame.render_widget(left, Rect { width, ..area });
}

fn name(by: TopBy) -> &'static str {
    match by {
        TopBy::Workload => "workload",
        TopBy::Pod => "pod",
        TopBy::Process => "process",
        TopBy::Peer => "peer",
        TopBy::Dns => "dns",
    }
}
