//! The window between two times.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use podwire_model::{Timestamp, Window};

use jiff::ToSpan;
use jiff::civil::Date;

use super::{Clock, in_full, now};

/// Reads `--since` and `--until`.
pub fn window(
    clock: &Clock,
    [since, until]: [&Option<String>; 2],
    usual_start: impl FnOnce(Timestamp) -> Timestamp,
) -> anyhow::Result<Window> {
    let read =
        |text: &Option<String>, flag| text.as_ref().map(|text| clock.read(text)).transpose().context(flag);
    let (from, to) = (read(since, "--since")?, read(until, "--until")?);
    if let Some(warning) = from.as_ref().and_then(|from| from.future_warning(clock.now)) {
        bail!("--since: {warning}");
    }
    let until = to.map_or_else(now, |to| to.at);
    let since = from.map_or(usual_start(until), |from| from.at);
    ensure!(
        since <= clock.now,
        "--until: {} is in the future; check its zone, or add --since",
        in_full(until)
    );
    ensure!(since < until, "--since ({}) must be earlier than --until ({})", in_full(since), in_full(until));
    Ok(Window { since, until })
}

/// Reads `--month`: `2026-12`, `last month` or `this month`, in the clock's zone. The present one ends now.
pub fn month(clock: &Clock, typed: &str) -> anyhow::Result<Window> {
    let (text, this) = (typed.trim().to_lowercase(), clock.zone.at(clock.now).date().first_of_month());
    let first = match text.trim_end_matches("month").trim_end_matches([' ', '-']) {
        "this" => Ok(this),
        "last" => this.checked_sub(1.month()),
        _ => format!("{text}-01").parse::<Date>(),
    };
    let first = first
        .ok()
        .with_context(|| format!("--month: {typed:?} is not a month such as 2026-12, or 'last month'"))?;
    ensure!(first <= this, "--month: {typed} has not begun");
    let start = |day: Date| anyhow::Ok(clock.read(&day.to_string())?.when(Duration::ZERO).at);
    let until = if first == this { clock.now } else { start(first.checked_add(1.month())?)? };
    Ok(Window { since: start(first).context("--month")?, until })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_runs_from_midnight_to_midnight_in_its_zone() {
        let now = "2027-01-01T00:30:00Z".parse().unwrap();
        let read = |zone: &str, text| {
            let window = month(&Clock { now, ..Clock::new(zone.parse().ok(), None) }, text);
            window.map_or_else(
                |error| error.to_string(),
                |it| format!("{} {}", it.since, it.until).replace(":00.000Z", ""),
            )
        };
        assert_eq!(read("Europe/Berlin", "2026-10"), "2026-09-30T22:00 2026-10-31T23:00");
        assert_eq!(read("UTC", "Last Month"), "2026-12-01T00:00 2027-01-01T00:00");
        assert_eq!(read("America/New_York", "last"), "2026-11-01T04:00 2026-12-01T05:00");
        assert_eq!(read("UTC", "this month"), "2027-01-01T00:00 2027-01-01T00:30");
        assert!(
            read("UTC", "2027-02").contains("has not begun")
                && read("UTC", "2026-13").contains("not a month")
        );
    }
}
