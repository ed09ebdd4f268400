//! Questions about a window of the history, whose answers are gathered before anything is printed.

use podwire_api::{Search, SourceKind};
use podwire_insight::Covered;
use podwire_model::{Gap, Timestamp};

use crate::args::{Cli, Past};
use crate::{output, time};

const MAX_GAPS_SHOWN: usize = 10;

pub(super) struct History {
    pub(super) search: Search,
    pub(super) kind: SourceKind,
    opened: Timestamp,
}

impl History {
    /// Needs the runtime.
    pub(super) fn open(cli: &Cli, past: &Past) -> anyhow::Result<Self> {
        Self::open_from(cli, past, |_| Timestamp::MIN)
    }

    /// The same, where the window's start comes from its end unless it is given.
    pub(super) fn open_from(
        cli: &Cli,
        past: &Past,
        since: fn(Timestamp) -> Timestamp,
    ) -> anyhow::Result<Self> {
        let clock = past.reading.clock();
        time::show_in(&clock.zone);
        let window = time::window(&clock, [&past.since, &past.until], since)?;
        let source = super::clickhouse::source(cli, &past.hub, &past.reading)?;
        Ok(Self { search: Search::new(source.client()?, window), kind: source.kind(), opened: clock.now })
    }

    /// The time before the history began is none, unless that is all of the window.
    pub(super) fn has_gaps(&self) -> bool {
        let covered = Covered::new(self.search.window, self.search.gaps.clone(), self.opened);
        covered.share() == 0.0 || covered.gaps.iter().any(|gap| !gap.reason.ends_with(Gap::BEFORE_HISTORY))
    }

    /// Says on standard error what the answer rests on.
    pub(super) fn close(self) -> Covered {
        let covered = Covered::new(self.search.window, self.search.gaps, self.opened);
        // Rounded down, so that only a window with no gap shows as whole.
        let (window, share) = (covered.window, (covered.share() * 1000.0).floor() / 10.0);
        let share =
            if share == 0.0 && covered.share() > 0.0 { "under 0.1".to_owned() } else { share.to_string() };
        output::note(&format!(
            "window {}: {share}% of this time was recorded",
            time::span(window.since, window.until)
        ));
        self.search.namespaces.iter().for_each(|names| output::note(&output::describe_scope(names)));
        for gap in covered.gaps.iter().take(MAX_GAPS_SHOWN) {
            output::note(&format!("gap from {}", output::describe_gap(gap)));
        }
        if covered.gaps.len() > MAX_GAPS_SHOWN {
            output::note(&format!(
                "and {} more, which `podwire flows` lists",
                covered.gaps.len() - MAX_GAPS_SHOWN
            ));
        }
        covered
    }
}
