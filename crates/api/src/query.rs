//! Query strings, as the client writes them and the server reads them.

use std::str::FromStr;
use std::time::Duration;

use form_urlencoded::Serializer;
use podwire_model::{Condition, Filter, Measure, ParseError, Query, Question, Timestamp, When, Window};

use crate::wire::MAX_BATCH;

/// The scope is not among the parameters: a hub sends it in a header, as with every question.
pub(crate) fn write_query(query: &Query) -> String {
    let mut pairs = filter_pairs(&query.filter);
    pairs.append_pair("since", &query.window.since.to_string());
    pairs.append_pair("until", &query.window.until.to_string());
    pairs.extend_pairs(query.group_by.iter().map(|by| ("group-by", by.to_string())));
    pairs.extend_pairs(query.distinct.iter().map(|which| ("distinct", which.name())));
    pairs.extend_pairs(query.order.iter().map(|order| ("sort", order.to_string())));
    pairs.extend_pairs(query.limit.map(|limit| ("limit", limit.to_string())));
    pairs.extend_pairs(query.per_node.then_some(("per-node", "true")));
    pairs.extend_pairs((query.measure != Measure::Traffic).then(|| ("measure", query.measure.name())));
    if query.is_partial {
        pairs.append_pair("reach", &query.reach.to_string());
        pairs.append_pair("holders", &serde_json::to_string(&query.holders).unwrap_or_default());
    }
    pairs.finish()
}

pub(crate) fn read_query(text: &str, now: Timestamp) -> Result<Query, String> {
    let (mut query, mut since, mut until) = (Query::default(), None, None);
    each_pair(text, |key, value| {
        let not = |expected| ParseError::new(value, expected);
        match key {
            "since" => set_once(&mut since, value)?,
            "until" => set_once(&mut until, value)?,
            "group-by" => set_once(&mut query.group_by, value)?,
            "distinct" => value.split(',').try_for_each(|it| it.parse().map(|it| query.distinct.push(it)))?,
            "sort" => set_once(&mut query.order, value)?,
            "measure" => query.measure = value.parse()?,
            "limit" => query.limit = Some(value.parse().map_err(|_| not("a number of rows"))?),
            "per-node" => query.per_node = value.parse().map_err(|_| not("true or false"))?,
            "reach" => (query.reach, query.is_partial) = (value.parse()?, true),
            "holders" => {
                query.holders = serde_json::from_str(value).map_err(|_| not("a hub's list of peers"))?
            }
            _ => add_condition(&mut query.filter, key, value)?,
        }
        Ok(())
    })?;
    let until = until.unwrap_or(now);
    let since = since.unwrap_or(until - Query::DEFAULT_SPAN);
    if since >= until {
        return Err(format!("since ({since}) must be earlier than until ({until})"));
    }
    query.window = Window { since, until };
    query.distinct.sort_unstable();
    query.distinct.dedup();
    query.check().map_err(|error| error.to_string())?;
    Ok(query)
}

/// Stops one past the limit, which [`Filter::check`] then reports.
fn add_condition(filter: &mut Filter, key: &str, value: &str) -> Result<(), ParseError> {
    if filter.len() <= Filter::MAX_VALUES {
        filter.add(Condition::from_pair(key, value)?);
    }
    Ok(())
}

pub(crate) fn write_filter(filter: &Filter) -> String {
    filter_pairs(filter).finish()
}

pub(crate) fn read_filter(query: &str) -> Result<Filter, String> {
    let mut filter = Filter::default();
    each_pair(query, |key, value| add_condition(&mut filter, key, value))?;
    filter.check().map_err(|error| error.to_string())?;
    Ok(filter)
}

pub(crate) fn write_question(question: Question) -> String {
    let mut query = Serializer::new(String::new());
    query.extend_pairs(question.address.map(|address| ("address", address.to_string())));
    query.extend_pairs(question.peer.map(|peer| ("peer", peer.peer_text())));
    query.extend_pairs(question.proto.map(|proto| ("proto", proto.to_string())));
    if let Some(when) = question.when {
        let (at, within) = (when.at.to_string(), when.within.as_millis().to_string());
        // Most times are a second or an instant, and say so themselves.
        match at.strip_suffix(".000Z").filter(|_| when.length == Duration::from_secs(1)) {
            Some(second) => query.append_pair("at", &format!("{second}Z")),
            None if when == When::new(when.at, when.within) => query.append_pair("at", &at),
            None => {
                query.append_pair("at", &at).append_pair("length-ms", &when.length.as_millis().to_string())
            }
        };
        query.append_pair("within-ms", &within);
    }
    query.finish()
}

