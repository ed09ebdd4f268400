//! Who may reach whom, as Kubernetes' own network-policy tests (`test/e2e/network/netpol`) and its
//! documentation (Network Policies) have it. Those tests have the pods a, b and c in each of the namespaces
//! x, y and z, and leave out a pod's traffic to itself.

use podwire_insight::policy::Policies;
use serde_json::{Value, json};

use crate::{blocked, blocked_by, outside, pod, records};

const PODS: [&str; 9] = ["xa", "xb", "xc", "ya", "yb", "yc", "za", "zb", "zc"];

fn policy(namespace: &str, spec: &str) -> String {
    let head = "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy";
    let name = spec.bytes().fold(0_u32, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    format!("---\n{head}\nmetadata: {{name: p{name}, namespace: '{namespace}'}}\nspec: {{{spec}}}\n")
}

fn in_x(spec: &str) -> String {
    policy("x", spec)
}

fn on_xa(rules: &str) -> String {
    in_x(&format!("podSelector: {{matchLabels: {{pod: a}}}}, {rules}"))
}

fn to_xa_from(peers: &str) -> String {
    on_xa(&format!("ingress: [{{from: [{peers}]}}]"))
}

/// `xb` has the address 10.0.1.2.
fn model_pod(name: &str) -> Value {
    let (namespace, own) = name.split_at(1);
    let mut pod = pod(namespace, name, json!({"pod": own}));
    pod["address"] = format!("10.0.{}.{}", name.as_bytes()[0] - b'w', name.as_bytes()[1] - b'`').into();
    pod["namespace_labels"] = json!({"ns": namespace});
    pod["ports"] = [80, 81]
        .map(|port| json!({"name": format!("serve-{port}-tcp"), "port": port, "proto": "tcp"}))
        .into();
    pod
}

/// `table` has terms such as `-*>xa +y*>xa`, of which the last that fits decides. All else is allowed.
#[track_caller]
fn expect(policies: &str, port: &str, table: &str) {
    let read = Policies::read(policies, "default").unwrap();
    let fits = |pattern: &str, pod: &str| pod.starts_with(pattern.trim_end_matches('*'));
    for (from, to) in PODS.iter().flat_map(|from| PODS.map(|to| (*from, to))).filter(|(from, to)| from != to)
    {
        let decisive = table.split_whitespace().rfind(|term| {
            term[1..].split_once('>').is_some_and(|(source, target)| fits(source, from) && fits(target, to))
        });
        let is_allowed = decisive.is_none_or(|term| term.starts_with('+'));
        // Either end's record must be enough.
        for record in records(&model_pod(from), &model_pod(to), port) {
            assert_eq!(
                blocked_by(read.clone(), &[record]).is_empty(),
                is_allowed,
                "{from} to {to} at {port}:\n{policies}"
            );
        }
    }
}

const ALL: &str = "podSelector: {}";
const POD_A: &str = "podSelector: {matchLabels: {pod: a}}";
const POD_B: &str = "podSelector: {matchLabels: {pod: b}}";
const IN_Y: &str = "namespaceSelector: {matchLabels: {ns: 'y'}}";
const NOT_IN_X: &str = "namespaceSelector: {matchExpressions: [{key: ns, operator: NotIn, values: [x]}]}";

#[test]
fn default_policies() {
    expect(&in_x("podSelector: {}, policyTypes: [Ingress]"), "tcp/80", "-*>x*");
    expect(&in_x("podSelector: {}, policyTypes: [Egress]"), "tcp/80", "-x*>*");
    expect(&in_x("podSelector: {}, policyTypes: [Ingress, Egress]"), "tcp/80", "-*>x* -x*>*");
    expect(&in_x("podSelector: {}, ingress: [{}]"), "tcp/81", "");
    expect(&on_xa("policyTypes: [Egress], egress: []"), "tcp/80", "-xa>*");
    let any_pod = to_xa_from("{podSelector: {}, namespaceSelector: {}}");
    expect(&(in_x(ALL) + &any_pod), "tcp/80", "-*>xb -*>xc");
}

#[test]
fn without_policy_types_ingress_always_applies_and_egress_only_with_rules() {
    expect(&in_x(ALL), "tcp/80", "-*>x*");
    expect(&on_xa("egress: []"), "tcp/80", "-*>xa");
    expect(&on_xa("egress: [{ports: [{port: 81}]}]"), "tcp/80", "-*>xa -xa>*");
    expect(&on_xa("policyTypes: [Ingress], ingress: [{}], egress: [{ports: [{port: 81}]}]"), "tcp/80", "");
}

#[test]
fn selectors() {
    let expression = |text: &str| format!("podSelector: {{matchExpressions: [{{{text}}}]}}");
    let b_or_c = expression("key: pod, operator: In, values: [b, c]");
    for (peers, table) in [
        (format!("{{{POD_B}}}"), "-*>xa +xb>xa"),
        (format!("{{{}}}", expression("key: pod, operator: In, values: [b]")), "-*>xa +xb>xa"),
        (format!("{{{POD_B}}}, {{podSelector: {{matchLabels: {{pod: c}}}}}}"), "-*>xa +x*>xa"),
        (format!("{{{ALL}}}"), "-y*>xa -z*>xa"),
        ("{namespaceSelector: {matchLabels: {}}}".to_owned(), ""),
        (format!("{{{IN_Y}}}"), "-x*>xa -z*>xa"),
        (
            "{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: 'y'}}}".to_owned(),
            "-x*>xa -z*>xa",
        ),
        (format!("{{{NOT_IN_X}}}, {{{POD_B}}}"), "-xc>xa"),
        (format!("{{{NOT_IN_X}, {POD_B}}}"), "-*>xa +yb>xa +zb>xa"),
        (format!("{{{NOT_IN_X}, {b_or_c}}}"), "-x*>xa -ya>xa -za>xa"),
        (format!("{{{IN_Y}, {POD_A}}}"), "-*>xa +ya>xa"),
        (format!("{{{}}}", expression("key: pod, operator: Exists")), "-y*>xa -z*>xa"),
        (format!("{{{}}}", expression("key: pod, operator: DoesNotExist")), "-*>xa"),
        (format!("{{{}}}", expression("key: absent, operator: NotIn, values: [b]")), "-y*>xa -z*>xa"),
        (String::new(), ""),
    ] {
        expect(&to_xa_from(&peers), "tcp/80", table);
    }
    expect(&in_x("podSelector: {matchLabels: {target: isolated}}"), "tcp/80", "");
}

#[test]
fn ports() {
    let from_y = |port: &str| on_xa(&format!("ingress: [{{from: [{{{IN_Y}}}], ports: [{{port: {port}}}]}}]"));
    expect(&from_y("81"), "tcp/81", "-x*>xa -z*>xa");
    expect(&from_y("81"), "tcp/80", "-*>xa");
    expect(&from_y("81"), "udp/81", "-*>xa");
    expect(&(from_y("81") + &from_y("80")), "tcp/80", "-x*>xa -z*>xa");
    expect(&from_y("serve-80-tcp"), "tcp/80", "-x*>xa -z*>xa");
    expect(&from_y("serve-80-tcp"), "tcp/81", "-*>xa");
    expect(&from_y("serve-80-tcp, protocol: UDP"), "udp/80", "-*>xa");

    let named_egress =
        in_x("podSelector: {}, policyTypes: [Egress], egress: [{ports: [{port: serve-80-tcp}]}]");
    expect(&named_egress, "tcp/80", "");
    expect(&named_egress, "tcp/81", "-x*>*");
    let any_tcp = on_xa("ingress: [{ports: [{protocol: TCP}]}]");
    expect(&any_tcp, "tcp/80", "");
    expect(&any_tcp, "udp/80", "-*>xa");
    expect(&on_xa("ingress: [{ports: [{protocol: SCTP, port: 80}]}]"), "tcp/80", "-*>xa");
    let only_80 = in_x("podSelector: {}, ingress: [{ports: [{port: 80}]}]");
    expect(&only_80, "tcp/81", "-*>x*");
    expect(&(only_80 + &in_x("podSelector: {}, ingress: [{}]")), "tcp/81", "");
}

#[test]
fn both_ends_must_agree() {
    let both = on_xa(&format!("ingress: [{{from: [{{{POD_B}}}]}}], egress: [{{ports: [{{port: 80}}]}}]"));
    expect(&both, "tcp/80", "-*>xa +xb>xa");
    expect(&both, "tcp/81", "-*>xa -xa>* +xb>xa");

    let to_ya = on_xa(&format!("policyTypes: [Egress], egress: [{{to: [{{{IN_Y}, {POD_A}}}]}}]"));
    expect(&to_ya, "tcp/80", "-xa>* +xa>ya");
    let from_xa =
        format!("ingress: [{{from: [{{namespaceSelector: {{matchLabels: {{ns: x}}}}, {POD_A}}}]}}]");
    let servers = [POD_A, POD_B].map(|server| policy("y", &format!("{server}, {from_xa}"))).concat();
    expect(&(to_ya + &servers), "tcp/80", "-xa>* -*>ya +xa>ya -*>yb");
}

#[test]
fn blocks_of_addresses_cover_pods_too() {
    let to =
        |block: &str| on_xa(&format!("policyTypes: [Egress], egress: [{{to: [{{ipBlock: {{{block}}}}}]}}]"));
    expect(&to("cidr: 10.0.2.2/32"), "tcp/80", "-xa>* +xa>yb");
    let all_but_xb = to("cidr: 10.0.1.1/4, except: [10.0.1.2/32]");
    expect(&all_but_xb, "tcp/80", "-xa>xb");
    expect(&(all_but_xb + &to("cidr: 10.0.1.2/32")), "tcp/80", "");
    expect(&to("cidr: '::/0'"), "tcp/80", "-xa>*");
}

#[test]
fn the_documentations_examples() {
    let policies = policy(
        "default",
        "podSelector: {matchLabels: {role: db}}, policyTypes: [Ingress, Egress],
         ingress: [{ports: [{protocol: TCP, port: 6379}], from: [
           {ipBlock: {cidr: 172.17.0.0/16, except: [172.17.1.0/24]}},
           {namespaceSelector: {matchLabels: {project: myproject}}}, {podSelector: {matchLabels: {role: frontend}}}]}],
         egress: [{to: [{ipBlock: {cidr: 10.0.0.0/24}}], ports: [{port: 5978}, {port: 32000, endPort: 32768}]}]",
    );
    let with_role = |namespace, role| pod(namespace, role, json!({"role": role}));
    let (db, mut of_project) = (with_role("default", "db"), with_role("other", "any"));
    of_project["namespace_labels"] = json!({"project": "myproject"});
    let node = |name| json!({"kind": "node", "name": name, "node": name, "address": "192.168.0.1"});
    let mut on_host = with_role("default", "frontend");
    (on_host["host_network"], on_host["node"]) = (true.into(), "n2".into());
    for (from, to, port, is_allowed) in [
        (&with_role("default", "frontend"), &db, "tcp/6379", true),
        (&with_role("default", "frontend"), &db, "tcp/6380", false),
        (&with_role("other", "frontend"), &db, "tcp/6379", false),
        (&of_project, &db, "tcp/6379", true),
        (&outside("172.17.0.255"), &db, "tcp/6379", true),
        (&outside("172.17.1.0"), &db, "tcp/6379", false),
        (&outside("172.17.2.0"), &db, "tcp/6379", true),
        (&db, &outside("10.0.0.9"), "tcp/5978", true),
        (&db, &outside("10.0.1.9"), "tcp/5978", false),
        (&db, &outside("10.0.0.9"), "tcp/31999", false),
        (&db, &outside("10.0.0.9"), "tcp/32000", true),
        (&db, &outside("10.0.0.9"), "tcp/32768", true),
        (&db, &outside("10.0.0.9"), "tcp/32769", false),
        (&db, &db, "tcp/1", true),
        (&node("n1"), &db, "tcp/1", true),
        (&node("n2"), &db, "tcp/1", false),
        (&on_host, &db, "tcp/6379", false),
    ] {
        assert_eq!(
            blocked(&policies, &records(from, to, port)).is_empty(),
            is_allowed,
            "{from} to {to} at {port}"
        );
    }
}
