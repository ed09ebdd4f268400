//! Tells a look-up that failed from the misses of a search list, by what its cgroup is told next.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use podwire_model::DnsError;

/// The rest of a search list, and a second server, have been tried within this.
const PATIENCE: Duration = Duration::from_secs(3);
/// A resolver library goes on to its next suffix at once.
const NEXT_TRY: Duration = Duration::from_secs(1);
/// Further failures of a cgroup are not recorded.
const MAX_OF_A_CGROUP: usize = 256;
const MAX_CGROUPS: usize = 256;
const MAX_ANSWERED: usize = 16_384;
/// A cgroup counts as a resolver for this long after it was asked.
const RESOLVER_MEMORY: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub name: Arc<str>,
    pub error: DnsError,
    /// The question was for an IPv4 address, which programs cannot do without.
    pub is_essential: bool,
    pub cookie: u64,
    pub at: Duration,
}

impl Failure {
    /// Some servers deny a name for the family that it lacks. One that fails now and then is broken all the same.
    fn yields_to_its_own_name(&self) -> bool {
        self.error == DnsError::NxDomain || !self.is_essential
    }
}

/// All are by cgroup.
#[derive(Default)]
pub(crate) struct Failures {
    /// With whether it is the name that the program gave, as the same with a suffix has shown.
    held: HashMap<u64, Vec<(Failure, bool)>>,
    /// What they are told of others' search lists is no failure of theirs.
    resolvers: HashMap<u64, Duration>,
    /// With the hash of a name that was just answered. Its other family may fail a moment later.
    answered: HashMap<(u64, u64), Duration>,
}

impl Failures {
    pub(crate) fn on_serving(&mut self, cgroup: u64, at: Duration) {
        if self.resolvers.len() < MAX_CGROUPS || self.resolvers.contains_key(&cgroup) {
            self.resolvers.insert(cgroup, at);
        }
    }

    pub(super) fn on_failure(&mut self, cgroup: u64, failure: Failure) {
        let is_anothers = failure.error == DnsError::NxDomain && self.resolvers.contains_key(&cgroup);
        let was_answered = failure.yields_to_its_own_name()
            && self
                .answered
                .get(&self.key(cgroup, &failure.name))
                .is_some_and(|at| failure.at < *at + NEXT_TRY);
        if is_anothers || was_answered || self.held.len() >= MAX_CGROUPS && !self.held.contains_key(&cgroup) {
            return;
        }
        let held = self.held.entry(cgroup).or_default();
        let is_a_miss = |longer: &Failure, bare: &Failure| {
            longer.error == DnsError::NxDomain && extends(&longer.name, &bare.name)
        };
        if let Some((_, is_bare)) = held.iter_mut().find(|(other, _)| is_a_miss(&failure, other)) {
            return *is_bare = true;
        }
        let had_misses = held.extract_if(.., |(other, _)| is_a_miss(other, &failure)).count() > 0;
        let is_bare =
            had_misses || held.iter().any(|(other, is_bare)| *is_bare && other.name == failure.name);
        // Most ask for both families on one socket.
        if let Some((known, _)) =
            held.iter_mut().find(|(other, _)| (other.cookie, &other.name) == (failure.cookie, &failure.name))
        {
            known.is_essential |= failure.is_essential;
        } else if held.len() < MAX_OF_A_CGROUP {
            held.push((failure, is_bare));
        }
    }

    pub(super) fn on_success(&mut self, cgroup: u64, name: &str, at: Duration) {
        if self.answered.len() < MAX_ANSWERED {
            self.answered.insert(self.key(cgroup, name), at);
        }
        let is_forgiven = |(failure, is_bare): &(Failure, bool)| {
            let has_another_suffix =
                !is_bare && first_label(name) == first_label(&failure.name) && at < failure.at + NEXT_TRY;
            match *failure.name == *name {
                true => failure.yields_to_its_own_name(),
                false => extends(&failure.name, name) || extends(name, &failure.name) || has_another_suffix,
            }
        };
        self.held.get_mut(&cgroup).into_iter().for_each(|held| held.retain(|it| !is_forgiven(it)));
    }

    fn key(&self, cgroup: u64, name: &str) -> (u64, u64) {
        (cgroup, self.answered.hasher().hash_one(name))
    }

    pub(crate) fn awaits(&self, cgroup: u64, cookie: u64) -> bool {
        !self.held.is_empty()
            && self.held.get(&cgroup).is_some_and(|held| held.iter().any(|(it, _)| it.cookie == cookie))
    }

    /// Those that nothing has made good.
    pub(crate) fn take_due(&mut self, now: Duration) -> Vec<Failure> {
        let mut due = Vec::new();
        self.held.retain(|_, held| {
            due.extend(
                held.extract_if(.., |(failure, _)| now >= failure.at + PATIENCE).map(|(failure, _)| failure),
            );
            !held.is_empty()
        });
        self.answered.retain(|_, at| now < *at + NEXT_TRY);
        self.resolvers.retain(|_, at| now < *at + RESOLVER_MEMORY);
        due
    }
}

fn extends(longer: &str, name: &str) -> bool {
    longer.strip_prefix(name).is_some_and(|suffix| suffix.starts_with('.'))
}

fn first_label(name: &str) -> &str {
    name.split('.').next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each answer is `NAME` for NXDOMAIN, `NAME=` for an address, or `NAME!4` and `NAME!6` for a family's SERVFAIL,
    /// a millisecond after the one before.
    fn failed(answers: &str) -> Vec<String> {
        let mut failures = Failures::default();
        for (cookie, answer) in (0..).zip(answers.split(' ')) {
            let at = Duration::from_millis(cookie);
            match answer.strip_suffix('=') {
                Some(name) => failures.on_success(1, name, at),
                None => {
                    let (name, error) = answer
                        .split_once('!')
                        .map_or((answer, DnsError::NxDomain), |(name, _)| (name, DnsError::ServFail));
                    failures.on_failure(
                        1,
                        Failure {
                            name: name.into(),
                            error,
                            is_essential: !answer.ends_with("!6"),
                            cookie,
                            at,
                        },
                    );
                }
            }
        }
        assert!(failures.take_due(NEXT_TRY).is_empty());
        failures.take_due(PATIENCE * 2).iter().map(|failure| failure.name.to_string()).collect()
    }

    #[test]
    fn the_misses_of_a_search_list_are_no_failures() {
        assert_eq!(failed("web.shop.bank.svc.local web.shop.svc.local="), [""; 0]);
        assert_eq!(failed("a.example.shop.svc.local a.example.svc.local a.example="), [""; 0]);
        assert_eq!(failed("one-family.example= one-family.example"), [""; 0]);
    }

    #[test]
    fn a_server_that_fails_now_and_then_is_not_forgiven() {
        assert_eq!(failed("a.example= a.example!4 a.example="), ["a.example"]);
        assert_eq!(
            failed("a.example= a.example!6 b.example!6 b.example= c.example.lan!4 c.example="),
            [""; 0]
        );
    }

    #[test]
    fn a_name_that_no_suffix_helps_fails_once_and_as_it_was_given() {
        assert_eq!(
            failed("gone.example.shop.svc.local gone.example.svc.local gone.example"),
            ["gone.example"]
        );
        assert_eq!(failed("gone.example gone.example.lan other.example="), ["gone.example"]);
        assert_eq!(failed("api.gone.lan api.gone api.example="), ["api.gone"]);
    }
}
