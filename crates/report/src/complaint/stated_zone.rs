//! The zone that a complaint states for all of its times.

use anyhow::bail;

use super::label::{self, Side};
use super::mail::Part;
use super::scan::{Scan, zones};
use super::{MAX_LINE_BYTES, Notes, notice, text};
use crate::time::{Clock, Zone};

/// With the zone of a statement or a heading, which holds for every part of the mail. `--tz` comes before it.
pub(super) fn clock<'a>(
    parts: impl Iterator<Item = &'a Part>,
    clock: &Clock,
    notes: &mut Notes,
) -> anyhow::Result<Clock> {
    let parts = parts.filter(|part| !text::begins_with_document(&part.text));
    let stated = Vec::from_iter(parts.flat_map(statements));
    let Some((line, name)) = stated.first() else { return Ok(clock.clone()) };
    let known_as = |name: &str| name.parse::<Zone>().ok().map(|zone| zone.name(clock.now));
    let other_than = |zone: &Zone| {
        let zone = Some(zone.name(clock.now));
        stated.iter().find(|(_, other)| known_as(other) != zone)
    };
    if !clock.zone.is_local {
        if let Some((line, name)) = other_than(&clock.zone) {
            notes.add(format!(
                "line {line} says that times are in {name}, but --tz names {}, which is used for those that have no \
                 zone of their own",
                clock.zone.name(clock.now)
            ));
        }
        return Ok(clock.clone());
    }
    let zone = match name.parse::<Zone>() {
        Ok(zone) => zone,
        Err(why) => {
            bail!("line {line} names the zone of its times, but {why}; name the right zone with --tz")
        }
    };
    if let Some((other, second)) = other_than(&zone) {
        bail!(
            "line {line} says that times are in {name}, and line {other} in {second}; name the right zone with --tz"
        );
    }
    notes
        .add(format!("line {line} says that times are in {name}, so those that name no zone are read in it"));
    Ok(Clock { zone, ..*clock })
}

fn statements(part: &Part) -> Vec<(usize, String)> {
    let lines = Vec::from_iter(part.text.lines().map(|line| text::unquote(line).trim()));
    let (mut stated, mut is_signature) = (Vec::new(), false);
    for (index, line) in lines.iter().enumerate().filter(|(_, line)| line.len() <= MAX_LINE_BYTES) {
        is_signature = *line == "--" || is_signature && !line.is_empty();
        let goes_on = line.starts_with(char::is_lowercase)
            && lines[..index].last().is_some_and(|last| last.ends_with(char::is_alphabetic));
        let sentences = if goes_on { line.split_once(". ").map_or("", |(_, rest)| rest) } else { line };
        let heads_a_log = |_: &String| {
            let next = lines[index + 1..].iter().take(3).find(|next| next.contains(char::is_alphanumeric));
            !Scan::of(line).has_time()
                && next.is_some_and(|next| next.len() <= MAX_LINE_BYTES && Scan::of(next).has_time())
        };
        let name = zones::stated(sentences).or_else(|| zones::of_heading(line).filter(heads_a_log));
        let Some(name) = name.filter(|_| !is_signature) else { continue };
        // In a log's line the client may have written it.
        let scan = Scan::of(line);
        let is_chosen = notice::split(line).is_some_and(|(label, _)| label::side(label) == Side::Chosen);
        let is_event = scan.is_log || scan.has_address() && scan.has_time();
        if !is_event && !is_chosen {
            let name = name.strip_prefix('(').and_then(|name| name.strip_suffix(')')).unwrap_or(&name);
            stated.push((part.lines.of(index + 1), super::mail::short(name)));
        }
    }
    stated
}
