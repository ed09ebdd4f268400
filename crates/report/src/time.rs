//! Times, as people type and read them.

mod clock;
mod shape;
#[cfg(test)]
mod tests;
mod window;
mod written;
mod zone;

use std::sync::{LazyLock, OnceLock};
use std::time::SystemTime;

use jiff::ZonedDateTime;
use podwire_model::Timestamp;

pub(crate) use self::clock::QUARTER_HOUR_SECONDS;
pub use self::clock::{Clock, DateOrder, Moment};
pub use self::shape::Shape;
pub use self::window::{month, window};
pub use self::zone::Zone;
pub(crate) use self::zone::is_abbreviation;

static SHOWN_IN: OnceLock<Zone> = OnceLock::new();
/// One reading, so that `--since 2h --until 1h` is an hour exactly.
static STARTED: LazyLock<Timestamp> = LazyLock::new(now);

pub fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Chooses the zone of every time printed for people, in place of the local one. The first choice stands.
pub fn show_in(zone: &Zone) {
    SHOWN_IN.get_or_init(|| zone.clone());
}

/// The date and time, with the zone.
pub fn in_full(time: Timestamp) -> String {
    shown(time).strftime("%F %T %Z").to_string()
}

/// Both ends, without saying the date or the zone twice.
pub fn span(from: Timestamp, to: Timestamp) -> String {
    let (from, to) = (shown(from), shown(to));
    let first = if from.offset() == to.offset() { "%F %T" } else { "%F %T %Z" };
    let second = if from.date() == to.date() { "%T %Z" } else { "%F %T %Z" };
    format!("{} to {}", from.strftime(first), to.strftime(second))
}

pub fn is_today(time: Timestamp) -> bool {
    shown(time).date() == shown(*STARTED).date()
}

/// One word for a table: the time, with its date unless that is today.
pub fn in_brief(time: Timestamp) -> String {
    if is_today(time) { shown(time).strftime("%T").to_string() } else { dated(time) }
}

/// One word for a table, with the date.
pub fn dated(time: Timestamp) -> String {
    shown(time).strftime("%FT%T").to_string()
}

pub fn shown_zone(time: Timestamp) -> String {
    SHOWN_IN.get_or_init(Zone::local).name(time)
}

fn shown(time: Timestamp) -> ZonedDateTime {
    SHOWN_IN.get_or_init(Zone::local).at(time)
}
