//! Open vSwitch's kernel data path, with conntrack zones laid out as OVN-Kubernetes has them: one for each
//! workload, where Services are translated; one for the gateway router's SNAT; and 64000, where the node's
//! external bridge commits the translated connection again. The rules are ours, and OVN does not run.

use std::net::IpAddr;

use podwire_lab::{Guest, Host, Lab, Node, Process, wait_until};

use crate::platform::{BACKEND_PORT, MAPPED_PORT, NODE_PORT, Platform, Workload, unit};
use crate::support::{Agent, service_v4, service_v6};

const GATEWAY_ZONE: u16 = 100;
const BRIDGE_ZONE: u16 = 64000;
const ROUTER: &str = "02:00:00:00:01:01";
const FOLDERS: &str = "export OVS_RUNDIR=/run OVS_DBDIR=/run OVS_LOGDIR=/run OVS_SYSCONFDIR=/run";

fn mac(host: &Host, link: &str) -> String {
    let links: serde_json::Value =
        serde_json::from_str(&host.run("ip", &["-j", "link", "show", link])).unwrap();
    links[0]["address"].as_str().unwrap().to_owned()
}

/// Puts the node's link and its guests' into the bridge `breth0`, which takes over the node's addresses.
fn start_switch(node: &Node, guests: &[&Guest]) -> [Process; 2] {
    let schema = "$(dirname $(command -v ovsdb-tool))/../share/openvswitch/vswitch.ovsschema";
    let spawn = |script: &str| node.spawn("sh", &["-c", &format!("{FOLDERS}; {script}")]);
    let database = spawn(&format!(
        "ovsdb-tool create /run/conf.db {schema} && exec ovsdb-server --remote=punix:/run/db.sock"
    ));
    wait_until("the switch's database", || node.path("/run/db.sock").exists());
    node.sh(&format!("{FOLDERS}; ovs-vsctl --retry --no-wait init"));
    let switch = spawn("exec ovs-vswitchd");

    let mut ports = String::from("-- add-port breth0 eth0");
    for (number, guest) in (1..).zip(guests) {
        ports += &format!(" -- add-port breth0 guest{number}");
        node.ip(&format!("address flush dev guest{number}"));
        guest.ip(&format!(
            "neighbour replace 10.101.{number}.1 lladdr {ROUTER} dev eth0
             neighbour replace fd00:101:{number}::1 lladdr {ROUTER} dev eth0"
        ));
    }
    let own = mac(node, "eth0");
    node.sh(&format!(
        "{FOLDERS}; ovs-vsctl add-br breth0 -- set bridge breth0 fail-mode=secure other-config:hwaddr={own} {ports}"
    ));
    node.ip(&format!(
        "address flush dev eth0
         address add {}/24 dev breth0
         address add {}/64 dev breth0 nodad
         link set breth0 up",
        node.ipv4(),
        node.ipv6()
    ));
    [database, switch]
}

/// The last two guests are the Service's backends, and the first of those has the node's port.
fn rules(node: &Node, outside: &Host, guests: &[&Guest]) -> String {
    let to_outside =
        format!("mod_dl_src:{},mod_dl_dst:{},output:eth0", mac(node, "eth0"), mac(outside, "br0"));
    let mut rules = vec![];
    for neighbours in ["arp", "icmp6"] {
        rules.push(format!("priority=200,{neighbours},in_port=eth0 actions=LOCAL"));
        rules.push(format!("priority=200,{neighbours},in_port=LOCAL actions=output:eth0"));
    }
    let backends = &guests[guests.len() - 2..];
    for (service, ip, dst, v) in [(service_v4(), "ip", "nw_dst", ""), (service_v6(), "ipv6", "ipv6_dst", "6")]
    {
        let at = |host: &Host, port| if service.is_ipv4() { host.v4(port) } else { host.v6(port) };
        let (vip, own): (IpAddr, IpAddr) = (service.ip(), at(node, 0).ip());
        for (zone, guest) in (1..).zip(guests) {
            let (port, address) = (format!("guest{zone}"), at(guest, 0).ip());
            for (parity, backend) in backends.iter().enumerate() {
                let nat = format!("nat(dst={})", at(backend, BACKEND_PORT));
                rules.extend(["tcp", "udp"].map(|proto| {
                    format!(
                        "priority=110,in_port={port},{proto}{v},{dst}={vip},tp_src={parity}/1 \
                         actions=ct(commit,zone={zone},{nat},table=1)"
                    )
                }));
            }
            let deliver = format!("mod_dl_src:{ROUTER},mod_dl_dst:{},output:{port}", mac(guest, "eth0"));
            rules.extend([
                format!("priority=100,in_port={port},{ip} actions=ct(commit,zone={zone},nat,table=1)"),
                format!(
                    "table=1,priority=100,{ip},{dst}={address} actions=ct(commit,zone={zone},nat,table=2)"
                ),
                format!("table=2,{ip},{dst}={address} actions={deliver}"),
            ]);
        }
        for proto in ["tcp", "udp"] {
            let nat = format!("nat(dst={})", at(backends[0], MAPPED_PORT));
            rules.extend([
                format!(
                    "priority=110,in_port=eth0,{proto}{v},tp_dst={NODE_PORT} \
                     actions=ct(commit,zone={GATEWAY_ZONE},{nat},table=1)"
                ),
                format!("table=3,priority=110,{proto}{v},tp_src={NODE_PORT} actions={to_outside}"),
            ]);
        }
        let mark = |mark| format!("ct(commit,zone={BRIDGE_ZONE},exec(set_field:{mark}->ct_mark))");
        rules.extend([
            format!("table=1,priority=50,{ip} actions=ct(commit,zone={GATEWAY_ZONE},nat(src={own}),table=3)"),
            format!("table=3,priority=100,{ip} actions={},{to_outside}", mark(1)),
            format!("priority=100,in_port=LOCAL,{ip} actions={},output:eth0", mark(2)),
            format!("priority=50,in_port=eth0,{ip} actions=ct(zone={BRIDGE_ZONE},nat,table=4)"),
            format!("table=4,priority=100,{ip},ct_mark=1 actions=ct(zone={GATEWAY_ZONE},nat,table=1)"),
            format!("table=4,priority=50,{ip} actions=LOCAL"),
        ]);
    }
    rules.join("\n")
}

#[test]
#[ignore = "needs Open vSwitch: make test-data-planes"]
fn nat_in_several_zones() {
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().start();
    let guests = ["red", "blue", "web", "spare"].map(|name| unit(&node, name).start());
    let guests = guests.each_ref();
    let _daemons = start_switch(&node, &guests);
    std::fs::write(node.path("/run/rules"), rules(&node, lab.outside(), &guests)).unwrap();
    node.sh(&format!("{FOLDERS}; ovs-ofctl add-flows breth0 /run/rules"));
    let agent = Agent::start(&node, &[]);

    let [red, blue, web, spare] = guests.map(|guest| Workload::unit(&agent, guest));
    let mapped = Some(web.clone());
    Platform { mapped, ..Platform::new(&lab, [red, blue], &[web, spare]) }.check();

    let table = node.sh("cat /proc/net/nf_conntrack");
    for zone in [1, GATEWAY_ZONE, BRIDGE_ZONE] {
        assert!(table.contains(&format!(" zone={zone} ")), "{table}");
    }
}
