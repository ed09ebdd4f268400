//! The URLs of `--export`.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use podwire_http::Host;

use crate::Failure;

const FORMS: &str = "use file:PATH, ipfix://HOST:PORT, otlp+http(s)://HOST:PORT, s3://BUCKET/PREFIX or clickhouse+http(s)://USER@HOST:PORT/DATABASE";

/// Where records go. No URL holds a secret, so its text may be logged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    File(PathBuf),
    StandardOutput,
    Ipfix(Host),
    Otlp(HttpUrl),
    /// Its path is the database.
    ClickHouse(HttpUrl),
    Bucket(BucketUrl),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketUrl {
    pub bucket: String,
    /// With no slash at either end.
    pub prefix: String,
}

impl FromStr for BucketUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = text.trim().split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("s3"));
        let (_, rest) =
            url.ok_or("it is not s3://BUCKET/PREFIX; another server than Amazon's goes in AWS_ENDPOINT_URL")?;
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |part: &str| {
            !part.trim_matches('.').is_empty()
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.=".contains(c))
        };
        let parts = Vec::from_iter(prefix.split('/').filter(|part| !part.is_empty()));
        if !is_plain(bucket) || !parts.iter().all(|part| is_plain(part)) {
            return Err("a bucket and its prefix are made of letters, digits and - _ . = /; keys go in AWS_ACCESS_KEY_ID and \
                        AWS_SECRET_ACCESS_KEY, and a server in AWS_ENDPOINT_URL".into());
        }
        Ok(Self { bucket: bucket.to_owned(), prefix: parts.join("/") })
    }
}

impl fmt::Display for BucketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}{}{}", self.bucket, if self.prefix.is_empty() { "" } else { "/" }, self.prefix)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpUrl {
    pub(crate) is_tls: bool,
    pub user: Option<String>,
    pub host: Host,
    /// With no slash at either end.
    pub path: String,
}

/// The errors never repeat the text, in which someone may have put a password.
impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once(':').ok_or(format!("it names no format: {FORMS}"))?;
        let (scheme, after_slashes) = (scheme.to_ascii_lowercase(), rest.strip_prefix("//"));
        match (scheme.as_str(), after_slashes) {
            ("file", _) => match after_slashes.unwrap_or(rest) {
                "" => {
                    Err("it names no file: use file:/var/log/podwire.jsonl, or file:- for standard output"
                        .into())
                }
                "-" | "/dev/stdout" => Ok(Self::StandardOutput),
                path => Ok(Self::File(path.into())),
            },
            ("s3", _) => text.parse().map(Self::Bucket),
            ("ipfix" | "ipfix+udp", Some(host)) => {
                read_host(host.trim_end_matches('/'), 4739).map(Self::Ipfix)
            }
            ("otlp+http" | "otlp+https", Some(rest)) => {
                let is_tls = scheme.ends_with('s');
                let mut url = HttpUrl::read(rest, is_tls, if is_tls { 443 } else { 4318 })?;
                if url.user.is_some() {
                    return Err(NO_OTLP_USER.into());
                }
                if !url.path.ends_with("v1/logs") {
                    url.path = format!("{}/v1/logs", url.path).trim_start_matches('/').to_owned();
                }
                Ok(Self::Otlp(url))
            }
            ("clickhouse+http" | "clickhouse+https", _) => HttpUrl::of_clickhouse(text).map(Self::ClickHouse),
            _ => Err(format!("its format is unknown: {FORMS}")),
        }
    }
}

const NO_OTLP_USER: &str = "it holds a user: put an Authorization header in --otlp-headers-file instead";

impl HttpUrl {
    /// `[clickhouse+]http(s)://[USER@]HOST[:PORT][/DATABASE]`.
    pub fn of_clickhouse(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let mut url = match scheme.to_ascii_lowercase().trim_start_matches("clickhouse+") {
            "http" => Self::read(rest, false, 8123)?,
            "https" => Self::read(rest, true, 8443)?,
            _ => {
                return Err(
                    "it is not ClickHouse's HTTP address: use http(s)://USER@HOST:PORT/DATABASE".into()
                );
            }
        };
        if url.path.is_empty() {
            url.path = "podwire".into();
        }
        Self::database(&url.path).map(|_| url)
    }

