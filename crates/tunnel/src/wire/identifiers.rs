//! What an agent says that it can reach, written as a URL's query: `host=n1&cidr=10.244.1.0/24`.

use ipnet::IpNet;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Identifiers {
    /// The values of `ipv4`, `ipv6` and `host`, which are matched as text.
    pub(crate) hosts: Vec<String>,
    pub(crate) ranges: Vec<IpNet>,
    pub(crate) is_default_route: bool,
    /// A server passes over these, as Konnectivity's does. An agent refuses to start.
    pub(crate) unknown_keys: Vec<String>,
    /// Konnectivity never reads a `cidr`, so a manifest that works with it may hold a wrong one.
    pub(crate) bad_ranges: Vec<String>,
}

impl Identifiers {
    pub(crate) fn parse(query: &str) -> Result<Self, String> {
        let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
        if query.contains(';') || !query.split('%').skip(1).all(is_escape) {
            return Err("the identifiers are not a URL query such as host=n1&ipv4=192.0.2.7".to_owned());
        }
        let (mut found, mut default_route) = (Self::default(), None);
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*key {
                "ipv4" | "ipv6" | "host" => found.hosts.push(value.into_owned()),
                "cidr" => match value.parse::<IpNet>() {
                    Ok(range) => found.ranges.push(range.trunc()),
                    Err(_) => found.bad_ranges.push(value.into_owned()),
                },
                "default-route" => _ = default_route.get_or_insert(value),
                _ => found.unknown_keys.push(key.into_owned()),
            }
        }
        found.is_default_route =
            matches!(default_route.as_deref(), Some("1" | "t" | "T" | "true" | "True" | "TRUE"));
        Ok(found)
    }
}
