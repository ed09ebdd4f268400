//! A sealed row, and the columns in which it is stored.

use std::borrow::Cow;
use std::convert::Infallible;
use std::sync::LazyLock;

use foldhash::HashMap;
use podwire_model::{Cardinality, Column, Counts, Merge, Record, Timestamp, Type, Value};

use crate::connection::{Connection, Span, Tally};
use crate::error::Malformed;

/// A connection's record, with its counts in one bucket.
#[derive(Clone, Debug)]
pub(crate) struct Row {
    /// Store-wide.
    pub(crate) seq: i64,
    pub(crate) record: Record,
    /// In a final row, the counts of the connection's whole life, if it had others too.
    pub(crate) whole: Option<Counts>,
    pub(crate) last_seen: Timestamp,
    /// No row of its connection follows. To a query, a connection that is still open has such a row too.
    pub(crate) is_final: bool,
    /// The connection's in a final row, and otherwise just `last_seen`.
    pub(crate) span: Span,
}

impl Row {
    pub(crate) fn blank() -> Self {
        let (record, last_seen) = (Record::blank(), Timestamp::MIN);
        Self { seq: 0, record, whole: None, last_seen, is_final: false, span: Span::at(last_seen) }
    }

    pub(crate) fn of(connection: &Connection, tally: &Tally, is_final: bool) -> Self {
        let (record, last_seen, span) = (connection.record.clone(), tally.last_seen, connection.span);
        let mut row = Self { seq: 0, record, whole: None, last_seen, is_final, span };
        row.count(connection.record.counts, tally, is_final.then_some(span));
        row
    }

    /// Makes it the row of `tally`, of a connection with these counts in all. Only a final one is given its `life`.
    pub(crate) fn count(&mut self, whole: Option<Counts>, tally: &Tally, life: Option<Span>) {
        self.record.counts = whole.and(Some(tally.counts));
        self.whole = whole.filter(|whole| life.is_some() && *whole != tally.counts);
        (self.last_seen, self.is_final) = (tally.last_seen, life.is_some());
        self.span = life.unwrap_or(Span::at(tally.last_seen));
    }

    /// Makes a final row one that others follow.
    pub(crate) fn reopen(&mut self) {
        (self.is_final, self.whole, self.span) = (false, None, Span::at(self.last_seen));
    }

    pub(crate) fn counts(&self) -> Counts {
        self.record.counts.unwrap_or_default()
    }

    /// With the counts of its whole life, if the row is final.
    pub(crate) fn whole_record(&self) -> Cow<'_, Record> {
        match self.whole {
            None => Cow::Borrowed(&self.record),
            counts => Cow::Owned(Record { counts, ..self.record.clone() }),
        }
    }

    /// Its span, which has no end while the connection is open.
    pub(crate) fn life(&self) -> Span {
        if self.is_final && self.record.end.is_none() { self.span.with(Timestamp::MAX) } else { self.span }
    }

    /// What its span is, unless the clock was stepped.
    pub(crate) fn plain_span(&self) -> Span {
        if self.is_final { Span::of(&self.record) } else { Span::at(self.last_seen) }
    }
}

/// A column of a row. Most are the record's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stored {
    Record(Column),
    Seq,
    Final,
    /// Null where it is the record's end.
    LastSeen,
    /// Both are null where they are those of [`Row::plain_span`].
    Earliest,
    Latest,
    /// Follows from the addresses, and spares most queries reading them.
    PeerClass,
    Whole(Column),
}

const OWN: [Stored; 6] =
    [Stored::Seq, Stored::Final, Stored::LastSeen, Stored::Earliest, Stored::Latest, Stored::PeerClass];

static ALL: LazyLock<Vec<Stored>> = LazyLock::new(|| {
    let record = Column::ALL.iter().copied().map(Stored::Record);
    record.chain(OWN).chain(sums().map(Stored::Whole)).collect()
});

/// How many columns add up.
pub(crate) const SUMS: usize = {
    let (mut nth, mut sums) = (0, 0);
    while nth < Column::ALL.len() {
        sums += matches!(Column::ALL[nth].merge(), Merge::Sum) as usize;
        nth += 1;
    }
    sums
};

/// The columns that add up.
pub(crate) fn sums() -> impl Iterator<Item = Column> {
    Column::ALL.iter().copied().filter(|column| column.merge() == Merge::Sum)
}

pub(crate) fn gauges() -> impl Iterator<Item = Column> {
    Column::ALL.iter().copied().filter(|column| column.merge() == Merge::Gauge)
}

/// `values` are in the order of [`sums`].
#[inline]
pub(crate) fn counts_of(mut values: impl Iterator<Item = u64>) -> Counts {
    let mut counts = Counts::default();
    Stored::each(
        #[inline(always)]
        |column| {
            if let Stored::Record(column) = column
                && let Some(count) = column.count(&mut counts)
            {
                *count = values.next().unwrap_or(0);
            }
        },
    );
    counts
}

impl Stored {
    /// One more than the highest [`place`](Self::place).
    pub(crate) const PLACES: usize = 2 * Column::ALL.len() + OWN.len();

