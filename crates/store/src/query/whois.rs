//! Whose connection was this?
//!
//! A connection's final row holds all that an answer needs: its whole life and its total counts. Questions are
//! answered in batches, in the order of their times, so that a row group is read once for all that it concerns.

mod candidates;

use std::net::IpAddr;
use std::time::Duration;

use podwire_model::{
    Answer, Endpoint, Gap, Inquiry, Question, Reading, Scope, Tenure, Timestamp, When, Window,
};

use self::candidates::{Ends, Search, Timeline};
use crate::connection::Span;
use crate::coverage::IN_FLIGHT;
use crate::dictionary::Names;
use crate::error::Error;
use crate::extent::Extent;
use crate::row::Row;
use crate::row_group::RowReader;
use crate::snapshot::{CancelCheck, Snapshot};
use crate::{gaps, holdings};

/// After the clock has been set back by up to this, the times that it had reached are not the future.
const LONGEST_STEP_BACK: Duration = Duration::from_secs(86_400);
const QUESTIONS_AT_ONCE: usize = 4096;
/// A batch whose questions have met more rows than this puts its later half off, which bounds its memory.
const ROWS_AT_ONCE: usize = 65_536;

/// Gives each answer with its question's place.
pub(crate) fn answer(
    snapshot: &mut Snapshot,
    questions: &[Question],
    scope: &Scope,
    check: CancelCheck,
    each: &mut dyn FnMut(usize, Answer),
) -> Result<(), Error> {
    let extent = snapshot.extent();
    let when = |place: usize| questions[place].when.unwrap_or(When::new(extent.until, Duration::ZERO));
    let mut order: Vec<_> = (0..questions.len()).collect();
    order.sort_by_key(|place| when(*place).at);
    let mut finder = Finder { present: present(snapshot, &extent), snapshot, names: Names::default(), check };

    let (mut left, mut at_once) = (&order[..], QUESTIONS_AT_ONCE);
    while !left.is_empty() {
        let case = |place: &usize| Case::new(&questions[*place], when(*place), scope, finder.snapshot);
        let mut cases: Vec<_> = left.iter().take(at_once).map(case).collect();
        finder.find_matches(&mut cases)?;
        finder.find_missing(&mut cases)?;
        finder.find_witnesses(&mut cases, scope)?;
        at_once = (2 * cases.len()).min(QUESTIONS_AT_ONCE);
        // Taken again, since the search may have met damage.
        let known = gaps::merged(finder.snapshot.extent().gaps);
        for Case { when, inquiry, mut gaps, was_in_use, .. } in cases {
            gaps.extend(known.iter().filter(|gap| gap.touches(when.window())).cloned());
            // What a report tells of has happened, so a tolerance that reaches past the present is no gap.
            if extent.is_recording && when.at > finder.present {
                gaps.push(gaps::between(finder.present, Timestamp::MAX, gaps::FUTURE));
            }
            each(left[0], inquiry.judge(gaps::touching(gaps, when.window()), was_in_use));
            left = &left[1..];
        }
    }
    Ok(())
}

/// A question, while it is being answered.
struct Case {
    when: When,
    ip: Option<IpAddr>,
    inquiry: Inquiry,
    /// `None` once it wants no more rows.
    search: Option<Search>,
    rows_met: usize,
    /// Where rows that might have matched are gone.
    gaps: Vec<Gap>,
    /// A local socket had its address, before or after NAT.
    was_in_use: bool,
}

impl Case {
    fn new(question: &Question, when: When, scope: &Scope, snapshot: &Snapshot) -> Self {
        let ip = question.address.map(|address| address.ip);
        let tenures = ip.map(|ip| tenures(snapshot, ip, when.around())).unwrap_or_default();
        let inquiry = Inquiry::new(question, when, &tenures, scope);
        let search = Some(Search::new(when.window(), ends(question, inquiry.readings())));
        Self { when, ip, inquiry, search, rows_met: 0, gaps: Vec::new(), was_in_use: false }
    }
}

/// When the node had `ip`, as far as that touches `window`.
fn tenures(snapshot: &Snapshot, ip: IpAddr, window: Window) -> Vec<Tenure> {
    let beginnings = snapshot.slices.values().skip(1).map(|next| next.began).chain([Timestamp::MAX]);
    let lives =
        snapshot.slices.values().zip(beginnings).map(|(slice, next)| (slice, next.max(slice.clock_high)));
    let then = lives.filter(|(slice, end)| Span::at(slice.clock_low).with(*end).touches(window));
    let tenures = then.flat_map(|(slice, end)| holdings::tenures(&slice.holdings, ip, end));
    tenures.filter(|tenure| tenure.window.overlaps(window)).collect()
}

/// What a row must have to be worth decoding, which is true of all that [`Question::fit`] accepts.
fn ends(question: &Question, readings: &[Reading]) -> [Ends; 2] {
    let mut ours = Ends::default();
    let mut theirs = Ends {
        listed: Vec::from_iter(question.peer),
        are_theirs: true,
        or_backend_unknown: true,
        ..Ends::default()
    };
    for Reading { question, is_the_nodes, .. } in readings {
        let Some(address) = question.address else { continue };
        ours.listed.push(address);
        ours.or_outside_unknown |= is_the_nodes;
        if !is_the_nodes {
            // A connection that a proxy in the pod took may stand for any port, and any peer.
            ours.redirected.push(address.ip);
            theirs.redirected.push(address.ip);
        }
    }
    [ours, theirs]
}

