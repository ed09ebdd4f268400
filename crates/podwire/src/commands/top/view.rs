//! What the user has chosen to see, and what each key does to it.

use clap::ValueEnum;
use podwire_model::{Condition, Filter};
use ratatui::crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};

use super::meter::Meter;
use super::rows::{self, Row, Tally};
use crate::args::{TopBy, TopSort};

const PAGE: isize = 15;
const MAX_TYPED: usize = 200;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Action {
    Draw,
    Suspend,
    Quit,
}

/// What the screen needs of its source.
#[derive(Clone, PartialEq)]
pub(super) struct Subject {
    pub(super) filter: Filter,
    pub(super) by: TopBy,
    /// Once a group is open: its name, and its [`Row::narrowing`].
    pub(super) opened: Option<(String, Option<Condition>)>,
}

pub(super) struct Navigation {
    pub(super) by: TopBy,
    pub(super) sort: TopSort,
    /// The levels above the one on the screen: a group, and then one of its partners.
    pub(super) path: Vec<Level>,
    pub(super) level: Level,
    /// The filter's line, while it is being typed.
    pub(super) typing: Option<String>,
    pub(super) mistake: Option<String>,
    pub(super) is_paused: bool,
    pub(super) shows_help: bool,
    flags: Filter,
    typed: Vec<Condition>,
    /// The names of the rows as they were last drawn.
    shown: Vec<String>,
    /// That of the group that was selected then.
    narrowing: Option<Condition>,
}

#[derive(Default)]
pub(super) struct Level {
    /// With none, the first row is selected, whichever that is.
    pub(super) selected: Option<String>,
    /// What a row must mention.
    pub(super) words: Vec<String>,
}

pub(super) struct Tables {
    pub(super) rows: Vec<Row>,
    pub(super) selected: usize,
    /// The connections of the selected partner.
    pub(super) preview: Option<Vec<Row>>,
}

impl Navigation {
    pub(super) fn new(by: TopBy, sort: TopSort, flags: Filter) -> Self {
        Self {
            by,
            sort,
            path: Vec::new(),
            level: Level::default(),
            typing: None,
            mistake: None,
            is_paused: false,
            shows_help: false,
            flags,
            typed: Vec::new(),
            shown: Vec::new(),
            narrowing: None,
        }
    }

    /// A typed condition takes the place of the flag of its name.
    pub(super) fn filter(&self) -> Filter {
        self.flags.with(self.typed.clone())
    }

    pub(super) fn subject(&self) -> Subject {
        let opened = self.opened().first().map(|name| (name.to_string(), self.narrowing.clone()));
        Subject { filter: self.filter(), by: self.by, opened }
    }

    pub(super) fn opened(&self) -> Vec<&str> {
        self.path.iter().filter_map(|level| level.selected.as_deref()).collect()
    }

    pub(super) fn tables(&mut self, meter: &Meter) -> Tables {
        let (filter, opened) = (self.filter(), self.opened());
        let tally = Tally { meter, filter: &filter, by: self.by };
        let mut rows = match opened[..] {
            [] => tally.groups(),
            [group] => tally.partners(group),
            [group, partner, ..] => tally.connections(group, partner),
        };
        let words = self.typing.as_deref().map_or_else(|| self.level.words.clone(), words);
        rows.retain(|row| words.iter().all(|word| row.mentions(word)));
        rows::sort(&mut rows, self.sort);
        let selected =
            rows.iter().position(|row| Some(&row.name) == self.level.selected.as_ref()).unwrap_or(0);
        let mut preview = match (&opened[..], rows.get(selected)) {
            ([group], Some(partner)) => Some(tally.connections(group, &partner.name)),
            _ => None,
        };
        preview.iter_mut().for_each(|connections| rows::sort(connections, self.sort));
        if self.path.is_empty() {
            self.narrowing = rows.get(selected).and_then(|row| row.narrowing.clone());
        }
        self.shown = rows.iter().map(|row| row.name.clone()).collect();
        Tables { rows, selected, preview }
    }

