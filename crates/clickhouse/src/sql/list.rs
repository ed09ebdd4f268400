//! A flag with many values as a look-up in one set, since a test for each would be too long and too slow.

use std::collections::BTreeSet;

use podwire_model::{Attribute, Clause, Condition, Kind, Test};

use super::view::{End, HAS_PORTS, Party, RecordSql};
use super::{Query, any};
use crate::native::mapped;

/// So many are tested one by one.
const FEW: usize = 8;

/// Whether the set holds for one end, and the conditions that it leaves out.
pub(super) fn look_up<'a>(
    clause: &'a Clause,
    view: &RecordSql,
    who: &Party,
    addresses: &[&End],
    query: &mut Query,
) -> (Option<String>, Vec<&'a Condition>) {
    let (mut keys, mut rest) = (BTreeSet::new(), Vec::new());
    for condition in clause.conditions() {
        match keys_of(condition).filter(|_| clause.conditions().len() > FEW) {
            Some(more) => keys.extend(more),
            None => rest.push(condition),
        }
    }
    if rest.len() == clause.conditions().len() {
        return (None, rest);
    }
    let numbers = clause.number_ranges().iter().flat_map(|(first, last)| *first..=*last);
    keys.extend(numbers.map(|number| number.to_string().into_bytes()));
    let list = query.list(keys);
    let one_of =
        |probes: &str| format!("arrayExists(probe -> probe IN (SELECT value FROM {list}), {probes})");
    let is_listed = |probe: &str| format!("toString({probe}) IN (SELECT value FROM {list})");
    let at_any_address = |test: &dyn Fn(&End) -> String| {
        any(addresses.iter().map(|end| format!("{} AND {}", end.is_there, test(end))))
    };
    let qualified = |qualifier: &str, name: &str| format!("concat({qualifier}, '/', {name})");
    let test = match clause.subject().0 {
        Attribute::Ip => {
            let [of_ipv4, of_ipv6] = [true, false].map(|is_ipv4| prefix_lengths(clause, is_ipv4));
            let set =
                format!("SELECT toIPv6(substring(value, 5)), toUInt8(substring(value, 1, 3)) FROM {list}");
            at_any_address(&|end| {
                format!(
                    "arrayExists(bits -> (IPv6CIDRToRange({}, bits).1, bits) IN ({set}), if({}, {of_ipv4}, {of_ipv6}))",
                    end.ip,
                    end.is_ipv4()
                )
            })
        }
        Attribute::Port => at_any_address(&|end| format!("{HAS_PORTS} AND {}", is_listed(&end.port))),
        Attribute::Pid => format!("{} != 0 AND {}", who["pid"], is_listed(&who["pid"])),
        Attribute::Namespace => is_listed(&who["namespace"]),
        Attribute::Process => is_listed(&who["process"]),
        Attribute::Node => any([&view.node, &who["node"]].map(|node| is_listed(node))),
        Attribute::Unit => is_listed(&who.name_if(Kind::Unit)),
        Attribute::Service => {
            any([&who["service"], &qualified(&who["service_namespace"], &who["service"])]
                .map(|it| is_listed(it)))
        }
        Attribute::Workload => {
            let (name, kind) = (&who["workload"], format!("concat(lower({}), '/')", who["workload_kind"]));
            any([name, &qualified(&who["namespace"], name), &qualified(&kind, name)].map(|it| is_listed(it)))
        }
        Attribute::Pod => {
            let name = who.name_if(Kind::Pod);
            let prefixes = ["''", &who["namespace"]].map(|namespace| {
                let prefix = qualified(namespace, &format!("substring({name}, 1, cut)"));
                one_of(&format!("arrayMap(cut -> {prefix}, range(length({name}) + 1))"))
            });
            format!("{name} != '' AND {}", any(prefixes))
        }
        Attribute::Container => {
            let (id, shortest) = (&who["uid"], Condition::SHORT_ID_LEN);
            let ids = one_of(&format!(
                "arrayMap(cut -> substring({id}, 1, cut), range({shortest}, length({id}) + 1))"
            ));
            let by_id = format!("{} = 'container' AND {ids}", who["kind"]);
            any([is_listed(&who["container"]), is_listed(&who.name_if(Kind::Container)), by_id])
        }
        attribute @ (Attribute::Fqdn | Attribute::Sni) => {
            let name = view.host_name(attribute);
            let endings = format!(
                "arrayMap(cut -> concat('*', substring({name}, cut + 1)), range(length({name}) + 1))"
            );
            format!("{name} != '' AND {}", any([is_listed(name), one_of(&endings)]))
        }
        // These have no keys.
        _ => "false".to_owned(),
    };
    (Some(test), rest)
}

/// What [`look_up`] finds it by. Ports and pids come from the clause, which has joined their ranges.
fn keys_of(condition: &Condition) -> Option<Vec<Vec<u8>>> {
    let text = condition.value();
    Some(match condition.test() {
        Test::Port(_) | Test::Pid(_) => Vec::new(),
        Test::Namespace | Test::Node | Test::Container | Test::Service { .. } => vec![text.into()],
        Test::Ip(range) => vec![format!("{:03} {}", mapped_length(range), mapped(range.network())).into()],
        Test::Unit => vec![text.into(), format!("{text}.service").into()],
        Test::Process => vec![text.into(), text.bytes().take(Condition::COMM_LEN).collect()],
        Test::Pod { namespace, prefix } => {
            vec![format!("{}/{prefix}", namespace.as_deref().unwrap_or("")).into()]
        }
        Test::Workload { qualifier, name } => {
            let by_kind =
                qualifier.iter().map(|kind| format!("{}//{name}", kind.to_ascii_lowercase()).into());
            by_kind.chain([text.into()]).collect()
        }
        Test::Fqdn(pattern) if pattern.rfind('*').is_none_or(|place| place == 0) => {
            vec![pattern.as_str().into()]
        }
        _ => return None,
    })
}

fn mapped_length(range: &ipnet::IpNet) -> u8 {
    range.prefix_len() + (128 - range.max_prefix_len())
}

fn prefix_lengths(clause: &Clause, is_ipv4: bool) -> String {
    let lengths = clause.conditions().iter().filter_map(|condition| match condition.test() {
        Test::Ip(range) if range.addr().is_ipv4() == is_ipv4 => Some(mapped_length(range)),
        _ => None,
    });
    format!("CAST({:?}, 'Array(UInt8)')", Vec::from_iter(BTreeSet::from_iter(lengths)))
}
