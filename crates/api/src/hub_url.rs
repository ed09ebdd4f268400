//! Where a hub is, and the way to a TLS connection with it.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use http::header::{AUTHORIZATION, HOST, HeaderName, HeaderValue};
use http::uri::Authority;
use podwire_http::{ConnectError, Host, Stream};
use podwire_model::ParseError;

use crate::credentials::Access;

const HTTPS_PORT: u16 = 443;

/// `https://HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HubUrl(Host);

impl HubUrl {
    pub(crate) fn port(&self) -> u16 {
        self.0.port
    }

    pub(crate) async fn resolve(&self) -> Result<Vec<SocketAddr>, String> {
        self.0.resolve().await.map_err(|cause| cause.to_string())
    }

    pub(crate) async fn connect_to_any(&self, access: &Access) -> Result<impl Stream + use<>, String> {
        let addresses = match &access.through {
            Some(forward) => vec![forward.address],
            None => self.resolve().await?,
        };
        self.connect(&addresses, access).await
    }

    pub(crate) async fn connect(
        &self,
        to: &[SocketAddr],
        access: &Access,
    ) -> Result<impl Stream + use<>, String> {
        self.0.connect(to, Some(access.tls.clone())).await.map_err(|error| match error {
            ConnectError::Tls(_) => {
                format!("{error}; its certificate must name this host, and come from --hub-ca")
            }
            _ => error.to_string(),
        })
    }

    pub(crate) fn headers(&self, access: &Access) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        let host = HeaderValue::try_from(self.0.to_string()).ok().map(|host| (HOST, host));
        let bearer = access.token.as_ref().and_then(|token| {
            let mut value = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
            value.set_sensitive(true);
            Some((AUTHORIZATION, value))
        });
        host.into_iter().chain(bearer)
    }
}

impl FromStr for HubUrl {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let read = || {
            let lower = text.trim().to_ascii_lowercase();
            let rest = lower.strip_prefix("https://").unwrap_or(&lower).trim_end_matches('/');
            let authority: Authority = rest.parse().ok()?;
            let port = match rest.strip_prefix(authority.host())? {
                "" => HTTPS_PORT,
                _ => authority.port_u16().filter(|port| *port != 0)?,
            };
            let host = authority.host().trim_matches(['[', ']']).to_owned();
            Some(Self(Host { name: host.try_into().ok()?, port }))
        };
        read()
            .ok_or_else(|| ParseError::new(text, "a hub's URL, such as https://podwire-hub.podwire.svc:7443"))
    }
}

impl fmt::Display for HubUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_read_as_people_type_it_but_never_without_tls() {
        let read = |text: &str| text.parse::<HubUrl>().map(|url| url.to_string()).ok();
        assert_eq!(read(" HTTPS://Hub.example/ ").unwrap(), "https://hub.example:443");
        assert_eq!(read("[fd00::1]:7443").unwrap(), "https://[fd00::1]:7443");
        for bad in ["", "http://hub", "https://hub/v1", "https://me@hub", "hub:99999", "hub:0", "fd00::1"] {
            assert_eq!(read(bad), None, "{bad}");
        }
    }
}
