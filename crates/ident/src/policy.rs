//! Decides what to say about a connection.

use std::net::SocketAddr;

use podwire_model::{Kind, Party, Record};

use crate::protocol::{Identifier, Ports, Reply, System};
use crate::rule::Action;
use crate::{Rule, Template, Tokens};

pub(crate) struct Policy {
    pub(crate) reply: Template,
    pub(crate) rules: Vec<Rule>,
    pub(crate) tokens: Tokens,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Say(Reply),
    /// Ask the pod, about the ports as its own socket has them.
    Ask(SocketAddr, Ports),
}

impl Policy {
    pub(crate) fn decide(&self, record: &Record) -> Decision {
        let identity = &*record.owner.identity;
        // Without the runtime's names a pod would get another token, and escape a rule that hides it.
        let lacks_names =
            identity.kind == Kind::Pod && (identity.namespace.is_none() || identity.name.is_none());
        if record.unresolved || lacks_names {
            return Decision::Say(Reply::UnknownError);
        }
        let is_workload = !matches!(identity.kind, Kind::Unknown | Kind::Node | Kind::External);
        if !is_workload || (identity.name.is_none() && identity.uid.is_none()) {
            return Decision::Say(Reply::NoUser);
        }
        let matched = self.rules.iter().find_map(|rule| Some((&rule.action, rule.groups(identity)?)));
        Decision::Say(match matched {
            None => self.name(&record.owner, &self.reply, &[], None),
            Some((Action::Reply(reply, system), groups)) => self.name(&record.owner, reply, &groups, *system),
            Some((Action::Hide, _)) => Reply::HiddenUser,
            Some((Action::Forward(port), _)) => match (record.local.port, record.remote.port) {
                (Some(ours), Some(theirs)) => {
                    return Decision::Ask((record.local.ip, port.get()).into(), Ports { ours, theirs });
                }
                _ => Reply::UnknownError,
            },
        })
    }

    /// Where the template gives nothing that can be sent, the token stands in: it is never another's name.
    fn name(&self, owner: &Party, template: &Template, groups: &[&str], system: Option<System>) -> Reply {
        let token = self.tokens.of(&owner.identity);
        let filled = template.fill(owner, &token, groups);
        let is_user_name = !template.has_token() && filled.as_ref().is_some_and(Identifier::is_user_name);
        let system = system.unwrap_or(if is_user_name { System::Unix } else { System::Other });
        filled
            .or_else(|| Identifier::new(&token))
            .map_or(Reply::UnknownError, |name| Reply::User(system, name))
    }
}
