//! The bridge, the veth pair, and their addresses and routes.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::time::Duration;

use ipnet::IpNet;
use podwire_kernel::{Link, LinkChange, Links, Mac, Namespace, Route, Veth};
use serde_json::{Value, json};

use super::ipam::Lease;
use super::settings::Settings;
use super::{Owner, forwarding};
use crate::error::Kernel;
use crate::files::{if_exists, wait_for};
use crate::nftables::Ip;
use crate::remains::reservations::Reservation;
use crate::spec::outcome::Outcome;
use crate::{Context, Error, ErrorKind, Result};

/// The kernel may take a second to notice a carrier, and duplicate address detection two more.
const SETTLING: Duration = Duration::from_secs(5);

/// A veth pair that is on its way to being usable.
pub(super) struct Wiring<'a> {
    node: &'a mut Links,
    namespace: &'a mut Namespace,
    owner: &'a Owner<'a>,
    settings: &'a Settings,
    bridge: Link,
}

impl<'a> Wiring<'a> {
    pub(super) fn connect(
        node: &'a mut Links,
        namespace: &'a mut Namespace,
        owner: &'a Owner<'a>,
        settings: &'a Settings,
    ) -> Result<Self> {
        let bridge = bridge(node, settings)?;
        let veth = Veth {
            name: &owner.veth,
            master: Some(bridge.index),
            mtu: settings.mtu,
            peer_name: owner.ifname,
            peer_namespace: Some(namespace),
        };
        node.add_veth(&veth).kernel()?;
        // A port needs no IPv6 of its own, and each that has it makes the next one slower to add.
        let _ = sysctl(&format!("ipv6/conf/{}/disable_ipv6", owner.veth), "1");
        Ok(Self { node, namespace, owner, settings, bridge })
    }

    /// Returns the result.
    pub(super) fn configure(&mut self, leases: &[Lease], netns: &Path) -> Result<Value> {
        let Self { owner, settings, .. } = *self;
        for lease in leases {
            self.node.forget_neighbour(self.bridge.index, lease.address.addr()).kernel()?;
            if settings.is_gateway {
                self.serve_as_gateway(lease)?;
            }
        }
        if leases.iter().any(|lease| lease.address.addr().is_ipv6()) {
            let set = |key, value| sysctl(&format!("ipv6/conf/{}/{key}", owner.ifname), value);
            let detect = if settings.detect_duplicates { "1" } else { "0" };
            let prepare =
                || set("accept_dad", detect).and(set("ndisc_notify", "1")).and(set("disable_ipv6", "0"));
            self.namespace.within(prepare).kernel()??;
        }
        let (outer, inner) =
            (existing(self.node, &owner.veth)?, existing(self.namespace.links(), owner.ifname)?);
        let alias = format!("{} {}", owner.id, owner.network);
        let alias = alias.get(..255).unwrap_or(&alias);
        let port = LinkChange {
            alias: Some(alias),
            hairpin: settings.hairpin,
            isolated: settings.isolated,
            ..LinkChange::default()
        };
        self.node.set_up(outer.index, port).kernel()?;

        let mac =
            settings.mac.or_else(|| leases.first().map(|lease| mac_of(lease.address.addr()))).or(inner.mac);
        let inside = self.namespace.links();
        inside.set_up(Links::LOOPBACK, LinkChange::default()).kernel()?;
        inside.set_up(inner.index, LinkChange { mac, ..LinkChange::default() }).kernel()?;
        for lease in leases {
            inside.add_address(inner.index, lease.address, settings.detect_duplicates).kernel()?;
        }
        let mut added = Vec::new();
        let mut own: Vec<_> = leases.iter().map(|lease| lease.address.trunc()).collect();
        for route in routes(settings, leases) {
            // As with `bridge`, a route overrides those of this interface. An earlier interface keeps its own.
            let add = if own.contains(&route.to.trunc()) { Links::prepend_route } else { Links::add_route };
            if add(inside, inner.index, &route).kernel()? {
                own.push(route.to.trunc());
                let Route { to, via, priority, table, scope, mtu, advmss } = route;
                let all = json!({"dst": to, "gw": via, "priority": priority, "table": table, "scope": scope, "mtu": mtu, "advmss": advmss});
                added.push(crate::spec::json::lower_keys(all));
            }
        }
        let text = |mac: Option<Mac>| mac.map(|mac| mac.to_string()).unwrap_or_default();
        let ip = |lease: &Lease| json!({"address": lease.address, "gateway": lease.gateway, "interface": 2});
        Ok(json!({
            "interfaces": [
                {"name": self.bridge.name, "mac": text(self.bridge.mac)},
                {"name": outer.name, "mac": text(outer.mac), "mtu": outer.mtu},
                {"name": inner.name, "mac": text(mac), "mtu": inner.mtu, "sandbox": netns.to_string_lossy()},
            ],
            "ips": leases.iter().map(ip).collect::<Vec<_>>(),
            "routes": added,
            "dns": settings.dns()?,
        }))
    }

