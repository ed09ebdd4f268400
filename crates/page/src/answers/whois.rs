//! The page's form, whose fields are read as the flags of their names are.

use anyhow::{Context, ensure};
use podwire_api::Client;
use podwire_model::When;
use podwire_report::questions::Asked;
use podwire_report::time::Clock;
use podwire_report::{address, units};
use serde_json::{Value, json};

use super::Parameters;

/// How the time is understood, which the page shows while it is typed.
pub(super) fn read_time(mut fields: Parameters, clock: &Clock) -> anyhow::Result<Value> {
    let (asked, within) = when(&mut fields, clock)?;
    let moment = asked.moment.as_ref().context("give a time")?;
    let warnings = [asked.future_warning(within), moment.recurrence_warning()];
    Ok(json!({
        "at": moment.at,
        "in_its_zone": moment.written_out(),
        "zone_is_assumed": moment.zone_is_assumed,
        "window": moment.when(within).window(),
        "length_ms": moment.when(within).length.as_millis(),
        "within_ms": within.as_millis(),
        "warnings": Vec::from_iter(warnings.into_iter().flatten()),
    }))
}

pub(super) async fn answer(
    mut fields: Parameters,
    clock: &Clock,
    client: &Client,
    is_live: bool,
) -> anyhow::Result<Value> {
    let (mut asked, within) = when(&mut fields, clock)?;
    asked.address = fields.take("address").map(|text| address::parse(&text)).transpose()?;
    asked.peer = fields.take("peer").map(|text| address::parse_peer(&text)).transpose()?;
    asked.proto = fields.take("proto").map(|proto| proto.parse()).transpose()?;
    ensure!(asked.address.or(asked.peer).is_some(), "give our address, theirs or both");
    ensure!(asked.moment.is_some() || is_live, "a history has no live connections: give a time");
    let answer = client.whois(asked.question(within)).await?;
    let mut shown = json!(answer);
    if let Some(moment) = &asked.moment {
        shown["at"] = json!(moment.at);
    }
    shown["owners"] = json!(answer.by_owner());
    shown["sure_owners"] = json!(answer.sure_owners());
    Ok(shown)
}

fn when(fields: &mut Parameters, clock: &Clock) -> anyhow::Result<(Asked, std::time::Duration)> {
    let moment = fields.take("at").map(|at| clock.read(&at)).transpose()?;
    let within = fields.take("within").map(|text| units::parse_margin(&text)).transpose()?;
    Ok((Asked { address: None, peer: None, proto: None, moment }, within.unwrap_or(When::DEFAULT_WITHIN)))
}
