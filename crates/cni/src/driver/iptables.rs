//! A bridge's rules in the `filter` tables of iptables, nft and legacy: the way to the admin's chain, its part in
//! the isolation of the `firewall` plugin, and the way past a policy of drop.

use std::fmt::Write;

use super::firewall::{ACCEPTED, Bridge, comment};
use super::settings::IngressPolicy;
use super::writer::Writer;
use crate::Result;
use crate::error::Kernel;
use crate::nftables::{Batch, Ip, ListedRule, Nftables, Table};
use crate::remains::iptables::{Backend, Tool};
use crate::remains::mentions;
use crate::xtables;

const DEFAULT_ADMIN_CHAIN: &str = "CNI-ADMIN";
/// `firewall` sends here what leaves an isolated bridge, and drops here what is bound for one. By doing the same,
/// our networks and its networks are isolated from each other.
const ISOLATION_CHAIN: &str = "CNI-ISOLATION-STAGE-2";

/// Replaces a bridge's rules in one table.
pub(super) struct Edit {
    tool: Tool,
    bridge: String,
    new_chains: Vec<String>,
    /// Each with its purpose, and with what goes before and after its comment.
    rules: Vec<[String; 3]>,
    /// The purposes of the rules that are there now.
    present: Vec<String>,
}

/// One `filter` table, as far as it concerns a bridge.
#[derive(Default)]
struct Filter {
    drops_forwarded: bool,
    /// Those that exist, among the ones that were asked about.
    chains: Vec<String>,
    /// Rules as the kernel keeps them.
    bytes: Vec<u8>,
}

/// One for each table of this family that is not as the bridge needs it.
pub(super) fn edits(
    nftables: &mut Nftables,
    tables: &[Table],
    ip: Ip,
    bridge: &Bridge<'_>,
) -> Result<Vec<Edit>> {
    let admin_chains = bridge.admin_chains.iter().map(|name| name.unwrap_or(DEFAULT_ADMIN_CHAIN));
    let names: Vec<_> = admin_chains.chain([ISOLATION_CHAIN]).collect();
    let filters = [
        (Backend::Nft, Filter::nft(nftables, tables, ip, &names)?),
        (Backend::Legacy, Filter::legacy(ip, &names)?),
    ];
    let edits = filters.into_iter().map(|(backend, filter)| Edit::new(Tool { ip, backend }, bridge, &filter));
    Ok(edits.filter(Edit::changes_anything).collect())
}