    /// Until the kernel has noticed each carrier, it drops packets.
    pub(super) fn wait_until_usable(&mut self) -> Result<()> {
        let is_running = |links: &mut Links, name| {
            links.get(name).is_ok_and(|link| link.is_some_and(|link| link.is_running))
        };
        let usable = wait_for(SETTLING, || {
            let inside = self.namespace.links();
            let is_tentative = |inside: &mut Links| {
                inside.addresses().is_ok_and(|all| all.iter().any(|each| each.is_tentative))
            };
            let is_usable = is_running(inside, self.owner.ifname)
                && !(self.settings.detect_duplicates && is_tentative(inside))
                && is_running(self.node, &self.owner.veth)
                && is_running(self.node, &self.settings.bridge);
            is_usable.then_some(())
        });
        usable.ok_or_else(|| {
            let (ifname, bridge) = (self.owner.ifname, &self.settings.bridge);
            let message = format!("{ifname} was not usable within {SETTLING:?}; does {bridge} run STP, or another host have the address?");
            Error::new(ErrorKind::Timeout, message)
        })
    }

    fn serve_as_gateway(&mut self, lease: &Lease) -> Result<()> {
        let Some(gateway) = gateway_of(lease) else { return Ok(()) };
        let (index, is_ipv4) = (self.bridge.index, gateway.addr().is_ipv4());
        if !is_ipv4 {
            sysctl(&format!("ipv6/conf/{}/disable_ipv6", self.bridge.name), "0")?;
        }
        if self.node.add_address(index, gateway, false).kernel()? && self.settings.force_address {
            let subnets: Vec<_> = self.settings.ranges.iter().flatten().map(|range| range.subnet).collect();
            let is_rival = |net: &IpNet| {
                let is_in_the_way =
                    if is_ipv4 { net.addr().is_ipv4() } else { net.contains(&gateway.addr()) };
                *net != gateway
                    && is_in_the_way
                    && (net.trunc() == gateway.trunc() || !subnets.contains(&net.trunc()))
            };
            for rival in self
                .node
                .addresses()
                .kernel()?
                .iter()
                .filter(|each| each.link == index && is_rival(&each.net))
            {
                self.node.remove_address(index, rival.net).kernel()?;
            }
            // The first address of a subnet takes the others with it.
            self.node.add_address(index, gateway, false).kernel()?;
        }
        forwarding::switch_on(Ip::of(gateway.addr()))
    }
}

fn bridge(node: &mut Links, settings: &Settings) -> Result<Link> {
    let name = &settings.bridge;
    let bridge = match node.get(name).kernel()? {
        Some(link) => link,
        None => {
            // A bridge with no address of its own takes one from its ports, and changes it as they come.
            let mac = Mac(std::array::from_fn(|at| if at == 0 { 0x0a } else { fastrand::u8(..) }));
            node.add_bridge(name, mac, settings.mtu).kernel()?;
            existing(node, name)?
        }
    };
    if bridge.kind != "bridge" {
        return Err(Error::new(
            ErrorKind::Conflict,
            format!("the link {name} is not a bridge; give \"bridge\" another name"),
        ));
    }
    // One that is up may be the node's uplink, with settings of its own.
    if !bridge.is_up {
        // While its link-local address is tentative, it cannot find a workload for a forwarded packet.
        let _ = sysctl(&format!("ipv6/conf/{name}/accept_dad"), "0");
        // A workload must not become the node's router.
        let _ = sysctl(&format!("ipv6/conf/{name}/accept_ra"), "0");
    }
    if !bridge.is_up || settings.promiscuous {
        node.set_up(bridge.index, LinkChange { promiscuous: settings.promiscuous, ..LinkChange::default() })
            .kernel()?;
    }
    Ok(bridge)
}