    /// In the order in which they must be set.
    pub(crate) fn all() -> &'static [Self] {
        &ALL
    }

    /// The same order, for the loops that run for every row. See [`Column::try_each`].
    #[inline(always)]
    pub(crate) fn try_each<E>(mut each: impl FnMut(Self) -> Result<(), E>) -> Result<(), E> {
        Column::try_each(
            #[inline(always)]
            |column| each(Self::Record(column)),
        )?;
        let [seq, is_final, last_seen, earliest, latest, peer_class] = OWN;
        each(seq)?;
        each(is_final)?;
        each(last_seen)?;
        each(earliest)?;
        each(latest)?;
        each(peer_class)?;
        Column::try_each(
            #[inline(always)]
            |column| if column.merge() == Merge::Sum { each(Self::Whole(column)) } else { Ok(()) },
        )
    }

    #[inline(always)]
    pub(crate) fn each(mut each: impl FnMut(Self)) {
        let Ok(()) = Self::try_each::<Infallible>(
            #[inline(always)]
            |column| {
                each(column);
                Ok(())
            },
        );
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        static BY_NAME: LazyLock<HashMap<Cow<str>, Stored>> =
            LazyLock::new(|| ALL.iter().map(|it| (it.name(), *it)).collect());
        BY_NAME.get(name).copied()
    }

    #[inline(always)]
    pub(crate) fn place(self) -> usize {
        let own = Column::ALL.len();
        match self {
            Self::Record(column) => column as usize,
            Self::Seq => own,
            Self::Final => own + 1,
            Self::LastSeen => own + 2,
            Self::Earliest => own + 3,
            Self::Latest => own + 4,
            Self::PeerClass => own + 5,
            Self::Whole(column) => own + OWN.len() + column as usize,
        }
    }

    pub(crate) fn name(self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::Record(column) => column.name(),
            Self::Seq => "seq",
            Self::Final => "final",
            Self::LastSeen => "last_seen",
            Self::Earliest => "earliest",
            Self::Latest => "latest",
            Self::PeerClass => "peer_class",
            Self::Whole(column) => return format!("total_{}", column.name()).into(),
        })
    }

    #[inline(always)]
    pub(crate) fn value_type(self) -> Type {
        match self {
            Self::Record(column) | Self::Whole(column) => column.value_type(),
            Self::Seq => Type::Number,
            Self::Final => Type::Flag,
            Self::PeerClass => Type::Word,
            Self::LastSeen | Self::Earliest | Self::Latest => Type::Time,
        }
    }

    /// Whether its values are kept as they are, and not as codes.
    #[inline(always)]
    pub(crate) fn is_numeric(self) -> bool {
        matches!(self.value_type(), Type::Number | Type::Id | Type::Time)
    }

    /// Whether rows are sorted by it.
    pub(crate) fn is_shared(self) -> bool {
        matches!(self, Self::Final | Self::PeerClass)
            || matches!(self, Self::Record(column) if column.cardinality() == Cardinality::Low)
    }

    /// Whether it is the same in all of a connection's rows, for as long as its names are.
    pub(crate) fn describes(self) -> bool {
        self == Self::PeerClass || matches!(self, Self::Record(column) if column.merge() == Merge::Latest)
    }

    /// Whether a null in it stands for the value of another column.
    pub(crate) fn is_derived(self) -> bool {
        matches!(self, Self::LastSeen | Self::Earliest | Self::Latest)
    }

    #[inline(always)]
    pub(crate) fn get(self, row: &Row) -> Value<'_> {
        let unless = |time, plain| if Some(time) == plain { Value::Null } else { Value::Time(time) };
        match self {
            Self::Record(column) => column.get(&row.record),
            Self::Seq => Value::Number(row.seq.cast_unsigned()),
            Self::Final => Value::Flag(row.is_final),
            Self::LastSeen => unless(row.last_seen, row.record.end),
            Self::Earliest => unless(row.span.earliest, Some(row.plain_span().earliest)),
            Self::Latest => unless(row.span.latest, Some(row.plain_span().latest)),
            Self::PeerClass => Value::Word(row.record.peer_class().name().into()),
            Self::Whole(column) => row
                .whole
                .and_then(|mut whole| column.count(&mut whole).copied())
                .map_or(Value::Null, Value::Number),
        }
    }

    #[inline(always)]
    pub(crate) fn set(self, row: &mut Row, value: &Value<'_>) -> Result<(), Malformed> {
        let time = if let Value::Time(time) = value { Some(*time) } else { None };
        match (self, value) {
            (Self::Record(column), _) => {
                return column.set(&mut row.record, value).ok_or(Malformed(column.name()));
            }
            (Self::Seq, Value::Number(seq)) => row.seq = seq.cast_signed(),
            (Self::Seq, _) => row.seq = 0,
            (Self::Final, _) => row.is_final = matches!(value, Value::Flag(true)),
            (Self::LastSeen, _) => row.last_seen = time.or(row.record.end).ok_or(Malformed("last_seen"))?,
            (Self::Earliest, _) => row.span.earliest = time.unwrap_or(row.plain_span().earliest),
            (Self::Latest, _) => row.span.latest = time.unwrap_or(row.plain_span().latest),
            (Self::Whole(column), Value::Number(number)) => {
                *column.count(row.whole.get_or_insert_default()).ok_or(Malformed(column.name()))? = *number;
            }
            // A file that is older than this column has the others.
            (Self::Whole(Column::Retransmits), _) => {}
            (Self::Whole(_), _) => row.whole = None,
            (Self::PeerClass, _) => {}
        }
        Ok(())
    }

    /// The value that a numeric column keeps as `number`.
    #[inline(always)]
    pub(crate) fn value_of(self, number: Option<i64>) -> Value<'static> {
        match (number, self.value_type()) {
            (None, _) => Value::Null,
            (Some(millis), Type::Time) => Value::Time(Timestamp::from_millis(millis)),
            (Some(number), _) => Value::Number(number.cast_unsigned()),
        }
    }
}

/// How a numeric column keeps `value`.
#[inline(always)]
pub(crate) fn number_of(value: &Value<'_>) -> Option<i64> {
    match value {
        Value::Number(number) => Some(number.cast_signed()),
        Value::Time(time) => Some(time.millis()),
        _ => None,
    }
}
