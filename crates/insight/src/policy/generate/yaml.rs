//! Policies as YAML with comments, which no serializer writes.

use std::collections::BTreeSet;

use super::selectors::{Labels, doubt};
use super::{Peers, Policy, Ports, Rule, some_of};
use crate::policy::read::API_VERSION;
use crate::policy::spec::{NAMESPACE_LABEL, PolicyType};

/// So that applying the file replaces nobody's own policy.
const PREFIX: &str = "podwire-";
const DENY: &str = "default-deny";
/// Shorter runs of ports are listed, since not every network plugin knows `endPort`.
const LEAST_RUN: usize = 8;

struct File<'a> {
    namespace: &'a str,
    text: String,
    names: BTreeSet<String>,
}

pub(super) fn write(namespace: &str, policies: &[Policy], warnings: &[String]) -> String {
    let mut file = File { namespace, text: String::new(), names: BTreeSet::from([DENY.to_owned()]) };
    file.comment(0, &format!("What podwire saw the pods of {namespace} do, and nothing else."));
    warnings.iter().for_each(|warning| file.comment(0, &format!("WARNING: {warning}.")));
    policies.iter().for_each(|policy| file.policy(policy));
    file.line(0, "---");
    file.comment(0, "Any other pod may do nothing. Apply this last, if at all.");
    file.head(DENY, &Labels::new());
    file.text
}

impl File<'_> {
    fn policy(&mut self, Policy { subjects, pods, rules }: &Policy) {
        self.line(0, "---");
        self.comment(
            0,
            &format!("For {}.", some_of(subjects.iter().map(|(name, kind)| format!("{kind} {name}")))),
        );
        if pods.is_empty() {
            self.comment(
                0,
                "WARNING: those pods have no lasting label, so every pod gets these rules. Give them one.",
            );
        }
        doubt(pods).iter().for_each(|doubt| self.comment(0, doubt));
        let name = self.unused_name(subjects.first().map_or("", |(name, _)| name));
        self.head(&name, pods);
        for (way, rules) in [PolicyType::Ingress, PolicyType::Egress]
            .into_iter()
            .zip(rules)
            .filter(|(_, rules)| !rules.is_empty())
        {
            self.line(2, &format!("{}:", way.name()));
            rules.iter().for_each(|rule| self.rule(way, rule));
        }
    }

    fn unused_name(&mut self, subject: &str) -> String {
        let letter = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
        let letters: String = subject.chars().take(200).map(letter).collect();
        let stem = Some(letters.trim_matches('-')).filter(|stem| !stem.is_empty()).unwrap_or("pods");
        let mut candidates =
            [stem.to_owned()].into_iter().chain((2_usize..).map(|number| format!("{stem}-{number}")));
        candidates.find(|name| self.names.insert(name.clone())).unwrap_or_default()
    }

    fn head(&mut self, name: &str, pods: &Labels) {
        let namespace = scalar(self.namespace);
        self.line(0, &format!("apiVersion: {API_VERSION}\nkind: NetworkPolicy"));
        self.line(0, &format!("metadata:\n  name: {PREFIX}{name}\n  namespace: {namespace}\nspec:"));
        self.selector(2, "podSelector", pods);
        self.line(2, "policyTypes: [Ingress, Egress]");
    }

    fn rule(&mut self, way: PolicyType, Rule { comments, peers, ports }: &Rule) {
        comments.iter().for_each(|comment| self.comment(4, comment));
        self.line(4, &format!("- {}:", way.peers_key()));
        match peers {
            Peers::Pods { namespace, labels } => {
                self.selector(8, "- podSelector", labels);
                if namespace != self.namespace {
                    self.selector(
                        10,
                        "namespaceSelector",
                        &[(NAMESPACE_LABEL.to_owned(), namespace.clone())].into(),
                    );
                }
            }
            Peers::Blocks(blocks) => {
                for block in blocks {
                    self.line(8, "- ipBlock:");
                    self.line(12, &format!("cidr: {}", range(block.range)));
                    let except: Vec<_> = block.except().map(range).collect();
                    if !except.is_empty() {
                        self.line(12, &format!("except: [{}]", except.join(", ")));
                    }
                }
            }
        }
        self.ports(ports);
    }

    fn ports(&mut self, ports: &Ports) {
        self.line(6, "ports:");
        let ports: Vec<_> = ports.iter().copied().collect();
        for run in ports.chunk_by(|a, b| (a.0, a.1.checked_add(1)) == (b.0, Some(b.1))) {
            let end =
                run.last().filter(|_| run.len() >= LEAST_RUN).map(|(_, last)| format!(", endPort: {last}"));
            for (proto, port) in run.iter().take(if end.is_some() { 1 } else { run.len() }) {
                let (proto, end) = (proto.to_string().to_uppercase(), end.as_deref().unwrap_or_default());
                self.line(8, &format!("- {{protocol: {proto}, port: {port}{end}}}"));
            }
        }
    }

    fn selector(&mut self, indent: usize, key: &str, labels: &Labels) {
        if labels.is_empty() {
            return self.line(indent, &format!("{key}: {{}}"));
        }
        self.line(indent, &format!("{key}:"));
        let indent = indent + if key.starts_with('-') { 4 } else { 2 };
        self.line(indent, "matchLabels:");
        labels
            .iter()
            .for_each(|(key, value)| self.line(indent + 2, &format!("{}: {}", scalar(key), scalar(value))));
    }

    /// Names in it cannot end the line, or act in a terminal.
    fn comment(&mut self, indent: usize, text: &str) {
        let printable: String = text.chars().map(|c| if matches!(c, ' '..='~') { c } else { '?' }).collect();
        self.line(indent, &format!("# {printable}"));
    }

    fn line(&mut self, indent: usize, text: &str) {
        self.text += &format!("{:indent$}{text}\n", "");
    }
}

/// In quotes, unless YAML 1.1 is sure to take it for text.
fn scalar(text: &str) -> String {
    let is_keyword = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"]
        .iter()
        .any(|it| it.eq_ignore_ascii_case(text));
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    if is_plain && !is_keyword { text.to_owned() } else { serde_json::Value::from(text).to_string() }
}

fn range(range: ipnet::IpNet) -> String {
    if range.addr().is_ipv4() { range.to_string() } else { format!("\"{range}\"") }
}
