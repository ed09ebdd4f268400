//! The answers that the page asks for, below `/ui/`. They change with the page, and are no API.

mod links;
mod parameters;
mod whois;

use std::pin::Pin;

use anyhow::{Context, bail};
use http::request::Parts;
use http::{Method, StatusCode};
use podwire_api::serving::{Refused, Response, Site, json};
use podwire_api::{Client, ClientError, Event, Search, SourceKind};
use podwire_insight::Covered;
use podwire_insight::cost::{Bill, Prices};
use podwire_insight::policy::Edges;
use podwire_model::{Gap, GroupBy, Query, Timestamp, Window};
use podwire_report::messages::{describe_scope, one_line};
use podwire_report::time::Clock;
use serde_json::{Value, json};

use self::parameters::Parameters;

const MAX_LISTED: usize = 500;

#[derive(Debug)]
pub struct Answers {
    source: SourceKind,
    clock: Clock,
    prices: Prices,
}

impl Site for Answers {
    fn page(&self) -> Response {
        crate::page()
    }

    fn answer<'a>(
        &'a self,
        request: &'a Parts,
        client: Client,
    ) -> Pin<Box<dyn Future<Output = Response> + Send + 'a>> {
        Box::pin(async move {
            crate::private(self.respond(request, client).await.unwrap_or_else(Refused::into_response))
        })
    }
}

impl Answers {
    pub fn new(source: SourceKind, clock: Clock, prices: Prices) -> Self {
        Self { source, clock, prices }
    }

    async fn respond(&self, request: &Parts, client: Client) -> Result<Response, Refused> {
        if request.method != Method::GET {
            return Err(Refused::new(StatusCode::METHOD_NOT_ALLOWED, "every route takes GET alone"));
        }
        // A browser shows a hub its certificate for any site that asks it to.
        if request.headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none") {
            return Err(Refused::new(StatusCode::FORBIDDEN, "only podwire's own page may ask this"));
        }
        let asked = Parameters::read(request.uri.query().unwrap_or_default());
        match self.find(request.uri.path(), asked, client).await {
            Ok(Some(answer)) => Ok(json(&answer)),
            Ok(None) => Err(Refused::new(StatusCode::NOT_FOUND, "no such route: the page is at /")),
            Err(error) if error.is::<ClientError>() => {
                Err(Refused::new(StatusCode::BAD_GATEWAY, error.to_string()))
            }
            Err(error) => Err(Refused::new(StatusCode::BAD_REQUEST, one_line(&error))),
        }
    }

    async fn find(&self, path: &str, mut asked: Parameters, client: Client) -> anyhow::Result<Option<Value>> {
        let clock = asked.clock(&self.clock)?;
        let window = asked.window(&clock)?;
        let mut search = Search::new(client.clone(), window);
        let mut answer = match path {
            "/ui/session" => return Ok(Some(self.session())),
            "/ui/window" => return self.window(&client, window, clock.now).await.map(Some),
            "/ui/time" => return whois::read_time(asked, &clock).map(Some),
            "/ui/whois" => {
                return whois::answer(asked, &clock, &client, self.source.is_live()).await.map(Some);
            }
            "/ui/totals" => {
                let by = group_by(&mut asked)?;
                json!({"totals": search.totals(asked.into_filter()?, by).await?})
            }
            "/ui/links" => links::answer(asked.into_filter()?, &mut search).await?,
            "/ui/connections" => connections(asked, &mut search).await?,
            "/ui/cost" => self.bill(asked, &mut search).await?,
            "/ui/policy" => policies(asked, &mut search, clock.now).await?,
            _ => return Ok(None),
        };
        answer["gaps"] = json!(gaps_in(window, &search, clock.now));
        Ok(Some(answer))
    }

    fn session(&self) -> Value {
        let zone = Some(&self.clock.zone).filter(|zone| !zone.is_local).map(|zone| zone.name(self.clock.now));
        json!({"source": self.source, "live": self.source.is_live(), "zone": zone, "version": env!("CARGO_PKG_VERSION")})
    }

    /// Read once, so that all the parts of a view are about the same time.
    async fn window(&self, client: &Client, asked: Window, now: Timestamp) -> anyhow::Result<Value> {
        let coverage = client.coverage(asked).await?;
        let Covered { mut window, gaps } = Covered::new(coverage.window, coverage.gaps, now);
        if asked.since == Timestamp::MIN && self.source == SourceKind::Folder {
            let end = client.end_of_copy(now).await?.filter(|end| *end > window.since);
            window.until = end.map_or(window.until, |end| end.min(window.until));
        }
        let covered = Covered::new(window, gaps, now);
        Ok(
            json!({"since": window.since, "until": window.until, "gaps": covered.gaps, "share": covered.share(),
                   "scope": coverage.namespaces.namespaces().as_ref().map(describe_scope)}),
        )
    }

    async fn bill(&self, mut asked: Parameters, search: &mut Search) -> anyhow::Result<Value> {
        let (mut bill, wider) = Bill::new(&group_by(&mut asked)?, self.prices.clone())?;
        search.totals(asked.into_filter()?, wider).await?.into_iter().for_each(|total| bill.add(total));
        let prices = (!self.prices.is_empty())
            .then(|| json!({"currency": self.prices.currency, "unit": self.prices.unit()}));
        Ok(json!({"lines": bill.finish(), "prices": prices}))
    }
}

/// Whole minutes may reach to before the history began, which is no gap in what was asked.
fn gaps_in(asked: Window, search: &Search, now: Timestamp) -> Vec<Gap> {
    let Covered { window, gaps } = Covered::new(search.window, search.gaps.clone(), now);
    Covered::new(asked, gaps, window.until).gaps
}

fn group_by(asked: &mut Parameters) -> anyhow::Result<GroupBy> {
    asked.take("group-by").unwrap_or_default().parse().context("group-by")
}

/// The first in an order, which is a key with `-` in front for the largest first.
async fn connections(mut asked: Parameters, search: &mut Search) -> anyhow::Result<Value> {
    let sort = asked.take("sort").unwrap_or_else(|| "-start".to_owned());
    let order = if sort.starts_with('-') { sort } else { format!("{sort}:asc") }.parse()?;
    // One more shows that there are more.
    let query = Query {
        filter: asked.into_filter()?,
        order: Some(order),
        limit: Some(MAX_LISTED + 1),
        ..Query::default()
    };
    query.check()?;
    let mut records = Vec::new();
    let each = |event| {
        if let Event::Record(record) = event {
            records.push(record);
        }
    };
    search.ask(query, each).await?;
    let has_more = records.len() > MAX_LISTED;
    records.truncate(MAX_LISTED);
    Ok(json!({"records": records, "has_more": has_more}))
}

async fn policies(mut asked: Parameters, search: &mut Search, now: Timestamp) -> anyhow::Result<Value> {
    let window = search.window;
    let Some(namespace) = asked.take("namespace") else { bail!("choose a namespace") };
    let mut edges = Edges::new(&namespace, asked.take("unanswered-udp").is_some(), false)?;
    search.per_node = true;
    while let Some(question) = edges.next_question() {
        edges.take_answer(search.rows_of(question).await?);
    }
    Ok(match edges.into_policies(!gaps_in(window, search, now).is_empty()) {
        Some(generated) => json!({"yaml": generated.yaml, "warnings": generated.warnings}),
        None => json!({"warnings": []}),
    })
}
