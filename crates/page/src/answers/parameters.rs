//! The parameters of a request from the page, which are as the user typed them.

use anyhow::{Context, anyhow};
use clap::ValueEnum;
use podwire_model::{Condition, Filter, Timestamp, Window};
use podwire_report::time::{self, Clock, DateOrder, Zone};

/// Each is taken once, and those that are left are filters.
pub(super) struct Parameters(Vec<(String, String)>);

impl Parameters {
    pub(super) fn read(query: &str) -> Self {
        Self(
            form_urlencoded::parse(query.as_bytes()).into_owned().filter(|(key, _)| key != "token").collect(),
        )
    }

    /// An empty field of a form counts as not given.
    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        let (_, value) = self.0.extract_if(.., |(key, _)| key == name).last()?;
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// `usual` as of now, with the zone and the order of dates that were asked for.
    pub(super) fn clock(&mut self, usual: &Clock) -> anyhow::Result<Clock> {
        let mut read = |name| self.take(name).map(|zone| zone.parse::<Zone>()).transpose();
        let (chosen, browsers) = (read("tz"), read("browser-tz"));
        // Like this machine's zone, a browser's says nothing of what `CST` means in a report.
        let browsers =
            browsers.map_err(|why| anyhow!(why))?.filter(|_| usual.zone.is_local).map(Zone::unchosen);
        let zone = chosen.map_err(|why| anyhow!(why))?.or(browsers);
        let order = self.take("date-order").map(|order| DateOrder::from_str(&order, true));
        Ok(Clock {
            now: time::now(),
            zone: zone.unwrap_or_else(|| usual.zone.clone()),
            date_order: order.transpose().map_err(|why| anyhow!("--date-order: {why}"))?.or(usual.date_order),
        })
    }

    /// With no `since`, all of history.
    pub(super) fn window(&mut self, clock: &Clock) -> anyhow::Result<Window> {
        time::window(clock, [&self.take("since"), &self.take("until")], |_| Timestamp::MIN)
    }

    pub(super) fn into_filter(self) -> anyhow::Result<Filter> {
        let read = |(key, value): &(String, String)| {
            Condition::list(key, value).with_context(|| format!("the filter {key:.40}"))
        };
        Ok(self.0.iter().map(read).collect::<anyhow::Result<Vec<_>>>()?.concat().into())
    }
}
