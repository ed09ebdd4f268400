//! ClickHouse's HTTP interface.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use base64::Engine;
use bytes::{Bytes, BytesMut};
use http::header::{AUTHORIZATION, CONTENT_ENCODING};
use http::{HeaderMap, HeaderValue, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use podwire_export::http::{Client, Reply, gzip, quoted};
use podwire_export::{Failure, Secret};
use podwire_model::Timestamp;
use serde_json::Value;

use crate::Settings;
use crate::sql::Query;
use crate::storage::Setting;

const MAX_LINE_BYTES: usize = 4 << 20;
/// The server's default, which a filter with thousands of values passes.
const USUAL_MAX_QUERY_BYTES: usize = 256 << 10;
pub(crate) const ACCESS_DENIED: u32 = 497;
pub(crate) const TIMEOUT_EXCEEDED: u32 = 159;
/// The user is `readonly = 1`, or a setting has a constraint.
const MAY_NOT_SET: [u32; 2] = [164, 452];

pub(crate) struct Server {
    client: Client,
    password: Secret,
    /// Of each query.
    read_settings: Vec<Setting>,
    /// Whether they have been refused. `None` if a query is no good without them.
    does_without: Option<AtomicBool>,
}

/// The rows of a result, as they arrive.
pub(crate) struct Rows<'a> {
    server: &'a Server,
    reply: Reply<'a>,
    unread: BytesMut,
}

/// One row's values, taken in order.
pub(crate) struct Row(std::vec::IntoIter<Value>);

impl Server {
    /// Touches no network.
    pub(crate) fn new(Settings { url, password, ca }: Settings, patience: Duration) -> Result<Self, Failure> {
        password.read()?;
        let client = Client::new(url, ca, "--clickhouse-ca")?.with_patience(patience);
        Ok(Self { client, password, read_settings: Vec::new(), does_without: None })
    }

    pub(crate) fn reading_with(self, read_settings: Vec<Setting>) -> Self {
        Self { read_settings, ..self }
    }

    /// The same, unless the user may change no setting.
    pub(crate) fn preferring(self, read_settings: Vec<Setting>) -> Self {
        Self { read_settings, does_without: Some(AtomicBool::new(false)), ..self }
    }

    /// In case the user's rights have changed.
    pub(crate) fn offer_settings_again(&self) {
        self.does_without.iter().for_each(|flag| flag.store(false, Ordering::Relaxed));
    }

    pub(crate) async fn hang_up(&self) {
        self.client.hang_up().await;
    }

    pub(crate) fn url(&self) -> &podwire_export::HttpUrl {
        self.client.url()
    }

    pub(crate) fn database(&self) -> &str {
        &self.url().path
    }

    /// Any version answers this.
    pub(crate) async fn version(&self) -> Result<String, Failure> {
        let body = self.post(&[], "SELECT version()".into(), false).await?.short_body().await?;
        let version = String::from_utf8_lossy(body.trim_ascii()).into_owned();
        let is_a_version = version.len() < 40 && version.starts_with(|c: char| c.is_ascii_digit());
        if is_a_version { Ok(version) } else { Err(self.refusal(StatusCode::OK, &body)) }
    }

    /// For a statement that names its database, and has no result.
    pub(crate) async fn execute(&self, statement: &str, settings: &[Setting]) -> Result<(), Failure> {
        let reply = self.post(settings, statement.to_owned().into(), false).await?;
        self.receipt(reply).await
    }

    /// Fails while a query with this id is running.
    pub(crate) async fn expect_ended(&self, id: &str) -> Result<(), Failure> {
        self.post(&[("query_id", id)], "SELECT 1".into(), false).await?.short_body().await.map(drop)
    }