fn routes(settings: &Settings, leases: &[Lease]) -> Vec<Route> {
    let anywhere: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    let defaults =
        anywhere.into_iter().filter(|_| settings.is_default_gateway).filter_map(|ip| IpNet::new(ip, 0).ok());
    let is_listed =
        |to: &IpNet| settings.routes.iter().any(|it| it.to == *to && it.via.is_some() && it.table.is_none());
    let defaults = defaults.filter(|to| !is_listed(to));
    let all = settings.routes.iter().copied().chain(defaults.map(|to| Route { to, ..Route::default() }));
    all.filter_map(|route| {
        let lease =
            leases.iter().find(|lease| lease.address.addr().is_ipv4() == route.to.addr().is_ipv4())?;
        Some(Route { via: route.via.or(lease.gateway.filter(|_| route.scope.is_none())), ..route })
    })
    .collect()
}

pub(super) fn problems(
    namespace: &mut Namespace,
    owner: &Owner<'_>,
    settings: &Settings,
    leases: &[Lease],
    made: &Outcome,
) -> Result<Vec<String>> {
    let (mut node, inside) = (Links::open().kernel()?, namespace.links());
    let mut problems = Vec::new();
    let mut up = |links: &mut Links, name: &str| {
        let link = links.get(name).kernel()?;
        if !link.as_ref().is_some_and(|link| link.is_up) {
            problems.push(format!("the link {name} is {}", if link.is_some() { "down" } else { "gone" }));
        }
        Result::<_>::Ok(link)
    };
    let found = (up(&mut node, &settings.bridge)?, up(&mut node, &owner.veth)?, up(inside, owner.ifname)?);
    let (Some(bridge), Some(outer), Some(inner)) = found else { return Ok(problems) };
    if outer.master != Some(bridge.index) {
        problems.push(format!("{} is not a port of {}", outer.name, bridge.name));
    }
    let gateways = leases.iter().filter(|_| settings.is_gateway).filter_map(gateway_of).collect();
    let own: Vec<_> = leases.iter().map(|lease| lease.address).collect();
    for (links, link, wanted) in [(&mut node, bridge, gateways), (&mut *inside, inner, own)] {
        let held = links.addresses().kernel()?;
        let lost = wanted
            .into_iter()
            .filter(|net| !held.iter().any(|each| (each.link, each.net) == (link.index, *net)));
        problems.extend(lost.map(|net| format!("{} has lost the address {net}", link.name)));
    }
    let routed = inside.destinations().kernel()?;
    problems.extend(
        made.routes()
            .filter(|to| !routed.contains(&to.trunc()))
            .map(|to| format!("the route to {to} is gone")),
    );
    Ok(problems)
}

/// In doubt, it does.
pub(super) fn veth_exists(network: &str) -> impl Fn(&Reservation) -> bool {
    move |reservation| {
        let name = super::veth_name(network, &reservation.id, &reservation.ifname);
        !matches!(Links::open().and_then(|mut node| node.get(&name)), Ok(None))
    }
}

/// Sets one below `/proc/sys/net`, unless it has that value: writing some of them walks every link.
pub(super) fn sysctl(key: &str, value: &str) -> Result<()> {
    let path = Path::new("/proc/sys/net").join(key);
    match if_exists(fs::read_to_string(&path)).cannot("read", &path)? {
        Some(present) if present.trim() == value => Ok(()),
        _ => fs::write(&path, value).cannot("write", &path),
    }
}

fn gateway_of(lease: &Lease) -> Option<IpNet> {
    IpNet::new(lease.gateway?, lease.address.prefix_len()).ok()
}

/// The next holder of an address has the same hardware address, so its neighbours' caches stay true.
fn mac_of(ip: IpAddr) -> Mac {
    match ip {
        IpAddr::V4(ip) => {
            let [a, b, c, d] = ip.octets();
            Mac([0x0a, 0x58, a, b, c, d])
        }
        IpAddr::V6(ip) => {
            let [.., a, b, c, d, e] = ip.octets();
            Mac([0x0e, a, b, c, d, e])
        }
    }
}

fn existing(links: &mut Links, name: &str) -> Result<Link> {
    let gone =
        || Error::new(ErrorKind::System, format!("the link {name} was removed as it was being set up"));
    links.get(name).kernel()?.ok_or_else(gone)
}
