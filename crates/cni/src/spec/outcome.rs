//! A plugin's result, in any version.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::version::Version;
use crate::Dns;

/// Kept in the form of 1.1.0, with the keys that we do not know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outcome(Map<String, Value>);

pub(crate) struct Ip {
    pub(crate) address: IpNet,
    pub(crate) gateway: Option<IpAddr>,
    /// An index of [`Outcome::interfaces`].
    pub(crate) interface: Option<usize>,
}

#[derive(Clone, Copy)]
pub(crate) struct Interface<'a> {
    pub(crate) name: &'a str,
    pub(crate) mac: &'a str,
    pub(crate) in_sandbox: bool,
}

impl Outcome {
    /// The form tells the version, so one that is missing or wrong does no harm.
    pub(crate) fn read(value: Value) -> Result<Self, String> {
        let mut result = match value {
            Value::Null => Map::new(),
            Value::Object(result) => result,
            _ => return Err("it is not a JSON object".into()),
        };
        result.retain(|key, value| key != "cniVersion" && !value.is_null());
        for key in ["interfaces", "ips", "routes"] {
            if result.get(key).is_some_and(|list| !list.is_array()) {
                return Err(format!("its \"{key}\" is not a list"));
            }
        }
        for old in ["ip4", "ip6"].map(|key| result.remove(key)).into_iter().flatten() {
            let mut ip = json!({"address": old["ip"]});
            if old["gateway"].is_string() {
                ip["gateway"] = old["gateway"].clone();
            }
            append(&mut result, "ips", [ip]);
            append(&mut result, "routes", old["routes"].as_array().into_iter().flatten().cloned());
        }
        if let Some(Value::Array(ips)) = result.get_mut("ips") {
            ips.retain(|ip| !ip.is_null());
            ips.iter_mut().filter_map(Value::as_object_mut).for_each(|ip| drop(ip.remove("version")));
        }
        let outcome = Self(result);
        for ip in outcome.list("ips") {
            let Some(Ip { interface, .. }) = read_ip(ip) else {
                return Err(format!("{} is not an address with a prefix length", ip["address"]));
            };
            if let Some(index) = interface.filter(|index| *index >= outcome.list("interfaces").len()) {
                return Err(format!("an address names interface {index}, which it does not list"));
            }
        }
        Ok(outcome)
    }

    /// Below 0.3.0 this keeps the first address of each family.
    pub(crate) fn in_version(&self, version: Version) -> Value {
        let mut result = Value::Object(self.0.clone());
        let family =
            |ip: &Value, key| if ip[key].as_str().is_some_and(|text| text.contains(':')) { "6" } else { "4" };
        if version < Version::V0_3 {
            result = json!({"dns": self.0.get("dns").unwrap_or(&json!({}))});
            for ip in self.list("ips").iter().rev() {
                let wanted = family(ip, "address");
                let routes: Vec<_> =
                    self.list("routes").iter().filter(|route| family(route, "dst") == wanted).collect();
                let mut old = json!({"ip": ip["address"], "routes": routes});
                if ip["gateway"].is_string() {
                    old["gateway"] = ip["gateway"].clone();
                }
                result[format!("ip{wanted}")] = old;
            }
        } else if version < Version::V1_0 {
            for ip in result.get_mut("ips").and_then(Value::as_array_mut).into_iter().flatten() {
                let family = family(ip, "address");
                ip.as_object_mut().map(|ip| ip.insert("version".into(), family.into()));
            }
        }
        result["cniVersion"] = version.to_string().into();
        result
    }

    pub(crate) fn ips(&self) -> impl Iterator<Item = Ip> {
        self.list("ips").iter().filter_map(read_ip)
    }

    /// A null among them has an empty name.
    pub(crate) fn interfaces(&self) -> impl Iterator<Item = Interface<'_>> {
        self.list("interfaces").iter().map(|interface| {
            let text = |key| interface[key].as_str().unwrap_or_default();
            Interface { name: text("name"), mac: text("mac"), in_sandbox: !text("sandbox").is_empty() }
        })
    }

    pub(crate) fn routes(&self) -> impl Iterator<Item = IpNet> {
        self.list("routes").iter().filter_map(|route| route["dst"].as_str()?.parse().ok())
    }

    /// The workload's: those of `ifname`, then of the sandbox's other interfaces, then the rest. Those of `lo`
    /// are not the network's doing.
    pub(crate) fn addresses(&self, ifname: &str) -> Vec<IpNet> {
        let rank = |ip: &Ip| match ip.interface.and_then(|index| self.interfaces().nth(index)) {
            None => 0,
            Some(Interface { name, in_sandbox: true, .. }) => 1 - u8::from(name == ifname),
            Some(_) => 2,
        };
        let mut ips: Vec<_> = self.ips().filter(|ip| !ip.address.addr().is_loopback()).collect();
        ips.sort_by_key(rank);
        ips.iter().map(|ip| ip.address).collect()
    }

    /// `ifname`, unless the plugins put the first address on another interface of the sandbox.
    pub(crate) fn interface<'a>(&'a self, ifname: &'a str) -> &'a str {
        let first = self.addresses(ifname).first().copied();
        let holder = self
            .ips()
            .find(|ip| Some(ip.address) == first)
            .and_then(|ip| self.interfaces().nth(ip.interface?));
        holder
            .filter(|holder| holder.in_sandbox && !holder.name.is_empty())
            .map_or(ifname, |holder| holder.name)
    }

    pub(crate) fn dns(&self) -> Dns {
        let dns = self.0.get("dns").unwrap_or(&Value::Null);
        let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        let list = |key| dns[key].as_array().into_iter().flatten().filter_map(text).collect::<Vec<_>>();
        let searches = Some(list("search")).filter(|searches| !searches.is_empty());
        Dns {
            servers: list("nameservers"),
            searches: searches.unwrap_or_else(|| text(&dns["domain"]).into_iter().collect()),
            options: list("options"),
        }
    }

    /// With what a later plugin of the chain has made.
    pub(crate) fn extended(mut self, later: &Self) -> Self {
        let offset = self.list("interfaces").len();
        let shift = |ip: &Value| {
            let mut ip = ip.clone();
            if let Some(index) = ip["interface"].as_u64() {
                ip["interface"] = (index + offset as u64).into();
            }
            ip
        };
        append(&mut self.0, "interfaces", later.list("interfaces").iter().cloned());
        append(&mut self.0, "ips", later.list("ips").iter().map(shift));
        append(&mut self.0, "routes", later.list("routes").iter().cloned());
        if later.dns() != Dns::default() {
            self.0.extend(later.0.get("dns").map(|dns| ("dns".to_owned(), dns.clone())));
        }
        self
    }

    fn list(&self, key: &str) -> &[Value] {
        self.0.get(key).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }
}

fn read_ip(ip: &Value) -> Option<Ip> {
    Some(Ip {
        address: ip["address"].as_str()?.parse().ok()?,
        gateway: ip["gateway"].as_str().and_then(|text| text.parse().ok()),
        // 0.3.0 wrote -1 for none.
        interface: ip["interface"].as_u64().and_then(|index| index.try_into().ok()),
    })
}

fn append(result: &mut Map<String, Value>, key: &str, more: impl IntoIterator<Item = Value>) {
    if let Value::Array(list) = result.entry(key).or_insert(json!([])) {
        list.extend(more);
    }
}
