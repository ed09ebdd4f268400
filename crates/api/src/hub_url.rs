//! Where a hub is, and the way to a TLS connection with it.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use http::header::{AUTHORIZATION, HOST, HeaderName, HeaderValue};
use http::uri::Authority;
use podwire_model::ParseError;
use podwire_tls::ServerName;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::credentials::Access;

/// For each of resolving, and connecting with the handshake.
const STEP_TIME: Duration = Duration::from_secs(5);
/// Of one name. More would be a mistake in the name, not a set of replicas.
const MAX_ADDRESSES: usize = 16;
const HTTPS_PORT: u16 = 443;

/// `https://HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HubUrl {
    name: ServerName<'static>,
    port: u16,
}

impl HubUrl {
    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    pub(crate) async fn resolve(&self) -> Result<Vec<SocketAddr>, String> {
        let host = self.name.to_str();
        let found = timeout(STEP_TIME, lookup_host((&*host, self.port))).await;
        let found = found.map_err(|_| "the resolver does not answer".to_owned())?;
        let mut addresses: Vec<_> = found.map_err(|cause| cause.to_string())?.take(MAX_ADDRESSES).collect();
        addresses.sort_unstable();
        addresses.dedup();
        Ok(addresses)
    }

    pub(crate) async fn connect_to_any(&self, access: &Access) -> Result<TlsStream<TcpStream>, String> {
        if let Some(forward) = &access.through {
            return self.connect(forward.address, access).await;
        }
        let mut causes = Vec::new();
        for address in self.resolve().await? {
            match self.connect(address, access).await {
                Ok(stream) => return Ok(stream),
                Err(cause) => causes.push(cause),
            }
        }
        causes.dedup();
        Err(causes.join("; "))
    }

    pub(crate) async fn connect(
        &self,
        to: SocketAddr,
        access: &Access,
    ) -> Result<TlsStream<TcpStream>, String> {
        let steps = async {
            let stream = TcpStream::connect(to).await.map_err(|cause| cause.to_string())?;
            stream.set_nodelay(true).map_err(|cause| cause.to_string())?;
            TlsConnector::from(access.tls.clone()).connect(self.name.clone(), stream).await.map_err(|cause| {
                format!("TLS failed: {cause}; its certificate must name this host, and come from --hub-ca")
            })
        };
        timeout(STEP_TIME, steps).await.unwrap_or_else(|_| Err(format!("no answer in {STEP_TIME:?}")))
    }

    pub(crate) fn headers(&self, access: &Access) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        let host = HeaderValue::try_from(self.authority()).ok().map(|host| (HOST, host));
        let bearer = access.token.as_ref().and_then(|token| {
            let mut value = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
            value.set_sensitive(true);
            Some((AUTHORIZATION, value))
        });
        host.into_iter().chain(bearer)
    }

    fn authority(&self) -> String {
        match &self.name {
            ServerName::IpAddress(ip) => SocketAddr::new(IpAddr::from(*ip), self.port).to_string(),
            name => format!("{}:{}", name.to_str(), self.port),
        }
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
            Some(Self { name: host.try_into().ok()?, port })
        };
        read()
            .ok_or_else(|| ParseError::new(text, "a hub's URL, such as https://podwire-hub.podwire.svc:7443"))
    }
}

impl fmt::Display for HubUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}", self.authority())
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
