//! The order of a listing: `podwire_model::Ranking` in SQL.

use podwire_model::{Field, Outcome, Query, Ranking};

use super::view::RecordSql;

/// `ORDER BY` and `LIMIT`, for joined connections.
pub(crate) fn of_records(asked: &Query) -> String {
    let Some(order) = &asked.order else {
        let limit = asked.limit.map(|limit| format!(" LIMIT {limit}")).unwrap_or_default();
        return format!("ORDER BY NOT final, if(final, end, start), node, id{limit}");
    };
    let stored = RecordSql::stored();
    let key = match order.key() {
        "bytes" => "tx_bytes + rx_bytes".to_owned(),
        "sent" => "tx_bytes".to_owned(),
        "received" => "rx_bytes".to_owned(),
        "packets" => "tx_packets + rx_packets".to_owned(),
        "end" => "(NOT final, if(final, toUnixTimestamp64Milli(end), 0))".to_owned(),
        "duration" => {
            "(NOT final, if(final, greatest(dateDiff('millisecond', start, end), 0), 0))".to_owned()
        }
        "owner" => format!("ifNull({}, '')", stored.field(Field::Owner)),
        "process" => "toString(owner_process)".to_owned(),
        "remote" => format!(
            "(NOT ({}), remote_ip, if(proto IN ('tcp', 'udp'), remote_port + 1, 0))",
            stored.remote.is_ipv4()
        ),
        "state" => format!(
            "(indexOf(['{}'], toString(outcome)), final)",
            Vec::from_iter(Outcome::ALL.iter().map(|it| it.name())).join("', '")
        ),
        _ => "start".to_owned(),
    };
    let way = if order.is_descending { "DESC" } else { "ASC" };
    format!("ORDER BY {key} {way}, start, id, node LIMIT {}", asked.limit.unwrap_or(Ranking::MAX))
}