/// One on each line.
pub(crate) fn read_questions(lines: &str) -> Result<Vec<Question>, String> {
    if lines.lines().nth(MAX_BATCH).is_some() {
        return Err(format!("a batch has at most {MAX_BATCH} questions; split it"));
    }
    lines.lines().map(read_question).collect()
}

pub(crate) fn read_question(query: &str) -> Result<Question, String> {
    let (mut question, mut at) = (Question::default(), None);
    let (mut length, mut within) = (None, None);
    each_pair(query, |key, value| match key {
        "address" => set_once(&mut question.address, value),
        "peer" if value.starts_with(':') && !value.starts_with("::") => {
            set_once(&mut question.peer, &format!("0.0.0.0{value}"))
        }
        "peer" => set_once(&mut question.peer, value),
        "proto" => set_once(&mut question.proto, value),
        "at" => set_once(&mut at, value),
        "length-ms" => set_once(&mut length, value),
        "within-ms" => set_once(&mut within, value),
        _ => Err(ParseError::new(key, "one of address, peer, proto, at, length-ms or within-ms")),
    })?;
    if within.is_some() && at.is_none() {
        return Err("within-ms needs at, as in at=2026-01-06T09:14:03Z&within-ms=30000".to_owned());
    }
    if length.as_ref().is_some_and(|Millis(length)| at.is_none() || length.is_zero()) {
        return Err(
            "length-ms is at least 1 and needs at, as in at=2026-01-06T00:00Z&length-ms=86400000".to_owned()
        );
    }
    question.when = at.map(|Written { at, unit }| When {
        at,
        length: length.map_or(unit, |Millis(length)| length),
        within: within.map_or(When::DEFAULT_WITHIN, |Millis(within)| within),
    });
    if question.address.is_none() && question.peer.is_none() {
        return Err("give address, peer or both, as in /v1/whois?address=192.0.2.11:37250".to_owned());
    }
    Ok(question)
}

pub(crate) fn write_token(token: &str) -> String {
    Serializer::new(String::new()).append_pair("token", token).finish()
}

pub(crate) fn read_token(query: &str) -> Result<String, String> {
    match &form_urlencoded::parse(query.as_bytes()).collect::<Vec<_>>()[..] {
        [(key, token)] if key == "token" => Ok(token.to_string()),
        _ => Err("give the token alone, as in /v1/token?token=k3vq7m2xap".to_owned()),
    }
}

/// A time, and the last unit that its text has.
struct Written {
    at: Timestamp,
    unit: Duration,
}

impl FromStr for Written {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let clock = text.trim().split_once(['T', 't', ' ']).map_or("", |(_, clock)| clock);
        Ok(Self { at: text.parse()?, unit: When::last_unit(clock) })
    }
}

struct Millis(Duration);

impl FromStr for Millis {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let millis = text.parse().map_err(|_| ParseError::new(text, "a whole number of milliseconds"))?;
        Ok(Self(Duration::from_millis(millis)))
    }
}

fn filter_pairs(filter: &Filter) -> Serializer<'static, String> {
    let mut query = Serializer::new(String::new());
    query.extend_pairs(filter.conditions().map(|condition| (condition.key(), condition.value())));
    query
}

fn each_pair(query: &str, mut take: impl FnMut(&str, &str) -> Result<(), ParseError>) -> Result<(), String> {
    form_urlencoded::parse(query.as_bytes()).try_for_each(|(key, value)| {
        take(&key.replace('_', "-"), &value).map_err(|error| format!("parameter {key:?}: {error}"))
    })
}

fn set_once<T: FromStr<Err = ParseError>>(place: &mut Option<T>, value: &str) -> Result<(), ParseError> {
    match place.replace(value.parse()?) {
        None => Ok(()),
        Some(_) => Err(ParseError::new(value, "its only value")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_means_all_of_its_last_unit_and_travels_with_its_length() {
        for (at, millis) in [
            ("2026-01-06T09Z", 3_600_000),
            ("2026-01-06T10:14%2B01:00", 60_000),
            ("2026-01-06T09:14:00Z", 1000),
            ("2026-01-06T09:14:03.1Z", 100),
            ("2026-01-06T09:14:03.000Z", 1),
            ("2026-01-06T09:14:03.120Z&length-ms=1000", 1000),
            ("2026-01-06T00:00Z&length-ms=86400000", 86_400_000),
        ] {
            let question = read_question(&format!("address=192.0.2.11&at={at}")).unwrap();
            assert_eq!(question.when.unwrap().length.as_millis(), millis, "{at}");
            assert_eq!(read_question(&write_question(question)), Ok(question));
        }
        for bad in ["length-ms=5", "at=2026-01-06T09Z&length-ms=0"] {
            assert!(read_question(&format!("address=192.0.2.11&{bad}")).unwrap_err().contains("length-ms"));
        }
    }
}