    /// A name that needs no escape in SQL.
    pub fn database(name: &str) -> Result<String, String> {
        let is_plain =
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        is_plain
            .then(|| name.to_owned())
            .ok_or("a database's name is made of letters, digits, _ and -".into())
    }

    fn read(text: &str, is_tls: bool, usual_port: u16) -> Result<Self, String> {
        let (user, rest) = text.rsplit_once('@').map_or((None, text), |(user, rest)| (Some(user), rest));
        if user.is_some_and(|user| user.contains(':')) || text.contains(['?', '#']) {
            return Err("it holds a password or a query, which any user of this machine could read: \
                        use --clickhouse-password-file or --otlp-headers-file"
                .into());
        }
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        let user = user.map(|user| percent_decode_str(user).decode_utf8_lossy().into_owned());
        if !path.chars().all(|c| c.is_ascii_graphic())
            || user.iter().any(|user| user.contains(char::is_control))
        {
            return Err("it holds a space or a control character: write that as %20, or leave it out".into());
        }
        Ok(Self { is_tls, user, host: read_host(host, usual_port)?, path: path.trim_matches('/').to_owned() })
    }
}

fn read_host(text: &str, usual_port: u16) -> Result<Host, String> {
    let read = || {
        let (name, port) = match text.strip_prefix('[') {
            Some(rest) => rest.split_once(']').filter(|(ip, _)| ip.parse::<Ipv6Addr>().is_ok())?,
            None => text.split_at(text.find(':').unwrap_or(text.len())),
        };
        let port = if port.is_empty() { usual_port } else { port.strip_prefix(':')?.parse().ok()? };
        Some(Host { name: name.to_ascii_lowercase().try_into().ok()?, port }).filter(|_| port != 0)
    };
    read().ok_or(
        "its host is not a name or an address with a port, such as collector:4739 or [fd00::1]:4318".into(),
    )
}

pub(crate) async fn resolve(host: &Host) -> Result<Vec<SocketAddr>, Failure> {
    host.resolve().await.map_err(|cause| {
        Failure::new(
            format!("cannot resolve {}: {cause}", host.name.to_str()),
            "check the name, and this host's resolver",
        )
    })
}

/// Without its user, who may change while the receiver stays the same.
impl fmt::Display for HttpUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}/{}", if self.is_tls { "https" } else { "http" }, self.host, self.path)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::StandardOutput => f.write_str("file:-"),
            Self::Ipfix(host) => write!(f, "ipfix://{host}"),
            Self::Bucket(url) => url.fmt(f),
            Self::Otlp(url) => write!(f, "otlp+{url}"),
            Self::ClickHouse(url) => write!(f, "clickhouse+{url}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_read_as_people_type_it() {
        for (typed, written) in [
            ("file:flows.jsonl", "file:flows.jsonl"),
            (" FILE:///var/log/Flows.jsonl\r", "file:/var/log/Flows.jsonl"),
            ("file:/dev/stdout", "file:-"),
            ("ipfix://Collector/", "ipfix://collector:4739"),
            ("ipfix://[fd00::1]:2055", "ipfix://[fd00::1]:2055"),
            ("otlp+http://otel", "otlp+http://otel:4318/v1/logs"),
            ("otlp+http://otel:80/v1/logs/", "otlp+http://otel:80/v1/logs"),
            ("otlp+https://logs.example/otlp", "otlp+https://logs.example:443/otlp/v1/logs"),
            ("clickhouse+http://ch", "clickhouse+http://ch:8123/podwire"),
            ("clickhouse+https://me%40x@ch/prod-1/", "clickhouse+https://ch:8443/prod-1"),
        ] {
            assert_eq!(typed.parse::<Target>().unwrap().to_string(), written);
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_being_repeated() {
        for bad in [
            "hunter2",
            "file:",
            "kafka://me:hunter2@broker",
            "ipfix://hunter2:0",
            "ipfix://fd00::1",
            "otlp+http://me:hunter2@otel",
            "otlp+http://hunter2@otel",
            "otlp+http://otel/a hunter2",
            "clickhouse+http://me:hunter2@ch",
            "clickhouse+http://me:hunter2/x@ch",
            "clickhouse+http://ch/?password=hunter2",
            "clickhouse+http://ch/a`hunter2",
        ] {
            assert!(!bad.parse::<Target>().unwrap_err().contains("hunter2"), "{bad}");
        }
    }
}
