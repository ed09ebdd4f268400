//! Totals, with each byte and each connection counted once across the fleet.

use podwire_export::Failure;
use podwire_model::{
    FieldValue, Gap, GroupBy, GroupId, Measure, Sum, Timestamp, Total, Totals, Vitals, Window,
};

use super::Archive;
use super::connections::{self, Connections};
use crate::server::Row;
use crate::sql::{Query, share, vitals};

impl Archive {
    /// With a gap if they may be too high. The window is a [`Survey`](super::Survey)'s, and the reach is every node
    /// that exported in it.
    pub async fn totals(&self, asked: &podwire_model::Query) -> Result<(Totals, Option<Gap>), Failure> {
        let window = asked.window;
        let of_flows = |part: Window, begun: Window| {
            let mut query = Query::default();
            let connections = Connections::filtered(part, asked, &mut query);
            let reach = Connections::exporting("node", window, &mut query);
            let is_new = format!(
                "first_seen >= {} AND first_seen < {}",
                query.time(begun.since),
                query.time(begun.until)
            );
            (share::shares(&connections, asked, &reach, &is_new, &mut query), query)
        };
        let is_everything = asked.filter.is_empty()
            && asked.scope.is_everything()
            && asked.distinct.is_empty()
            && asked.measure == Measure::Traffic;
        let rollup = match &asked.group_by {
            Some(by) if is_everything => self.rollup(window, by).await?,
            _ => None,
        };
        let (mut parts, mut since) = (Vec::new(), Timestamp::MIN);
        for (rollup, &hours) in rollup.iter().flat_map(|it| it.hours.iter().map(move |hours| (it, hours))) {
            // The first has the connections that were open as the hours began, even if it has no time.
            let begun = Window { since, until: hours.since };
            parts.extend([
                of_flows(Window { since: since.max(window.since), ..begun }, begun),
                rollup.shares(hours),
            ]);
            since = hours.until;
        }
        parts.push(of_flows(
            Window { since: since.max(window.since), ..window },
            Window { since, until: Timestamp::MAX },
        ));
        let (mut totals, mut unplaced) = (Totals::new(asked), 0);
        for (shares, query) in parts {
            unplaced += self.add_up(&shares, query, asked, &mut totals).await?;
        }
        Ok((totals, (unplaced > 0).then(|| Gap::unplaced(unplaced, window))))
    }

    /// Returns the bytes of `shares` that may be counted at both ends.
    async fn add_up(
        &self,
        shares: &str,
        mut query: Query,
        asked: &podwire_model::Query,
        totals: &mut Totals,
    ) -> Result<u64, Failure> {
        let keys = asked.group_by.as_ref().map(GroupBy::keys).unwrap_or_default();
        let groups = Vec::from_iter((0..keys.len()).map(|place| format!("g{place}"))).join(", ");
        let adds = "sends AND tx_bytes + tx_packets > 0 OR receives AND rx_bytes + rx_packets > 0 OR connects AND is_whole";
        let distinct = String::from_iter(
            (0..asked.distinct.len()).map(|place| format!("uniqExactIf(d{place}, {adds}), ")),
        );
        let sums = |unit| {
            let sum = |not| {
                format!(
                    "sumIf(tx_{unit}, sends AND {not} is_turned) + sumIf(rx_{unit}, receives AND NOT ({not} is_turned))"
                )
            };
            (format!("{} AS sent_{unit}", sum("NOT")), format!("{} AS received_{unit}", sum("")))
        };
        let [(sent_bytes, received_bytes), (sent_packets, received_packets)] = ["bytes", "packets"].map(sums);
        query.text = format!(
            "SELECT {groups}, {distinct}{sent_bytes}, {received_bytes}, {sent_packets}, {received_packets}, 0, sumIf(connects, is_whole) AS connections,
                    sum(sent_bytes) OVER (), sum(received_bytes) OVER (), sum(sent_packets) OVER (), sum(received_packets) OVER (), 0,
                    sum(connections) OVER (), sum(sumIf(rx_bytes, is_unplaced)) OVER (){}
             FROM {shares}
             GROUP BY {groups} ORDER BY sent_bytes + received_bytes DESC, connections DESC LIMIT {}",
            vitals::sums(asked.measure), Totals::most_groups(asked)
        );

        let sum = |row: &mut Row| Some((connections::counts(row)?, row.number()?));
        let read = |row: &mut Row| {
            let mut total = Total::default();
            for key in &keys {
                let value: Option<FieldValue> = serde_json::from_value(row.value()?).ok()?;
                total.fields.extend(value.map(|value| (key.clone(), value)));
            }
            for which in &asked.distinct {
                total.set_distinct(*which, row.number()?);
            }
            let (own, of_all, unplaced) = (sum(row)?, sum(row)?, row.number()?);
            let [vitals, all_vitals] =
                if asked.measure == Measure::Traffic { [None, None] } else { vitals::read(row)?.map(Some) };
            Some((Total { vitals: vitals.map(Box::new), ..total }, own, of_all, all_vitals, unplaced))
        };
        let mut rows = self.server.select(&query).await?;
        let (mut left, mut vitals_left, mut unplaced) = (None, None, 0);
        while let Some((total, (counts, connections), of_all, all_vitals, unplaced_of_all)) =
            rows.next(read).await?
        {
            vitals_left =
                vitals_left.or(all_vitals).zip(total.vitals.as_deref()).map(|(left, own): (Vitals, _)| {
                    Vitals {
                        failures: left.failures.saturating_sub(own.failures),
                        retransmits: left.retransmits.saturating_sub(own.retransmits),
                        segments: left.segments.saturating_sub(own.segments),
                        ..left
                    }
                });
            totals.merge(Total { sum: Sum::new(counts, connections), ..total });
            let (counts_left, connections_left) = left.unwrap_or(of_all);
            left = Some((counts_left.since(counts), connections_left.saturating_sub(connections)));
            unplaced = unplaced_of_all;
        }
        left.into_iter().for_each(|(counts, connections)| {
            totals.add_to(GroupId::OVERFLOW, Sum::new(counts, connections))
        });
        vitals_left.iter().for_each(|left| totals.vitals_of(GroupId::OVERFLOW).merge(left));
        Ok(unplaced)
    }
}
