//! Sentences that the commands and the page share.

use std::collections::BTreeSet;

/// For a caller who may not see every namespace.
pub fn describe_scope(namespaces: &BTreeSet<String>) -> String {
    const MAX_NAMED: usize = 5;
    let mut names = Vec::from_iter(namespaces.iter().take(MAX_NAMED).cloned()).join(", ");
    if namespaces.len() > MAX_NAMED {
        names += &format!(" and {} more", namespaces.len() - MAX_NAMED);
    }
    format!("this covers only the namespaces that you may see: {names}")
}

/// An error with those of its causes that it does not already tell.
pub fn one_line(error: &anyhow::Error) -> String {
    error.chain().skip(1).map(ToString::to_string).fold(error.to_string(), |line, cause| {
        if line.contains(&cause) { line } else { format!("{line}: {cause}") }
    })
}
