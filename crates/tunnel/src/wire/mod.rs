//! The formats on the wire. Each takes bytes as they come, in pieces of any size.

pub(crate) mod connect;
pub(crate) mod grpc;
pub(crate) mod hpack;
pub(crate) mod http2;
pub(crate) mod identifiers;
pub(crate) mod packet;
#[cfg(test)]
mod tests;

/// The names in a link's metadata.
pub(crate) mod metadata {
    pub(crate) const AGENT_ID: &str = "agentid";
    pub(crate) const IDENTIFIERS: &str = "agentidentifiers";
    pub(crate) const AUTHORIZATION: &str = "authorization";
    pub(crate) const SERVER_ID: &str = "serverid";
    pub(crate) const SERVER_COUNT: &str = "servercount";
    /// One for each server that the agent has a link to. Such a server only says who it is.
    pub(crate) const LINKED: &str = "podwire-linked";
    /// Its presence offers or accepts credit, half-close and abort. Its value is the credit with which each
    /// tunnel may begin to send to the header's sender.
    pub(crate) const CREDIT: &str = "podwire-credit";
}

/// Splits `host:port` or `[host]:port`.
pub fn split_address(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.strip_suffix(']')?,
        None => Some(host).filter(|host| !host.contains(':'))?,
    };
    let is_plain = !host.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit());
    Some((host, port.parse().ok()?)).filter(|_| is_plain)
}