impl Edit {
    fn new(tool: Tool, bridge: &Bridge<'_>, filter: &Filter) -> Self {
        let (name, prefix) = (bridge.name, comment(bridge.name, ""));
        let purpose = |rest: &[u8]| {
            String::from_utf8_lossy(rest.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
        };
        let present: Vec<_> = mentions(&filter.bytes, prefix.as_bytes()).map(purpose).collect();
        let (mut rules, mut new_chains) = (Vec::new(), Vec::new());
        let mut add = |purpose: &str, start: String, target: &str| {
            rules.push([purpose.to_owned(), start, target.to_owned()]);
        };
        // What the file asks for is made where the admin's `iptables` will find it, as `firewall` does.
        let mut has = |chain: &str, is_asked_for: bool| {
            let exists = filter.chains.iter().any(|name| name == chain);
            let is_made = !exists && is_asked_for && tool.is_the_default();
            new_chains.extend(is_made.then(|| chain.to_owned()));
            exists || is_made
        };
        for admin in &bridge.admin_chains {
            let chain = admin.unwrap_or(DEFAULT_ADMIN_CHAIN);
            let is_a_repeat = admin.is_none() && bridge.admin_chains.contains(&Some(chain));
            if !is_a_repeat && has(chain, admin.is_some()) {
                let purpose = format!("obeys {chain}");
                add(&purpose, format!("-I FORWARD -i {name}"), chain);
                add(&purpose, format!("-I FORWARD ! -i {name} -o {name}"), chain);
            }
        }
        // Inserted later, it comes before any accept of the admin's.
        if bridge.ingress_policy != IngressPolicy::Open && has(ISOLATION_CHAIN, true) {
            add("is isolated", format!("-I FORWARD -i {name} ! -o {name}"), ISOLATION_CHAIN);
            add("is isolated", format!("-I {ISOLATION_CHAIN} -o {name}"), "DROP");
        }
        // They stay when the policy changes, since it may change back.
        if filter.drops_forwarded || present.iter().any(|purpose| purpose == ACCEPTED) {
            add(ACCEPTED, format!("-A FORWARD -i {name}"), "ACCEPT");
            add(
                ACCEPTED,
                format!("-A FORWARD -o {name} -m conntrack --ctstate RELATED,ESTABLISHED,DNAT"),
                "ACCEPT",
            );
        }
        Self { tool, bridge: name.to_owned(), new_chains, rules, present }
    }

    pub(super) fn problem(&self) -> Option<String> {
        let (tool, bridge) = (self.tool, &self.bridge);
        self.missing().map(|purpose| match purpose {
            ACCEPTED => format!("FORWARD of {tool} drops the traffic of {bridge}"),
            _ => format!("{tool} lacks the rules by which {bridge} {purpose}"),
        })
    }

    /// No packet meets the table without the bridge's rules.
    pub(super) fn apply(&self, writer: &mut Writer) -> Result<()> {
        if self.present.is_empty() {
            return self.add(String::new());
        }
        let prefix = comment(&self.bridge, "");
        if self.tool.backend == Backend::Legacy {
            let saved = self.tool.save("filter")?;
            let rules = saved.lines().filter_map(|line| line.strip_prefix("-A "));
            let ours = rules.filter(|rule| rule.contains(&prefix));
            return self.add(ours.flat_map(|rule| ["-D ", rule, "\n"]).collect());
        }
        // One native rule hides a whole table from iptables, so the old rules go by their handles.
        let table = Table::new(Some(self.tool.ip), "filter");
        let ours = |nftables: &mut Nftables| {
            let mut rules = listed(nftables, &table)?;
            rules.retain(|rule| mentions(&rule.bytes, prefix.as_bytes()).next().is_some());
            Result::<_>::Ok(rules)
        };
        let old = ours(&mut writer.nftables)?;
        self.add(String::new())?;
        // If the table was made anew meanwhile, an old handle may be another program's.
        let mut batch = Batch::default();
        for rule in
            ours(&mut writer.nftables)?.iter().filter(|it| old.iter().any(|old| old.handle == it.handle))
        {
            batch.remove_rule(&table, &rule.chain, rule.handle);
        }
        writer.commit(batch)
    }

    /// In one transaction with the commands of `script`.
    fn add(&self, mut script: String) -> Result<()> {
        for chain in &self.new_chains {
            let _ = writeln!(script, "-N {chain}");
        }
        for [purpose, start, target] in &self.rules {
            let comment = comment(&self.bridge, purpose);
            let _ = writeln!(script, "{start} -m comment --comment \"{comment}\" -j {target}");
        }
        self.tool.restore(&format!("*filter\n{script}COMMIT\n"))
    }

    fn changes_anything(&self) -> bool {
        self.missing().is_some() || self.present.len() != self.rules.len()
    }

    fn missing(&self) -> Option<&str> {
        let wanted = || self.rules.iter().map(|[purpose, ..]| purpose.as_str());
        wanted().find(|purpose| {
            self.present.iter().filter(|it| it == purpose).count()
                < wanted().filter(|it| it == purpose).count()
        })
    }
}

impl Filter {
    fn nft(nftables: &mut Nftables, tables: &[Table], ip: Ip, names: &[&str]) -> Result<Self> {
        let (table, mut filter) = (Table::new(Some(ip), "filter"), Self::default());
        if !tables.contains(&table) {
            return Ok(filter);
        }
        filter.drops_forwarded = nftables.drops_forwarded(&table, "FORWARD").kernel()?;
        for name in names {
            filter.chains.extend(nftables.has_chain(&table, name).kernel()?.then(|| (*name).to_owned()));
        }
        filter.bytes = listed(nftables, &table)?.into_iter().flat_map(|rule| rule.bytes).collect();
        Ok(filter)
    }

    fn legacy(ip: Ip, names: &[&str]) -> Result<Self> {
        let Some(table) = xtables::read(ip, "filter").kernel()? else { return Ok(Self::default()) };
        let chains = names.iter().filter(|name| table.chain(name).is_some()).map(|name| (*name).to_owned());
        Ok(Self { drops_forwarded: table.drops_forwarded, chains: chains.collect(), bytes: table.rules })
    }
}

/// The rules of the chains in which we have some.
fn listed(nftables: &mut Nftables, table: &Table) -> Result<Vec<ListedRule>> {
    let mut rules = nftables.rules(table, Some("FORWARD")).kernel()?;
    rules.extend(nftables.rules(table, Some(ISOLATION_CHAIN)).kernel()?);
    Ok(rules)
}
