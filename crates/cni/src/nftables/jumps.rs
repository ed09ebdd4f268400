//! Whether packets can reach a chain.

use std::collections::{BTreeMap, BTreeSet};

use podwire_kernel::netlink::{attribute, attributes, field, text};
use podwire_kernel::{Context, Error};

use super::rule::{EXPRESSION_DATA, EXPRESSION_NAME};
use super::{
    CHAIN_HOOK, CHAIN_NAME, DATA_VERDICT, GETCHAIN, ListedRule, NFGENMSG, Nftables, RULE_EXPRESSIONS, Table,
    VERDICT_CHAIN, found,
};

/// Counts a chain's own rules, and all that leads to it.
const CHAIN_USE: u16 = 6;
const IMMEDIATE_DATA: u16 = 2;

impl Nftables {
    /// Whether jumps lead there from a hook, or from a map. This lists the whole table.
    pub(crate) fn is_entered(&mut self, table: &Table, chain: &str) -> Result<bool, Error> {
        let rules = self.rules(table, None)?;
        let mut callers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (target, rule) in rules.iter().filter_map(|rule| Some((rule.target()?, rule))) {
            callers.entry(target).or_default().push(&*rule.chain);
        }
        let (mut ahead, mut seen) = (vec![chain], BTreeSet::from([chain]));
        while let Some(chain) = ahead.pop() {
            let callers = callers.get(chain).map_or(&[][..], Vec::as_slice);
            let known = callers.len() + rules.iter().filter(|rule| rule.chain == chain).count();
            let mut is_entered = false;
            let asked = self.0.get(GETCHAIN, &table.request_for(CHAIN_NAME, chain), |reply| {
                let chain = reply.get(NFGENMSG..).unwrap_or_default();
                let uses =
                    attribute(chain, CHAIN_USE).and_then(|it| field(it, 0)).map_or(0, u32::from_be_bytes);
                is_entered = attribute(chain, CHAIN_HOOK).is_some() || uses as usize > known;
            });
            found(asked).while_trying_to(format!("look up the nftables chain {chain}"))?;
            if is_entered {
                return Ok(true);
            }
            ahead.extend(callers.iter().filter(|caller| seen.insert(caller)));
        }
        Ok(false)
    }
}

impl ListedRule {
    /// The chain of its `jump` or `goto`.
    fn target(&self) -> Option<String> {
        attributes(attribute(&self.bytes, RULE_EXPRESSIONS)?, 0).find_map(|(_, expression)| {
            attribute(expression, EXPRESSION_NAME).filter(|name| text(name) == "immediate")?;
            let path = [EXPRESSION_DATA, IMMEDIATE_DATA, DATA_VERDICT, VERDICT_CHAIN];
            path.into_iter().try_fold(expression, attribute).map(text)
        })
    }
}
