//! What a query can tell apart. With this, a columnar executor judges one record for each class of rows.

use crate::{
    Attribute, Clause, Column, Direction, Field, FieldValue, Grouping, PeerNetwork, Query, Record, Timestamp,
    Value,
};

/// Where one of a group's values comes from, for all the rows of a class.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    Fixed(Option<FieldValue>),
    /// Each row's own value in this column.
    Column(Column),
    /// The step of time.
    Step,
}

impl Term {
    pub fn column(&self) -> Option<Column> {
        if let Self::Column(column) = self { Some(*column) } else { None }
    }
}

impl Query {
    /// Whether [`Self::class_of`] tells any values of a column of high cardinality apart.
    pub fn looks_at(&self, column: Column) -> bool {
        match column {
            Column::Start => {
                self.scope.beginnings().is_some_and(|all| all.values().any(|since| *since > Timestamp::MIN))
            }
            Column::Dns if self.groups_by_host() => true,
            _ => self.clauses_on(column).next().is_some(),
        }
    }

    /// Whether [`Record::peer_class`] can make a difference.
    pub fn minds_the_peer_class(&self) -> bool {
        let mut fields = self.group_by.iter().flat_map(|by| by.fields());
        !self.scope.is_everything()
            || fields.any(|field| matches!(field, Field::Locality | Field::PeerNetwork))
    }

    /// Among records of one [`Record::peer_class`], two values of one class make no difference to [`Self::select`],
    /// [`Self::count`] or [`Self::terms`], unless the query [needs the whole row](Self::needs_whole_row). A later time
    /// is never of a lower class.
    pub fn class_of(&self, column: Column, value: &Value<'_>) -> u16 {
        if let Value::Text(text) = value {
            return self.class_of_text(column, text);
        } else if let Value::Time(time) = value {
            let beginnings = self.scope.beginnings().into_iter().flat_map(|all| all.values());
            return beginnings.filter(|since| *since <= time).count().try_into().unwrap_or(u16::MAX);
        }
        let held = self.clauses_on(column).map(|clause| match value {
            Value::Address(ip) => clause.holds_for_address(*ip),
            Value::Number(number) => {
                u32::try_from(*number).is_ok_and(|number| clause.holds_for_number(number))
            }
            _ => false,
        });
        bits(held)
    }

    /// The same for a column of text.
    pub fn class_of_text(&self, column: Column, text: &str) -> u16 {
        bits(self.clauses_on(column).map(|clause| clause.holds_for_dns(text)).chain([self.groups_by_host()]))
    }

    /// One for each key of the grouping, and then one for each distinct count.
    pub fn terms(&self, like: &Record) -> Vec<Term> {
        let of_field = |field: Field| {
            column_of(field, like).map_or_else(|| Term::Fixed(field.value_of(like)), Term::Column)
        };
        let keys = self.group_by.iter().flat_map(|by| by.groupings()).map(|grouping| match grouping {
            Grouping::Field(field) => of_field(*field),
            Grouping::Label(key) => {
                Term::Fixed(like.owner.identity.label(key).map(|it| FieldValue::Text(it.to_owned())))
            }
            Grouping::Time(_) => Term::Step,
        });
        keys.chain(self.distinct.iter().map(|which| of_field(which.field()))).collect()
    }

    /// That tells the rows with a DNS name from those without.
    fn groups_by_host(&self) -> bool {
        self.group_by.iter().flat_map(|by| by.fields()).any(|field| field == Field::Host)
    }

    /// At most six: an attribute has up to three sides, each negated or not.
    fn clauses_on(&self, column: Column) -> impl Iterator<Item = &Clause> {
        self.filter.clauses().iter().filter(move |clause| Some(clause.subject().0) == attribute(column))
    }
}

fn bits(bits: impl Iterator<Item = bool>) -> u16 {
    bits.fold(0, |class, bit| (class << 1) | u16::from(bit))
}

/// The filter that looks at a column of high cardinality.
fn attribute(column: Column) -> Option<Attribute> {
    use Column::*;
    match column {
        LocalIp | RemoteIp | OutsideIp | BackendIp | OriginIp => Some(Attribute::Ip),
        LocalPort | RemotePort | OutsidePort | BackendPort | OriginPort => Some(Attribute::Port),
        OwnerPid | PeerPid => Some(Attribute::Pid),
        Dns => Some(Attribute::Fqdn),
        Sni => Some(Attribute::Sni),
        ConnectUs => Some(Attribute::MinConnect),
        RttUs => Some(Attribute::MinRtt),
        ResponseUs => Some(Attribute::MinResponse),
        _ => None,
    }
}

/// The column of high cardinality whose value a field has, in records like this one.
fn column_of(field: Field, like: &Record) -> Option<Column> {
    let true_remote = match (like.backend, like.origin) {
        (Some(_), _) => Column::BackendIp,
        (_, Some(_)) => Column::OriginIp,
        _ => Column::RemoteIp,
    };
    match (field, like.direction) {
        (Field::Pid, _) => Some(Column::OwnerPid),
        (Field::Dns, _) => Some(Column::Dns),
        (Field::Sni, _) => Some(Column::Sni),
        (Field::DnsQuery, _) => Some(Column::DnsQuery),
        (Field::Host, _) => {
            like.calls_a_stranger().then_some(if like.dns.is_some() { Column::Dns } else { true_remote })
        }
        (Field::LocalIp, _) => Some(Column::LocalIp),
        (Field::RemoteIp, _) => Some(Column::RemoteIp),
        (Field::Peer, _) => like.peer.full_name().is_none().then_some(true_remote),
        (Field::PeerNetwork, _) => {
            matches!(like.peer_network(), Some(PeerNetwork::Address(_))).then_some(true_remote)
        }
        (Field::Port, Direction::In) => Some(Column::LocalPort),
        (Field::Port, Direction::Out | Direction::Forward) => {
            Some(if like.backend.is_some() { Column::BackendPort } else { Column::RemotePort })
        }
        _ => None,
    }
}
