//! `make fuzz` builds the binary as a fuzzer, which runs the target that `FUZZ_TARGET` names.

use std::sync::LazyLock;

use podwire_insight::policy::Policies;
use podwire_model::Timestamp;

use crate::time::{Clock, Shape};

/// Its name, the target, and its first inputs. A target returns whether its input was understood.
#[cfg(fuzzing)]
type Target = (&'static str, fn(&[u8]) -> bool, fn() -> Vec<Vec<u8>>);

#[cfg(fuzzing)]
static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
    use podwire_kernel::conntrack::fuzz as kernel;
    use podwire_tunnel::fuzz as tunnel;
    let targets: [Target; 10] = [
        ("netlink", kernel::netlink, kernel::netlink_examples),
        ("ident", podwire_ident::fuzz::ident, podwire_ident::fuzz::ident_examples),
        ("times", times, times_examples),
        ("connect", tunnel::connect, tunnel::connect_examples),
        ("headers", tunnel::headers, tunnel::headers_examples),
        ("packets", tunnel::packets, tunnel::packets_examples),
        ("cni", podwire_cni::fuzz::cni, podwire_cni::fuzz::cni_examples),
        ("policies", policies, policies_examples),
        ("hello", hello, hello_examples),
        ("complaint", podwire_report::fuzz::complaint, podwire_report::fuzz::complaint_examples),
    ];
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    targets.into_iter().find(|target| target.0 == name).expect("FUZZ_TARGET names no target")
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(init: write_examples(), |bytes: &[u8]| {
    CHOSEN.1(bytes);
});

#[cfg(fuzzing)]
fn write_examples() {
    for (number, example) in CHOSEN.2().iter().enumerate() {
        std::fs::write(format!("corpus/example-{number}"), example).expect("there is no folder corpus");
    }
}

/// A time that is read must be the same time when it is printed and read again.
fn times(bytes: &[u8]) -> bool {
    // It has a gap and a fold each year.
    static CLOCK: LazyLock<Clock> = LazyLock::new(|| Clock {
        now: Timestamp::from_millis(1_800_000_000_000),
        ..Clock::new("Europe/Berlin".parse().ok(), None)
    });
    let text = String::from_utf8_lossy(bytes);
    let _ = Shape::of(&text);
    let Ok(moment) = CLOCK.read(&text) else { return false };
    let _ = (moment.future_warning(CLOCK.now), moment.recurrence_warning());
    assert_eq!(CLOCK.read(&moment.at.to_string()).map(|again| again.at).ok(), Some(moment.at));
    true
}

fn times_examples() -> Vec<Vec<u8>> {
    let forms = [
        "2026-01-06T09:14:03.5+01:00",
        "Tue, 6 Jan 2026 09:14:03 +0100 (CET)",
        "Jan  6 09:14:03",
        "06/Jan/2026:09:14:03 +0000",
        "yesterday 2:02 pm",
        "2h ago",
        "1767690843",
        "2026-01-06 09:14 America/New_York",
    ];
    forms.map(Vec::from).into()
}

fn hello(bytes: &[u8]) -> bool {
    podwire_flows::server_name(bytes).is_ok()
}

/// A hello with no more than its name, in one record and in two.
fn hello_examples() -> Vec<Vec<u8>> {
    let hello = [
        &b"\x01\0\0\x3d\x03\x03"[..],
        &[0; 32],
        b"\0\0\x02\x13\x01\x01\0\0\x12\0\0\0\x0e\0\x0c\0\0\x09a.example",
    ]
    .concat();
    let record = |part: &[u8]| [&[22, 3, 1, 0, part.len() as u8], part].concat();
    vec![record(&hello), hello.chunks(40).flat_map(record).collect()]
}

fn policies(bytes: &[u8]) -> bool {
    Policies::read(&String::from_utf8_lossy(bytes), "default").map_err(|mistake| mistake.to_string()).is_ok()
}

fn policies_examples() -> Vec<Vec<u8>> {
    let yaml = "apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: web, namespace: shop}
spec:
  podSelector: &web {matchExpressions: [{key: app, operator: In, values: [web]}]}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{namespaceSelector: {matchLabels: {team: a}}, podSelector: *web}]
      ports: [{port: http}, {protocol: UDP, port: 8000, endPort: 8999}]
  egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/16]}}]}]
---
";
    let json = r#"{"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "a"}, "spec": {"podSelector": {}}}]}"#;
    [yaml, json].map(Vec::from).into()
}

#[test]
fn the_examples_are_read() {
    assert!(times_examples().iter().all(|example| times(example)));
    assert!(hello_examples().iter().all(|example| hello(example)));
    assert!(policies_examples().iter().all(|example| policies(example)));
}
