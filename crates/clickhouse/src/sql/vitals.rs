//! The health of a group: `podwire_model::Meter` in SQL.

use podwire_model::{Histogram, Measure, Vitals};

use super::view::HAS_FAILED;
use super::{Query, share};
use crate::server::Row;

/// What a share has of its connection's signs, each followed by a comma. A time of zero is unknown.
pub(super) fn signs(asked: &podwire_model::Query, query: &mut Query) -> String {
    let response = "if(direction != 'in' AND response_us != 0, greatest(toInt64(response_us) - if(connect_us = 0, rtt_us, least(connect_us, rtt_us)), 1), response_us)";
    let times = match asked.measure {
        Measure::Traffic => return String::new(),
        Measure::Health => ["connect_us", "piece.8", "response_us"].map(String::from),
        Measure::Trends => ["connect_us", "piece.8", response]
            .map(|time| format!("{time} - {time} % intExp10(length(toString({time})) - 1)")),
        Measure::Failures => ["0"; 3].map(String::from),
    };
    let ([connect, rtt, response], moved) = (times, share::moved(asked));
    format!(
        "piece.7 AS resent, piece.7 != 0 OR piece.8 != 0 OR {} AS tells_resent, {HAS_FAILED} AS has_failed,
        toUnixTimestamp64Milli(if(outcome = 'established', {moved}, start)) AS failed_from, toUnixTimestamp64Milli({moved}) AS failed_until,
        {} = toUnixTimestamp64Milli(start) AND start >= {} AS has_opened,
        toUInt32({connect}) AS connect_time, toUInt32({rtt}) AS round_trip, toUInt32({response}) AS response_time, ",
        asked.measure == Measure::Failures,
        share::beginning(asked),
        query.time(asked.window.since),
    )
}

/// The columns that [`read`] takes, each after a comma.
pub(crate) fn sums(measure: Measure) -> String {
    if measure == Measure::Traffic {
        return String::new();
    }
    let (fails, opens) = ("connects AND is_whole AND has_failed", "connects AND is_whole AND has_opened");
    let histograms = [
        ("connect_time", opens),
        ("round_trip", "connects AND tx_packets + rx_packets > 0"),
        ("response_time", opens),
    ];
    let histograms = histograms.map(|(time, counts)| {
        format!("(sumMapIf([{time}], [toUInt64(1)], {counts} AND {time} != 0) AS all_{time}).1, all_{time}.2")
    });
    format!(
        ", countIf({fails}) AS failures, sumIf(resent, sends AND tells_resent) AS all_resent,
        sumIf(tx_packets, sends AND tells_resent) AS segments, minIf(failed_from, {fails}), maxIf(failed_until, {fails}), {},
        sum(failures) OVER (), sum(all_resent) OVER (), sum(segments) OVER ()",
        histograms.join(", ")
    )
}

/// Those of a group, and the counts of all groups.
pub(crate) fn read(row: &mut Row) -> Option<[Vitals; 2]> {
    let counts = |row: &mut Row| {
        Some(Vitals {
            failures: row.number()?,
            retransmits: row.number()?,
            segments: row.number()?,
            ..Vitals::default()
        })
    };
    let histogram = |row: &mut Row| {
        let (mut times, mut counts, mut histogram) = (row.array()?, row.array()?, Histogram::default());
        while let Some((time, count)) = times.number().zip(counts.number()) {
            histogram.add(time.try_into().ok()?, count);
        }
        Some(histogram)
    };
    let own = counts(row)?;
    let failing = Some((row.time()?, row.time()?)).filter(|_| own.failures > 0);
    Some([
        Vitals { failing, connect: histogram(row)?, rtt: histogram(row)?, response: histogram(row)?, ..own },
        counts(row)?,
    ])
}
