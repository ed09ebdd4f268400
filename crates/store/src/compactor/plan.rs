//! Decides what the compactor does next. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::metadata::Form;
use crate::shelf::Shelf;

/// How long counts are kept by the minute, unless the disk runs short.
const FULL_DETAIL: Duration = Duration::from_secs(86_400);
/// The newest history keeps its full detail in this part of `--max-disk`, whatever else must go.
const FULL_DETAIL_PARTS: u64 = 8;
/// The traces of a tenant's evicted rows may take this part of its share.
const TRACE_PARTS: u64 = 4;
/// Of a plan that is made with the shelf locked.
const MAX_STEPS: usize = 1000;

pub(super) enum Job {
    Pack,
    /// Rewrites a packed slice of format 1.
    Migrate,
    Compact,
    /// Takes some tenants' rows, and what can be spared of others' summaries.
    Shrink {
        evict: Vec<String>,
        fade: Vec<String>,
    },
    /// Reads the slice's shares, which are needed only once the disk runs short.
    Weigh,
    Delete,
}

/// What a tenant takes up in a slice and could give back, in bytes.
pub(super) struct Share {
    pub(super) tenant: String,
    pub(super) rows: u64,
    /// What is left of evicted rows, beyond the least that is kept.
    pub(super) traces: u64,
}

/// The shares of compacted slices, as far as they have been read. Each has them in the order of their tenants.
pub(super) type Shares = BTreeMap<u32, Vec<Share>>;

/// What loses nothing comes first, and then what loses least.
pub(super) fn next(shelf: &Shelf, shares: &Shares) -> Option<(u32, Job)> {
    let of_form = |form| shelf.slices.iter().filter(move |slice| slice.form == Some(form));
    if let Some(slice) = of_form(Form::Live).next().filter(|slice| slice.number < shelf.settled_before) {
        return Some((slice.number, Job::Pack));
    }
    if let Some(slice) = shelf.slices.iter().rfind(|slice| slice.is_format_1 && slice.form.is_some()) {
        return Some((slice.number, Job::Migrate));
    }
    let is_short = shelf.bytes() > shelf.limits.comfortable_bytes();
    if let Some(slice) = of_form(Form::Packed).find(|slice| !shelf.is_being_followed(slice.number)) {
        let detailed = of_form(Form::Live).chain(of_form(Form::Packed)).map(|slice| slice.bytes).sum::<u64>();
        let is_too_much = detailed + shelf.newest_bytes > shelf.limits.max_disk / FULL_DETAIL_PARTS;
        if shelf.has_kept(slice, FULL_DETAIL) || (is_short && is_too_much) {
            return Some((slice.number, Job::Compact));
        }
    }
    if !is_short {
        return None;
    }
    if let Some(slice) = of_form(Form::Compacted).find(|slice| !shares.contains_key(&slice.number)) {
        return Some((slice.number, Job::Weigh));
    }
    let compacted =
        of_form(Form::Compacted).filter_map(|slice| Some((slice.number, &shares.get(&slice.number)?[..])));
    make_room(shelf, &compacted.collect::<Vec<_>>(), of_form(Form::Compacted).map(|slice| slice.bytes).sum())
}

/// Always taking from the tenant that has most gives each its max-min fair share.
fn make_room(shelf: &Shelf, slices: &[(u32, &[Share])], all_bytes: u64) -> Option<(u32, Job)> {
    let mut tenants = BTreeMap::<&str, (u64, u64)>::new();
    for share in slices.iter().flat_map(|(_, shares)| *shares) {
        let (bytes, traces) = tenants.entry(&share.tenant).or_default();
        (*bytes, *traces) = (*bytes + share.rows + share.traces, *traces + share.traces);
    }
    // Rollups and footers are freed only with their slice, and must not crowd out the rows.
    let fixed = all_bytes.saturating_sub(tenants.values().map(|(bytes, _)| bytes).sum());
    let oldest_has_rows = slices.first()?.1.iter().any(|share| share.rows > 0);
    if fixed > all_bytes / 4 * if oldest_has_rows { 3 } else { 1 } {
        return Some((shelf.slices.front()?.number, Job::Delete));
    }
    // A rewrite costs the same whatever it takes, so it takes all that its slice would soon be asked for.
    let max_disk = shelf.limits.max_disk;
    let mut wanted = (shelf.bytes() + (shelf.limits.slice_bytes(0) / 2).min(max_disk / 32))
        .saturating_sub(shelf.limits.comfortable_bytes());
    let (mut chosen, mut evict, mut fade, mut taken) = (None, Vec::new(), Vec::new(), BTreeSet::new());
    while wanted > 0 && taken.len() < MAX_STEPS {
        let (tenant, (bytes, traces)) = tenants.iter_mut().max_by_key(|(_, (bytes, _))| *bytes)?;
        let fades = *traces > *bytes / TRACE_PARTS;
        let given = |(number, shares): &(u32, &[Share])| {
            let share = shares.get(shares.binary_search_by_key(tenant, |share| &share.tenant).ok()?)?;
            let freed = if fades { share.traces } else { share.rows };
            (freed > 0 && !taken.contains(&(*number, *tenant, fades))).then_some((*number, freed))
        };
        let Some((number, freed)) = slices.iter().find_map(given) else { break };
        taken.insert((number, *tenant, fades));
        (wanted, *bytes, *traces) =
            (wanted.saturating_sub(freed), *bytes - freed, *traces - if fades { freed } else { 0 });
        if *chosen.get_or_insert(number) == number {
            if fades { &mut fade } else { &mut evict }.push((*tenant).to_owned());
        }
    }
    Some((chosen?, Job::Shrink { evict, fade }))
}
