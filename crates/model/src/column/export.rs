//! Which fields each export has, in which order and by which names.
//!
//! A field that an export's lists do not mention follows the others, under its default name. So a new field needs
//! nothing here until it is released, when it goes at the end of each order to keep its place.

use std::sync::LazyLock;

use super::Field;

/// A form in which records leave podwire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Export {
    Json,
    Csv,
    ClickHouse,
    Otlp,
}

/// Fields by their own names.
struct Released {
    /// `FIELD=NAME` where the export's name is not the default.
    order: &'static str,
    left_out: &'static str,
}

const JSON: Released = Released {
    order:
        "id start end cluster node proto direction outcome owner local remote outside backend origin peer dns
            tx_bytes rx_bytes tx_packets rx_packets
            unresolved peer_unresolved outside_unknown backend_unknown tunnel",
    left_out: "",
};

const CSV: Released = Released {
    order: "id start end cluster node proto direction outcome
            owner_kind owner_namespace owner_name owner_uid owner_container owner_pid owner_process
            owner_workload owner_workload_kind owner_node owner_zone owner_region
            local remote outside backend origin
            peer_kind peer_namespace peer_name peer_uid peer_workload peer_workload_kind
            peer_service peer_service_namespace peer_node peer_zone peer_region peer_watched
            dns tx_bytes rx_bytes tx_packets rx_packets
            unresolved peer_unresolved tunnel outside_unknown backend_unknown",
    left_out: "owner_runtime owner_service owner_service_namespace owner_host_network owner_served_by_pods owner_watched
               peer_container peer_runtime peer_host_network peer_served_by_pods peer_pid peer_process peer_user peer_exe
        peer_image",
};

const CLICKHOUSE: Released = Released {
    order: "node id start end cluster proto direction outcome dns unresolved peer_unresolved tunnel
            tx_bytes rx_bytes tx_packets rx_packets
            local_ip local_port remote_ip remote_port outside_ip outside_port backend_ip backend_port
            origin_ip origin_port
            owner_kind owner_namespace owner_name owner_uid owner_container owner_workload owner_workload_kind
            owner_service owner_service_namespace owner_zone owner_region
            owner=owner_identity owner_process owner_node owner_pid owner_watched
            peer_kind peer_namespace peer_name peer_uid peer_container peer_workload peer_workload_kind
            peer_service peer_service_namespace peer_zone peer_region
            peer=peer_identity peer_process peer_node peer_pid peer_watched
            outside_unknown backend_unknown",
    left_out: "owner_runtime owner_host_network owner_served_by_pods peer_runtime peer_host_network peer_served_by_pods",
};

/// The exporter itself names what OpenTelemetry's conventions name by the direction, or by the owner's kind.
const OTLP: Released = Released {
    order: "node=host.name cluster=k8s.cluster.name owner_zone=cloud.availability_zone owner_region=cloud.region
            owner_kind owner_name owner_workload
            outside_ip outside_port backend_ip backend_port origin_ip origin_port
            owner_pid=process.pid owner_process=process.executable.name dns=dns.question.name
            id proto direction outcome start end unresolved peer_unresolved outside_unknown backend_unknown tunnel
            tx_bytes rx_bytes tx_packets rx_packets
            peer_kind peer_namespace peer_name peer_workload peer_service peer_service_namespace
            peer_node peer_zone peer_watched owner_image=container.image.name
        owner_user=user.id owner_exe=process.executable.path sni=tls.client.server_name",
    left_out: "local_ip local_port remote_ip remote_port
               owner_namespace owner_uid owner_container owner_runtime owner_workload_kind owner_service
               owner_service_namespace owner_host_network owner_served_by_pods owner_node owner_watched
               peer_uid peer_container peer_runtime peer_workload_kind peer_region peer_host_network
               peer_served_by_pods peer_pid peer_process peer_user peer_exe
        peer_image",
};

impl Export {
    const ALL: [Self; 4] = [Self::Json, Self::Csv, Self::ClickHouse, Self::Otlp];

    /// In its order, each with its name here.
    pub fn fields(self) -> &'static [(String, Field)] {
        static FIELDS: LazyLock<[Vec<(String, Field)>; 4]> =
            LazyLock::new(|| Export::ALL.map(Export::arrange));
        &FIELDS[self as usize]
    }

    fn arrange(self) -> Vec<(String, Field)> {
        let Released { order, left_out } = self.released();
        let mut rest = Field::all();
        rest.retain(|field| {
            self.can_show(*field) && left_out.split_whitespace().all(|it| it != field.name())
        });
        let mut arranged = Vec::new();
        for word in order.split_whitespace() {
            let (own, name) = word.split_once('=').map_or((word, None), |(own, name)| (own, Some(name)));
            for field in rest.extract_if(.., |field| field.name() == own) {
                arranged.push((name.map_or_else(|| self.default_name(field), str::to_owned), field));
            }
        }
        arranged.extend(rest.into_iter().map(|field| (self.default_name(field), field)));
        arranged
    }

    fn released(self) -> Released {
        match self {
            Self::Json => JSON,
            Self::Csv => CSV,
            Self::ClickHouse => CLICKHOUSE,
            Self::Otlp => OTLP,
        }
    }

    /// An end is whole in text and in two parts elsewhere. ClickHouse has a party both whole and in parts.
    fn can_show(self, field: Field) -> bool {
        let is_text = matches!(self, Self::Json | Self::Csv);
        match field {
            Field::Column(column) => !is_text || column.port().or(column.address()).is_none(),
            Field::Endpoint(..) => is_text,
            Field::Party(_) => matches!(self, Self::Json | Self::ClickHouse),
            Field::OfParty(..) => self != Self::Json,
        }
    }

    fn default_name(self, field: Field) -> String {
        let name = field.name();
        match field {
            _ if self != Self::Otlp => name.into_owned(),
            Field::OfParty(role, field) => format!("podwire.{role}.{}", field.name()),
            Field::Column(column) if column.port().or(column.address()).is_some() => {
                format!("podwire.{}", name.replace("_ip", ".address").replace("_port", ".port"))
            }
            _ => format!("podwire.{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_word_of_the_lists_names_one_field_once() {
        for export in Export::ALL {
            let Released { order, left_out } = export.released();
            let mut known = Field::all();
            known.retain(|field| export.can_show(*field));
            for word in order.split_whitespace().chain(left_out.split_whitespace()) {
                let found = known.extract_if(.., |field| word.split('=').next() == Some(&field.name()));
                assert_eq!(found.count(), 1, "{word} in {export:?}");
            }
        }
    }
}
