//! What one look at a conntrack entry shows. No I/O, no clock.

use std::net::SocketAddr;
use std::time::Duration;

use podwire_model::nat::{Timeouts, Translation};
use podwire_model::{Timestamp, Tuple};

/// An entry's time left is given in whole seconds, rounded down.
const ROUNDING: Duration = Duration::from_secs(1);
/// The kernel counts that time in ticks of up to 10 ms.
const TICKS: Duration = Duration::from_millis(20);

/// An entry, as it was at some moment from `from` to `to`.
#[derive(Clone, Debug)]
pub(crate) struct Sighting {
    pub(crate) entry: Translation,
    pub(crate) from: Timestamp,
    pub(crate) to: Timestamp,
}

impl Sighting {
    /// Where packets that arrive as `inbound` end up.
    pub(crate) fn inner_end(&self, inbound: Tuple) -> SocketAddr {
        let Translation { key, reply, .. } = &self.entry;
        let end = if *reply == inbound { key.original.src } else { reply.src };
        (end.ip, end.port.unwrap_or_default()).into()
    }

    pub(crate) fn began(&self) -> Option<Timestamp> {
        self.entry.started.map(|since_epoch| Timestamp::MIN + since_epoch)
    }

    /// A time that the latest packet did not come before.
    ///
    /// Some states have a shorter time-out than is assumed here, and make this far too early. Then only an
    /// `earlier` sighting can show that packets are passing.
    pub(crate) fn active_since(&self, earlier: &Self, timeouts: Timeouts) -> Timestamp {
        let by_time_left = self.from - (timeouts.quiet_for(&self.entry) + ROUNDING + TICKS);
        let elapsed = self.from.since(earlier.to);
        let was_renewed = self.entry.expires_in + elapsed >= earlier.entry.expires_in + ROUNDING + TICKS;
        let shows_time_left = !self.entry.progress.offloaded && !earlier.entry.progress.offloaded;
        if was_renewed && shows_time_left { by_time_left.max(earlier.from) } else { by_time_left }
    }
}

#[cfg(test)]
mod tests {
    use podwire_model::Proto;
    use podwire_model::nat::Progress;

    use super::*;

    const NOW: i64 = 1_800_000_000_000;

    fn sighting(millis_later: i64, seconds_left: u64) -> Sighting {
        let original = Tuple::new(Proto::TCP, ([10, 0, 0, 2].into(), 4000), ([192, 0, 2, 1].into(), 80));
        let entry = Translation {
            key: original.into(),
            reply: original.reversed(),
            progress: Progress { answered: true, assured: true, ..Progress::default() },
            expires_in: Duration::from_secs(seconds_left),
            counts: None,
            started: None,
            stopped: None,
        };
        let at = Timestamp::from_millis(NOW + millis_later);
        Sighting { entry, from: at, to: at }
    }

    /// In milliseconds after the first sighting.
    fn active_since(first: &Sighting, later: &Sighting) -> i64 {
        later.active_since(first, Timeouts::default()).millis() - NOW
    }

    #[test]
    fn rounding_never_makes_a_packet_look_later_than_it_was() {
        let fresh = sighting(0, 431_999);
        assert_eq!(active_since(&fresh, &fresh), -1020);
        assert_eq!(active_since(&fresh, &sighting(900, 431_999)), -120);
    }

    #[test]
    fn a_short_time_out_shows_life_only_by_being_renewed() {
        let unacknowledged = sighting(0, 299);
        assert!(active_since(&unacknowledged, &sighting(900, 299)) < -400_000_000);
        assert!(active_since(&unacknowledged, &sighting(1100, 298)) < -400_000_000);
        assert_eq!(active_since(&unacknowledged, &sighting(1100, 299)), 0);
    }

    #[test]
    fn an_idle_entry_that_was_picked_up_in_mid_stream_does_not_look_active() {
        let mut idle_for_100_s = sighting(0, 199);
        idle_for_100_s.entry.progress = Progress::default();
        assert_eq!(active_since(&idle_for_100_s, &idle_for_100_s), -101_020);
    }
}