    pub(crate) async fn select(&self, query: &Query) -> Result<Rows<'_>, Failure> {
        let mut plain: Vec<_> = query.parameters().collect();
        plain.extend(query.needs_database.then(|| ("database", self.database())));
        let text = Bytes::from(format!("{} FORMAT JSONCompactEachRow", query.statement()));
        plain.extend((text.len() >= USUAL_MAX_QUERY_BYTES).then_some(("max_query_size", "67108864")));
        let rows = |reply| Rows { server: self, reply, unread: BytesMut::new() };
        if !self.does_without.as_ref().is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            let reply = self.post(&[&plain[..], &self.read_settings].concat(), text.clone(), false).await;
            let code = reply.as_ref().err().and_then(|failure| code(&failure.problem));
            match self.does_without.as_ref().filter(|_| code.is_some_and(|code| MAY_NOT_SET.contains(&code)))
            {
                Some(flag) => flag.store(true, Ordering::Relaxed),
                None => return reply.map(rows),
            }
        }
        self.post(&plain, text, false).await.map(rows)
    }

    /// For a query whose own `LIMIT`, or the number of nodes, bounds its result.
    pub(crate) async fn select_all<T>(
        &self,
        query: &Query,
        mut read: impl FnMut(&mut Row) -> Option<T>,
    ) -> Result<Vec<T>, Failure> {
        let (mut rows, mut all) = (self.select(query).await?, Vec::new());
        while let Some(value) = rows.next(&mut read).await? {
            all.push(value);
        }
        Ok(all)
    }

    /// `block` is in the Native format, and has `columns`.
    pub(crate) async fn insert(
        &self,
        table: &str,
        columns: &str,
        block: &[u8],
        settings: &[(&str, &str)],
    ) -> Result<(), Failure> {
        let query = format!("INSERT INTO {table} ({columns}) FORMAT Native");
        let own = [("database", self.database()), ("query", &query)];
        let reply = self.post(&[&own[..], settings].concat(), gzip(block)?, true).await?;
        self.receipt(reply).await
    }

    /// A status of 200 can be followed by an error.
    async fn receipt(&self, mut reply: Reply<'_>) -> Result<(), Failure> {
        let body = reply.short_body().await?;
        if body.trim_ascii().is_empty() { Ok(()) } else { Err(self.refusal(reply.head.status, &body)) }
    }

    async fn post(
        &self,
        settings: &[(&str, &str)],
        body: Bytes,
        is_packed: bool,
    ) -> Result<Reply<'_>, Failure> {
        let (mut headers, password) = (HeaderMap::new(), self.password.read()?);
        if self.url().user.is_some() || !password.is_empty() {
            let pair = format!("{}:{password}", self.url().user.as_deref().unwrap_or("default"));
            let basic = format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(pair));
            headers.extend(HeaderValue::try_from(basic).ok().map(|mut value| {
                value.set_sensitive(true);
                (AUTHORIZATION, value)
            }));
        }
        headers.extend(is_packed.then(|| (CONTENT_ENCODING, HeaderValue::from_static("gzip"))));
        let pair =
            |(name, value): &(&str, &str)| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
        let target = format!("/?{}", settings.iter().map(pair).collect::<Vec<_>>().join("&"));
        let mut reply = self.client.post(&target, headers, body).await?;
        if reply.head.status == StatusCode::OK
            && !reply.head.headers.contains_key("x-clickhouse-exception-code")
        {
            return Ok(reply);
        }
        let body = reply.short_body().await.unwrap_or_default();
        Err(self.refusal(reply.head.status, &body))
    }

    fn refusal(&self, status: StatusCode, body: &[u8]) -> Failure {
        let words = String::from_utf8_lossy(body);
        let words = &words[words.find("Code: ").unwrap_or(0)..];
        let fix = match (code(words), status.as_u16()) {
            (Some(164 | 452 | ACCESS_DENIED), _) => {
                "give its user the grants under Set-up in podwire's docs/clickhouse.md"
            }
            (Some(192..=194 | 516), _) | (None, 401 | 403) => {
                "check the URL's user, and --clickhouse-password-file or PODWIRE_CLICKHOUSE_PASSWORD"
            }
            (Some(60 | 81), _) => "name the database that the agents export to, as the URL's path",
            (Some(16 | 47), _) => "compare its tables with `podwire clickhouse-schema`",
            (Some(216), _) => "check its load: an earlier attempt is still running",
            (Some(252), _) => "raise --export-batch-time, so that there are fewer inserts",
            (Some(TIMEOUT_EXCEEDED | 241), _) => "ask about less time, or raise the server's limit",
            (Some(_), _) => "see the server's log",
            (None, _) => "check that this is ClickHouse's HTTP port",
        };
        let words = quoted(words, [self.password.read().unwrap_or_default().as_str()]);
        Failure::new(format!("ClickHouse at {} answers {status}: {words}", self.url().host), fix)
    }
}

/// The number of the error that `words` quote.
pub(crate) fn code(words: &str) -> Option<u32> {
    words.split_once("Code: ")?.1.split(['.', ',']).next()?.parse().ok()
}

impl Rows<'_> {
    /// An error in the middle of a result shows as a line that `read` cannot make sense of.
    pub(crate) async fn next<T>(
        &mut self,
        read: impl FnOnce(&mut Row) -> Option<T>,
    ) -> Result<Option<T>, Failure> {
        let mut searched = 0;
        let line = loop {
            if let Some(end) = self.unread[searched..].iter().position(|byte| *byte == b'\n') {
                break self.unread.split_to(searched + end + 1);
            }
            searched = self.unread.len();
            if searched > MAX_LINE_BYTES {
                let host = &self.server.url().host;
                let problem = format!("ClickHouse at {host} answers with a line longer than 4 MiB");
                return Err(Failure::new(problem, "check that this is ClickHouse's HTTP port"));
            }
            match self.reply.chunk().await? {
                Some(chunk) => self.unread.extend_from_slice(&chunk),
                None if self.unread.is_empty() => return Ok(None),
                None => break self.unread.split(),
            }
        };
        let values = serde_json::from_slice::<Vec<Value>>(&line).ok();
        let is_error =
            |values: &Vec<Value>| matches!(&values[..], [Value::String(one)] if one.starts_with("Code: "));
        if let Some(value) =
            values.filter(|values| !is_error(values)).and_then(|values| read(&mut Row(values.into_iter())))
        {
            return Ok(Some(value));
        }
        let rest = self.reply.short_body().await.unwrap_or_default();
        Err(self.server.refusal(self.reply.head.status, &[&line[..], &self.unread, &rest].concat()))
    }
}

impl Row {
    pub(crate) fn value(&mut self) -> Option<Value> {
        self.0.next()
    }

    pub(crate) fn array(&mut self) -> Option<Self> {
        if let Value::Array(values) = self.value()? { Some(Self(values.into_iter())) } else { None }
    }

    pub(crate) fn text(&mut self) -> Option<String> {
        if let Value::String(text) = self.value()? { Some(text) } else { None }
    }

    pub(crate) fn parsed<T: std::str::FromStr>(&mut self) -> Option<T> {
        self.text()?.parse().ok()
    }

    /// Some servers put quotes around the wide ones.
    pub(crate) fn number(&mut self) -> Option<u64> {
        match self.value()? {
            Value::String(text) => text.parse().ok(),
            Value::Bool(flag) => Some(flag.into()),
            other => other.as_u64(),
        }
    }

    pub(crate) fn flag(&mut self) -> Option<bool> {
        self.number().map(|number| number != 0)
    }

    /// From milliseconds.
    pub(crate) fn time(&mut self) -> Option<Timestamp> {
        self.number().map(|millis| Timestamp::from_millis(millis.cast_signed()))
    }
}