/// Up to when the connections that are open in the newest slice are known to have been open.
fn present(snapshot: &Snapshot, extent: &Extent) -> Timestamp {
    let reached = snapshot.slices.values().map(|slice| slice.clock_high);
    let reached =
        reached.filter(|time| *time <= extent.until + LONGEST_STEP_BACK).fold(extent.until, Ord::max);
    if extent.is_recording { reached + IN_FLIGHT } else { reached }
}

struct Finder<'a, 'b> {
    snapshot: &'a mut Snapshot<'b>,
    present: Timestamp,
    names: Names,
    check: CancelCheck<'a>,
}

impl Finder<'_, '_> {
    fn find_matches(&mut self, cases: &mut Vec<Case>) -> Result<(), Error> {
        let (superseded, present) = (self.snapshot.corrections().superseded, self.present);
        self.scan(cases, |case, row| {
            if row.is_final && !superseded.contains(&row.seq) {
                // Its span is its life, unless the clock was stepped during it.
                let Span { earliest, latest } = row.span;
                let latest = if row.record.end.is_none() { latest.max(present) } else { latest };
                case.inquiry.consider(&row.whole_record(), Window::through(earliest, latest));
                case.rows_met += 1;
            }
        })
    }

    /// The connections that went on into the next slice count among the missing if that is lost.
    fn find_missing(&mut self, cases: &mut [Case]) -> Result<(), Error> {
        for (number, metadata) in self.snapshot.slices.clone() {
            let is_cut_off = self.snapshot.is_cut_off(number)
                || self.snapshot.after(number).is_some_and(|next| next.has_lost_the_open);
            let is_asked = |span: &Span| cases.iter().any(|case| span.touches(case.when.window()));
            if !is_cut_off && !metadata.evictions.values().any(is_asked) {
                continue;
            }
            let Some(slice) = self.snapshot.open(number)? else { continue };
            let summaries =
                self.snapshot.catalog.unless_damaged(number, metadata.reach(), slice.summaries())?;
            for summary in summaries.iter().flatten().filter(|summary| is_cut_off || summary.tenant.is_some())
            {
                (self.check)()?;
                for case in cases.iter_mut() {
                    let may_match = |it: &Reading| {
                        summary.span.touches(it.window) && summary.may_match(&it.question, it.is_the_nodes)
                    };
                    case.gaps.extend(case.inquiry.readings().iter().any(may_match).then(|| summary.gap()));
                }
            }
        }
        Ok(())
    }

    fn find_witnesses(&mut self, cases: &mut Vec<Case>, scope: &Scope) -> Result<(), Error> {
        for case in cases.iter_mut() {
            case.search = case.ip.filter(|_| case.inquiry.needs_a_witness()).map(|ip| {
                Search::new(
                    case.when.around(),
                    [Ends { listed: vec![Endpoint { ip, port: None }], ..Ends::default() }],
                )
            });
        }
        self.scan(cases, |case, row| {
            case.was_in_use = scope.concerns(&row.record)
                && case.ip.is_some_and(|ip| row.record.shows_use_of(ip, case.when.around()));
            case.search.take_if(|_| case.was_in_use);
        })
    }

    /// Shows each case the rows that its search may want.
    fn scan(&mut self, cases: &mut Vec<Case>, mut each: impl FnMut(&mut Case, &Row)) -> Result<(), Error> {
        let windows = cases.iter().filter_map(|case| Some(case.search.as_ref()?.window));
        let all = |all: Window, one: Window| Window {
            since: all.since.min(one.since),
            until: all.until.max(one.until),
        };
        let Some(all) = windows.reduce(all) else { return Ok(()) };
        let wants =
            |case: &Case, span: Span| case.search.as_ref().is_some_and(|search| span.touches(search.window));
        for number in self.snapshot.touching(all) {
            let span = self.snapshot.slices.get(&number).map_or(Span::EMPTY, |slice| slice.span);
            if number != self.snapshot.newest() && !cases.iter().any(|case| wants(case, span)) {
                continue;
            }
            let Some(slice) = self.snapshot.open(number)? else { continue };
            for group in self.snapshot.groups(&slice, all) {
                let span = group.bounds.span;
                if !cases.iter().any(|case| wants(case, span)) {
                    continue;
                }
                self.snapshot.catalog.read(&group, |group| {
                    let (timeline, mut reader) = (Timeline::of(&group)?, RowReader::new(group));
                    let (mut nth, mut rows_met) = (0, cases.iter().map(|case| case.rows_met).sum::<usize>());
                    while let Some(case) = cases.get_mut(nth) {
                        nth += 1;
                        let Some(search) = case.search.as_ref().filter(|search| span.touches(search.window))
                        else {
                            continue;
                        };
                        (self.check)()?;
                        rows_met -= case.rows_met;
                        for index in search.rows(&reader.group, &timeline)? {
                            if case.search.is_some() {
                                each(case, reader.row(index, &mut self.names)?);
                            }
                        }
                        rows_met += case.rows_met;
                        while rows_met > ROWS_AT_ONCE && cases.len() > 1 {
                            rows_met -=
                                cases.drain(cases.len() / 2..).map(|case| case.rows_met).sum::<usize>();
                        }
                    }
                    Ok(())
                })?;
            }
        }
        Ok(())
    }
}
