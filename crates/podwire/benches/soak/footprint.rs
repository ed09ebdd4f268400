//! Whether our processes' memory and descriptors level off.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::measure::memory;
use crate::parts::Parts;

/// As shares of the run. The time before them lets caches fill after the last restart.
const EARLY: Range<f64> = 0.6..0.8;
const LATE: Range<f64> = 0.8..2.0;
/// The two newest slices keep their parts open, which pile up until they are packed.
const OPEN_PARTS: usize = 2 * 64;

/// For each process: when, its own resident MiB, and its descriptors.
#[derive(Default)]
pub(crate) struct Footprints(BTreeMap<&'static str, Vec<(f64, [f64; 2])>>);

impl Footprints {
    pub(crate) fn note(&mut self, share: f64, parts: &Parts) {
        for (name, pid) in parts.pids() {
            let open = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
            let (parts, others): (Vec<_>, Vec<_>) = open
                .filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok())
                .partition(|path| path.extension().is_some_and(|it| it == "part"));
            let descriptors = others.len() + parts.len().saturating_sub(OPEN_PARTS);
            self.0.entry(name).or_default().push((share, [memory(pid, "RssAnon"), descriptors as f64]));
        }
    }

    pub(crate) fn are_flat(&self) -> bool {
        let was_read =
            |period: Range<f64>| self.0.values().flatten().any(|(share, _)| period.contains(share));
        if !(was_read(EARLY) && was_read(LATE)) {
            println!("the run was too short to judge memory and descriptors");
            return false;
        }
        let rising = self.0.iter().filter(|(name, readings)| {
            let [[mib, descriptors], [later_mib, later_descriptors]] = [EARLY, LATE].map(|period| {
                let within = readings.iter().filter(|(share, _)| period.contains(share));
                // A leak raises the lowest reading. A burst does not.
                [0, 1].map(|index| within.clone().map(|(_, it)| it[index]).fold(f64::MAX, f64::min))
            });
            let peak = readings.iter().map(|(_, [mib, _])| *mib).fold(0.0, f64::max);
            println!("{name:20} {mib:5.1} to {later_mib:5.1} MiB (at most {peak:.0}), {descriptors:3} to {later_descriptors:3} descriptors");
            let lowest = |tenth: u8| readings.iter().filter(|(share, _)| (share * 10.0) as u8 == tenth).map(|(_, it)| it[0]).reduce(f64::min);
println!("{:20} lowest in each tenth: {:.1?}", "", Vec::from_iter((0..10).filter_map(lowest)));
later_mib > mib * 1.1 + 1.0 || later_descriptors > descriptors + 3.0
        });
        rising.count() == 0
    }
}
