//! How much of a window an answer rests on.

use std::time::Duration;

use podwire_model::{Gap, Timestamp, Window};

/// A window that ends no later than now, and its gaps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Covered {
    pub window: Window,
    pub gaps: Vec<Gap>,
}

impl Covered {
    /// A window from [`Timestamp::MIN`] stands for all of history, and so begins where that does.
    pub fn new(used: Window, mut gaps: Vec<Gap>, now: Timestamp) -> Self {
        let until = used.until.min(now);
        let leading = gaps.iter().filter(|gap| gap.from == Timestamp::MIN && gap.to < until);
        let window = Window { since: leading.map(|gap| gap.to).min().unwrap_or(used.since), until };
        gaps.retain(|gap| gap.to > window.since && gap.from < until);
        for gap in &mut gaps {
            (gap.from, gap.to) = (gap.from.max(window.since), gap.to.min(until));
        }
        gaps.sort_by(|a, b| (a.from, &a.reason).cmp(&(b.from, &b.reason)));
        gaps.dedup();
        Self { window, gaps }
    }

    /// The part of the time that no gap leaves out, from 0 to 1.
    pub fn share(&self) -> f64 {
        let (mut missing, mut reached) = (Duration::ZERO, self.window.since);
        for gap in self.gaps.iter().filter(|gap| gap.leaves_time_out()) {
            missing += gap.to.since(gap.from.max(reached));
            reached = reached.max(gap.to);
        }
        let whole = self.window.until.since(self.window.since);
        if whole.is_zero() { 0.0 } else { 1.0 - missing.div_duration_f64(whole) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_gaps_count_once_and_all_of_history_begins_with_its_first_node() {
        let at = Timestamp::from_millis;
        let gaps = [(0, 100), (0, 110), (150, 170), (160, 180), (165, 166), (200, 260)];
        let gaps = gaps.map(|(from, to)| Gap { from: at(from), to: at(to), reason: String::new() });
        let covered = Covered::new(Window { since: at(0), until: at(260) }, gaps.into(), at(200));
        assert_eq!((covered.window, covered.gaps.len()), (Window { since: at(100), until: at(200) }, 4));
        assert!((covered.share() - 0.6).abs() < 1e-9);
    }
}
