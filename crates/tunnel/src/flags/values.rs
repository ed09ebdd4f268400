//! Values as Go's flags take them.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;
use podwire_model::ParseError;

/// Longer ones mean the same, and would overflow when added to a time.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 86_400);
const MAX_ID: usize = 1024;

pub(super) fn boolean(text: &str) -> Result<bool, ParseError> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => Err(ParseError::new(text, "true or false")),
    }
}

/// `100ms`, `1.5s`, `1h0m0s` or `0`.
pub(super) fn duration(text: &str) -> Result<Duration, ParseError> {
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let sum = || {
        let (mut rest, mut total) = (Some(text).filter(|text| !text.is_empty())?, 0.0);
        while !rest.is_empty() && text != "0" {
            let (number, after) = rest.split_at(rest.find(|c| !is_number(c))?);
            let (unit, after) = after.split_at(after.find(is_number).unwrap_or(after.len()));
            let nanos = match unit {
                "ns" => 1.0,
                "us" | "µs" | "μs" => 1e3,
                "ms" => 1e6,
                "s" => 1e9,
                "m" => 60e9,
                "h" => 3600e9,
                _ => return None,
            };
            (rest, total) = (after, total + number.parse::<f64>().ok()? * nanos);
        }
        Some(Duration::from_nanos(total as u64).min(FOREVER))
    };
    sum().ok_or_else(|| ParseError::new(text, "a duration such as 100ms, 30s or 1h"))
}

pub(super) fn positive_duration(text: &str) -> Result<Duration, ParseError> {
    let length = duration(text)?;
    if length < Duration::from_millis(1) {
        Err(ParseError::new(text, "a duration of 1ms or more"))
    } else {
        Ok(length)
    }
}

/// Go's gRPC takes 0 for "never".
pub(super) fn keepalive(text: &str) -> Result<Duration, ParseError> {
    duration(text).map(|length| if length.is_zero() { FOREVER } else { length.max(Duration::from_secs(1)) })
}

/// The items of a flag that is a comma list and may be repeated. `[]` is how Go prints an empty one.
pub(super) fn items(values: &[String]) -> impl Iterator<Item = &str> {
    values.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|item| !matches!(*item, "" | "[]"))
}

/// An ID goes into gRPC's metadata. Without one it is a random UUID.
pub(super) fn id(flag: &str, given: Option<&str>) -> anyhow::Result<String> {
    let Some(id) = given.filter(|id| !id.is_empty()) else {
        let digits = |count| (0..count).map(|_| fastrand::digit(16)).collect::<String>();
        return Ok(format!("{}-{}-4{}-8{}-{}", digits(8), digits(4), digits(3), digits(3), digits(12)));
    };
    anyhow::ensure!(
        is_metadata(id) && id.len() <= MAX_ID,
        "{flag}: give up to {MAX_ID} printable ASCII characters"
    );
    Ok(id.to_owned())
}

pub(super) fn is_metadata(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

pub(super) fn range(text: &str) -> Result<IpNet, ParseError> {
    let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    range.ok_or_else(|| ParseError::new(text, "an address, or a range such as 10.244.0.0/16"))
}

pub(super) fn ports(text: &str) -> Result<RangeInclusive<u16>, ParseError> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = first.parse().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
    ports
        .filter(|ports| !ports.is_empty())
        .ok_or_else(|| ParseError::new(text, "a port, or ports such as 8000-8999"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_reads_them() {
        let millis = ["0", "0s", "100ms", "1.5s", "1h0m0s", "2m30s", "1500us"]
            .map(|it| duration(it).unwrap().as_millis());
        assert_eq!(millis, [0, 0, 100, 1500, 3_600_000, 150_000, 1]);
        assert_eq!(duration("2562047h47m16.854775807s").unwrap(), FOREVER);
        assert!(["", "5", "s", "-1s", "1d", "1..2s", "1 s"].iter().all(|text| duration(text).is_err()));
    }
}