    pub(super) fn take(&mut self, event: &Event) -> Action {
        let Event::Key(KeyEvent { code, modifiers, .. }) = *event else { return Action::Draw };
        self.mistake = None;
        match code {
            KeyCode::Char('c' | 'd' | '\\' | '4') if modifiers == KeyModifiers::CONTROL => {
                return Action::Quit;
            }
            KeyCode::Char('z') if modifiers == KeyModifiers::CONTROL => return Action::Suspend,
            KeyCode::Char('u') if modifiers == KeyModifiers::CONTROL => {
                self.typing.iter_mut().for_each(String::clear)
            }
            KeyCode::Char('h') if modifiers == KeyModifiers::CONTROL => return self.edit(KeyCode::Backspace),
            _ if modifiers.contains(KeyModifiers::CONTROL) => {}
            _ if self.typing.is_some() => return self.edit(code),
            KeyCode::Char('q') => return Action::Quit,
            _ if self.shows_help => self.shows_help = false,
            _ => return self.command(code),
        }
        Action::Draw
    }

    fn command(&mut self, code: KeyCode) -> Action {
        let all = TopBy::value_variants();
        let place = all.iter().position(|by| *by == self.by).unwrap_or(0);
        match code {
            KeyCode::Char(digit @ '1'..='5') => self.group_by(all[digit as usize - '1' as usize]),
            KeyCode::Tab => self.group_by(all[(place + 1) % all.len()]),
            KeyCode::BackTab => self.group_by(all[(place + all.len() - 1) % all.len()]),
            KeyCode::Char('b') => self.sort_by(TopSort::Bytes),
            KeyCode::Char('c') => self.sort_by(TopSort::Connections),
            KeyCode::Char('s') if self.sort == TopSort::Bytes => self.sort_by(TopSort::Connections),
            KeyCode::Char('s') => self.sort_by(TopSort::Bytes),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::PageDown => self.step(PAGE),
            KeyCode::PageUp => self.step(-PAGE),
            KeyCode::End | KeyCode::Char('G') => self.step(isize::MAX),
            KeyCode::Home | KeyCode::Char('g') => self.level.selected = None,
            KeyCode::Enter | KeyCode::Right | KeyCode::Char('l')
                if self.path.len() < 2 && !self.shown.is_empty() =>
            {
                self.step(0);
                self.path.push(std::mem::take(&mut self.level));
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace | KeyCode::Char('h') => match self.path.pop() {
                Some(above) => self.level = above,
                None if code == KeyCode::Esc => return self.apply(""),
                None => {}
            },
            KeyCode::Char('/') => {
                let parts = self.typed.iter().map(ToString::to_string).chain(self.level.words.clone());
                self.typing = Some(parts.map(|part| part + " ").collect());
            }
            KeyCode::Char(' ' | 'p') => self.is_paused = !self.is_paused,
            KeyCode::Char('?') | KeyCode::F(1) => self.shows_help = true,
            _ => {}
        }
        Action::Draw
    }

    fn edit(&mut self, code: KeyCode) -> Action {
        let Some(mut line) = self.typing.take() else { return Action::Draw };
        match code {
            KeyCode::Esc => return Action::Draw,
            KeyCode::Enter => return self.apply(&line),
            KeyCode::Backspace => drop(line.pop()),
            KeyCode::Char(typed) if line.len() < MAX_TYPED => line.push(typed),
            _ => {}
        }
        self.typing = Some(line);
        Action::Draw
    }

    fn apply(&mut self, line: &str) -> Action {
        let pairs = line.split_whitespace().filter_map(|part| part.trim_start_matches('-').split_once('='));
        match pairs.map(|(key, values)| Condition::list(key, values)).collect::<Result<Vec<_>, _>>() {
            Err(mistake) => (self.typing, self.mistake) = (Some(line.to_owned()), Some(mistake.to_string())),
            Ok(typed) => {
                (self.level.words, self.typed) = (words(line), typed.concat());
            }
        }
        Action::Draw
    }

    fn group_by(&mut self, by: TopBy) {
        let top = self.path.drain(..).next().unwrap_or_else(|| std::mem::take(&mut self.level));
        (self.by, self.level) = (by, Level { selected: None, ..top });
    }

    fn sort_by(&mut self, sort: TopSort) {
        (self.sort, self.level.selected) = (sort, None);
    }

    fn step(&mut self, rows: isize) {
        let place =
            self.shown.iter().position(|name| Some(name) == self.level.selected.as_ref()).unwrap_or(0);
        let last = self.shown.len().saturating_sub(1);
        self.level.selected = self.shown.get(place.saturating_add_signed(rows).min(last)).cloned();
    }
}

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().filter(|part| !part.contains('=')).map(str::to_lowercase).collect()
}
