//! What a bridge needs of the forward path, once for all of its workloads.
//!
//! Isolation is in our own table, where nothing overrides a drop. An accept there would not override another table's
//! drop, so a chain whose policy is drop, as on a Docker host, gets rules at its own end. There they replace the
//! policy and none of the admin's rules.

use std::collections::BTreeSet;

use super::iptables::{self, Edit};
use super::ruleset::{self, BRIDGES, ISOLATED, SAME_BRIDGE};
use super::saved::Saved;
use super::settings::IngressPolicy;
use super::writer::Writer;
use crate::Result;
use crate::error::Kernel;
use crate::nftables::{Batch, Element, Field, Ip, Nftables, Rule, Table, Verdict};
use crate::remains::mentions;

pub(super) struct Bridge<'a> {
    pub(super) name: &'a str,
    families: BTreeSet<Ip>,
    pub(super) ingress_policy: IngressPolicy,
    /// `None` is the one that `firewall` has by default.
    pub(super) admin_chains: BTreeSet<Option<&'a str>>,
    needs_the_table: bool,
}

/// How the node differs from what a bridge needs.
#[derive(Default)]
pub(super) struct Gaps {
    /// What is missing, in words. What is merely no longer wanted is not among them.
    pub(super) problems: Vec<String>,
    /// A set of our table, a key, and whether it is to be added or removed.
    elements: Vec<(&'static str, Vec<u8>, bool)>,
    /// Native chains that drop, each with the bridge that it has no rules for.
    chains: Vec<(Table, &'static str, String)>,
    iptables: Vec<Edit>,
}

impl<'a> Bridge<'a> {
    /// The bridge of `own`, as that and those of `others` that are on it need it.
    pub(super) fn of(own: &'a Saved, others: impl IntoIterator<Item = &'a Saved>) -> Self {
        let on_it: Vec<_> = others.into_iter().filter(|it| it.bridge == own.bridge).chain([own]).collect();
        let has_family = |saved: &Saved, ip| {
            saved.addresses.is_empty() || saved.addresses.iter().any(|address| Ip::of(*address) == ip)
        };
        Self {
            name: &own.bridge,
            families: Ip::BOTH.into_iter().filter(|ip| on_it.iter().any(|it| has_family(it, *ip))).collect(),
            ingress_policy: on_it.iter().map(|saved| saved.ingress_policy).max().unwrap_or_default(),
            admin_chains: on_it.iter().map(|saved| saved.admin_chain.as_deref()).collect(),
            needs_the_table: on_it.iter().any(|saved| ruleset::is_needed_by(saved)),
        }
    }

    /// This starts no program. Chains are looked up by their usual names: a list of all would be long beside
    /// kube-proxy.
    pub(super) fn gaps(&self, nftables: &mut Nftables) -> Result<Gaps> {
        let (tables, mut gaps) = (nftables.tables().kernel()?, Gaps::default());
        let (table, name) = (ruleset::table(), Field::name(self.name));
        let sets = [
            (BRIDGES, name.clone(), self.needs_the_table.then_some(true)),
            (ISOLATED, name.clone(), Some(self.ingress_policy != IngressPolicy::Open)),
            (SAME_BRIDGE, name.repeat(2), Some(self.ingress_policy == IngressPolicy::SameBridge)),
        ];
        for (set, key, is_wanted) in sets {
            let Some(is_wanted) = is_wanted else { continue };
            if is_wanted
                != (tables.contains(&table) && nftables.element(&table, set, &key).kernel()?.is_some())
            {
                gaps.problems.extend(is_wanted.then(|| format!("{} is gone from the set {set}", self.name)));
                gaps.elements.push((set, key, is_wanted));
            }
        }
        for table in tables.iter().filter(|table| table.ip.is_none_or(|ip| self.families.contains(&ip))) {
            for chain in ["FORWARD", "forward"] {
                // iptables would refuse a table with rules that it did not write.
                let is_iptables = table.ip.is_some() && (&*table.name, chain) == ("filter", "FORWARD");
                if !is_iptables && self.is_dropped_by(nftables, table, chain)? {
                    let place = format!("{} {} {chain}", table.family(), table.name);
                    gaps.problems.push(format!("the chain `{place}` drops the traffic of {}", self.name));
                    gaps.chains.push((table.clone(), chain, self.name.to_owned()));
                }
            }
        }
        for ip in &self.families {
            gaps.iptables.extend(iptables::edits(nftables, &tables, *ip, self)?);
        }
        gaps.problems.extend(gaps.iptables.iter().filter_map(Edit::problem));
        Ok(gaps)
    }

    fn is_dropped_by(&self, nftables: &mut Nftables, table: &Table, chain: &str) -> Result<bool> {
        let comment = comment(self.name, ACCEPTED);
        let is_ours = |rule: &[u8]| mentions(rule, comment.as_bytes()).next().is_some();
        Ok(nftables.drops_forwarded(table, chain).kernel()?
            && !nftables.rules(table, Some(chain)).kernel()?.iter().any(|rule| is_ours(&rule.bytes)))
    }
}

impl Gaps {
    pub(super) fn is_empty(&self) -> bool {
        self.elements.is_empty() && self.chains.is_empty() && self.iptables.is_empty()
    }

    /// Those in our own table.
    pub(super) fn close_inside(&self, batch: &mut Batch) {
        for (set, key, is_wanted) in &self.elements {
            if *is_wanted {
                batch.add_element(
                    &ruleset::table(),
                    set,
                    &Element { key: key.clone(), ..Element::default() },
                );
            } else {
                batch.remove_element(&ruleset::table(), set, key);
            }
        }
    }

    /// Those in the tables of others.
    pub(super) fn close_outside(&self, writer: &mut Writer) -> Result<()> {
        self.iptables.iter().try_for_each(|edit| edit.apply(writer))?;
        let mut batch = Batch::default();
        for (table, chain, bridge) in &self.chains {
            let on = |side| Rule::new(comment(bridge, ACCEPTED)).is(side, &Field::name(bridge));
            for rule in [
                on(Field::InputName),
                on(Field::OutputName).has_any_bit(Field::ConnectionState, Field::ESTABLISHED_OR_RELATED),
                on(Field::OutputName).has_any_bit(Field::ConnectionStatus, Field::DNAT),
            ] {
                batch.append_rule(table, chain, &rule.then(Verdict::Accept));
            }
        }
        writer.commit(batch)
    }
}

/// The purpose of the rules that stand in for a policy of drop.
pub(super) const ACCEPTED: &str = "is ours";

/// Our rules in the tables of others are known by this.
pub(super) fn comment(bridge: &str, purpose: &str) -> String {
    format!("podwire: the bridge {bridge} {purpose}")
}
