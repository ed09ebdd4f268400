//! Durations and sizes, as people type and read them.

use std::time::Duration;

use podwire_model::ParseError;

use jiff::{Span, SpanRelativeTo};

/// `30s`, `1h30m`, `14d` or `2 weeks`. A day is 24 hours.
pub fn parse_duration(text: &str) -> Option<Duration> {
    // `10:30:00` could be a time of day.
    let text = Some(text.trim()).filter(|text| !text.contains(':') && !text.starts_with('+'))?;
    text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

/// The same for a margin around a time, which may be none.
pub fn parse_margin(text: &str) -> Result<Duration, ParseError> {
    let length = if text == "0" { Some(Duration::ZERO) } else { parse_duration(text) };
    length.ok_or_else(|| ParseError::new(text, "a duration such as 30s, 5m or 1h"))
}

/// `8GiB`, `1.5 GB`, or Kubernetes' `8Gi` and `8G`. Without the `i`, units are powers of 1000.
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim_start();
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (base, prefix) = unit.strip_suffix('i').map_or((1000_f64, unit), |prefix| (1024_f64, prefix));
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == prefix)?;
    let bytes = number.parse::<f64>().ok()? * base.powi(power as i32);
    (bytes < u64::MAX as f64).then_some(bytes as u64)
}

/// One word, so that `awk` can split a table.
pub fn size(bytes: u64) -> String {
    let (mut value, mut unit) = (bytes as f64, "B");
    for larger in ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"] {
        if value >= 999.5 {
            (value, unit) = (value / 1024.0, larger);
        }
    }
    format!("{value:.*}{unit}", usize::from(value < 9.95 && unit != "B"))
}

/// The two largest units.
pub fn duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    match seconds {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        3600..86400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        _ => format!("{}d{:02}h", seconds / 86400, seconds / 3600 % 24),
    }
}

/// `4,000`.
pub fn grouped(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}

/// `1 pod`, `2 pods`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_keep_their_two_kinds_of_unit_apart() {
        let sizes = ["8GiB", "8Gi", "1.5 GB", "500m", "4096"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [8 << 30, 8 << 30, 1_500_000_000, 500_000_000, 4096]);
        assert_eq!(["", "GiB", "-1G", "1,5G", "8GiBs", "99999999PiB"].map(parse_size), [None; 6]);
    }

    #[test]
    fn durations_need_a_unit_of_fixed_length() {
        let durations = ["14d", "1h30m", "2 weeks"].map(|text| parse_duration(text).unwrap().as_secs());
        assert_eq!(durations, [1_209_600, 5400, 1_209_600]);
        assert_eq!(["14", "", "-5m", "1 month", "10:30:00"].map(parse_duration), [None; 5]);
    }

    #[test]
    fn sizes_print_in_three_digits() {
        let printed = [0, 999, 1000, 1840, 52311, 1_048_000, u64::MAX].map(size);
        assert_eq!(printed, ["0B", "999B", "1.0KiB", "1.8KiB", "51KiB", "1.0MiB", "16EiB"]);
    }
}
