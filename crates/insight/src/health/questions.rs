//! The totals that an examination needs.

use std::time::Duration;

use podwire_model::{Condition, Filter, Measure, Query, Step, Window};

use super::PAST;
use super::group::Pair;

/// How finely a window is cut, to tell when a change began.
const STEPS: u32 = 12;
const PAIR: &str = "direction,profile,peer-profile,proto";
const SAMPLES: usize = 20;

/// In the order in which they are asked.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Trends,
    Failures,
    /// The attempts that their clients gave up at once, or have only just begun.
    Abandoned,
    /// The handshakes that servers saw and that came to nothing.
    Unanswered,
    /// Those that servers saw complete only at a later SYN. A server that sent again had answered the first.
    Stalled,
    Resent,
}

impl Stage {
    pub(super) const ALL: [Self; 6] =
        [Self::Trends, Self::Failures, Self::Abandoned, Self::Unanswered, Self::Stalled, Self::Resent];
}

/// Each makes fewer groups than the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Detail {
    Hosts,
    Workloads,
    OneStep,
    NoPorts,
}

impl Detail {
    pub(super) fn coarser(self) -> Option<Self> {
        match self {
            Self::Hosts => Some(Self::Workloads),
            Self::Workloads => Some(Self::OneStep),
            Self::OneStep => Some(Self::NoPorts),
            Self::NoPorts => None,
        }
    }
}

pub(super) struct Questions {
    pub(super) window: Window,
    pub(super) filter: Filter,
    pub(super) detail: Detail,
}

impl Questions {
    pub(super) fn step_length(&self) -> Duration {
        let steps = if self.detail >= Detail::OneStep { 1 } else { STEPS };
        Duration::from_millis(
            (self.window.until.since(self.window.since).as_millis() as u64).div_ceil(steps.into()),
        )
    }

    pub(super) fn of(&self, stage: Stage) -> Query {
        let Window { since, until } = self.window;
        let (own, all) = (&self.filter, &Filter::default());
        // A server's record may not pass a filter that its client's does.
        let (filter, more, fields) = match stage {
            // So that a scan in the past makes no groups.
            Stage::Trends => (own, "outcome=established", "outcome"),
            Stage::Abandoned => {
                (own, "direction=out proto=tcp outcome=no-reply failed=false", "outcome,node,peer-node")
            }
            Stage::Failures => (own, "failed=true", "outcome,node,peer-node,ended-by,dns-query,dns-error"),
            Stage::Unanswered => (all, "direction=in proto=tcp outcome=no-reply", "node,process"),
            Stage::Stalled => {
                (all, "direction=in proto=tcp min-connect=900ms not-min-retransmits=1", "outcome")
            }
            Stage::Resent => (own, "outcome=established min-retransmits=1", "outcome"),
        };
        let length = if matches!(stage, Stage::Trends | Stage::Abandoned | Stage::Stalled) {
            self.step_length()
        } else {
            until.since(since)
        };
        let server = match self.detail {
            Detail::Hosts => "host,port,",
            Detail::Workloads | Detail::OneStep => "port,",
            Detail::NoPorts => "",
        };
        Query {
            filter: narrowed(filter, more),
            group_by: format!("{PAIR},{server}{fields},time:{}", Step::counted_from(since, length))
                .parse()
                .ok(),
            measure: if stage == Stage::Trends { Measure::Trends } else { Measure::Failures },
            ..Query::new(if stage == Stage::Trends {
                Window { since: since - PAST, until }
            } else {
                self.window
            })
        }
    }
}

pub(super) fn samples(Pair { client, server, proto, port }: &Pair) -> Query {
    let ends = [client.condition("from"), server.condition("to"), port.map(|port| format!("to-port={port}"))];
    let rest = [format!("proto={proto}"), "outcome=no-reply".into(), "direction=out".into()];
    let filter = conditions(ends.iter().flatten().chain(&rest).map(String::as_str)).into();
    Query { filter, limit: Some(SAMPLES), ..Query::default() }
}

/// A flag of the user's own stays as it is, and may then let in more.
fn narrowed(filter: &Filter, more: &str) -> Filter {
    let mut more = conditions(more.split_whitespace());
    more.retain(|it| filter.conditions().all(|own| own.key() != it.key()));
    filter.with(more)
}

fn conditions<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<Condition> {
    texts.filter_map(|text| text.parse().ok()).collect()
}
