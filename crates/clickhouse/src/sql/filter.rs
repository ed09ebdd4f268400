//! A filter as a condition on a view.

use podwire_model::{Attribute, Clause, Condition, EndedBy, Filter, Kind, LabelTest, Merge, Side, Test};

use super::view::{End, HAS_FAILED, HAS_PORTS, Party, RecordSql};
use super::{Query, all, any, list};

/// One end of a connection.
struct Place<'a> {
    party: &'a Party,
    addresses: Vec<&'a End>,
    is_ours: bool,
}

impl<'a> Place<'a> {
    fn both(view: &'a RecordSql) -> [Self; 2] {
        let theirs = vec![&view.remote, &view.backend, &view.origin];
        [
            Self { party: &view.owner, addresses: vec![&view.local, &view.outside], is_ours: true },
            Self { party: &view.peer, addresses: theirs, is_ours: false },
        ]
    }
}

/// Rows as they are stored may lack such a column.
pub(crate) fn reads_an_added_column(attribute: Attribute) -> bool {
    use Attribute::{DnsError, Exe, Image, Sni, User};
    attribute.is_of_the_whole_life() || matches!(attribute, User | Exe | Image | Sni | DnsError)
}

pub(crate) fn matches(filter: &Filter, view: &RecordSql, query: &mut Query) -> String {
    let places = Place::both(view);
    let (naming, others): (Vec<_>, Vec<_>) =
        filter.clauses().iter().partition(|clause| clause.names_workload());
    let is_named =
        any(places.iter().map(|place| all(naming.iter().map(|clause| holds(clause, view, place, query)))));
    let others = others.iter().map(|clause| {
        let anywhere = any(places.iter().map(|place| holds(clause, view, place, query)));
        if clause.is_negated() { format!("NOT {anywhere}") } else { anywhere }
    });
    all(others.chain([is_named]))
}

/// Whether the owner, and whether the peer, is the one whom the plain flags ask about.
pub(crate) fn asks_about(filter: &Filter, view: &RecordSql, query: &mut Query) -> [String; 2] {
    let clauses = || filter.clauses().iter().filter(|clause| clause.names_party());
    Place::both(view).map(|place| all(clauses().map(|clause| holds(clause, view, &place, query))))
}

fn holds(clause: &Clause, view: &RecordSql, place: &Place, query: &mut Query) -> String {
    let direction = &view.direction;
    let side = match (clause.subject().1, place.is_ours) {
        (Side::Either, _) => None,
        (Side::From, true) | (Side::To, false) => Some(format!("{direction} IN ('out', 'forward')")),
        (Side::From, false) | (Side::To, true) => Some(format!("{direction} = 'in'")),
    };
    let (listed, rest) = list::look_up(clause, view, place.party, &place.addresses, query);
    let tests = rest.into_iter().map(|condition| test(condition, view, place, query));
    all(side.into_iter().chain([any(tests.chain(listed))]))
}

fn test(condition: &Condition, view: &RecordSql, place: &Place, query: &mut Query) -> String {
    let (text, who) = (query.text_parameter(condition.value()), place.party);
    let mut is = |expression: &str, value: &str| format!("{expression} = {}", query.text_parameter(value));
    let at_any_address = |test: &dyn Fn(&End) -> String| {
        any(place.addresses.iter().map(|end| format!("{} AND {}", end.is_there, test(end))))
    };
    match condition.test() {
        Test::Namespace => format!("{} = {text}", who["namespace"]),
        Test::Pod { namespace, prefix } => {
            let namespace = namespace.as_ref().map(|namespace| is(&who["namespace"], namespace));
            let name = who.name_if(Kind::Pod);
            all(namespace
                .into_iter()
                .chain([format!("{name} != '' AND startsWith({name}, {})", query.text_parameter(prefix))]))
        }
        Test::Workload { qualifier, name } => {
            let qualifier = qualifier.as_ref().map(|asked| {
                any([
                    is(&who["namespace"], asked),
                    is(&format!("lower({})", who["workload_kind"]), &asked.to_ascii_lowercase()),
                ])
            });
            all(qualifier.into_iter().chain([is(&who["workload"], name)]))
        }
        Test::Service { namespace, name } => {
            let namespace = namespace.as_ref().map(|namespace| is(&who["service_namespace"], namespace));
            all(namespace.into_iter().chain([is(&who["service"], name)]))
        }
        Test::Fqdn(pattern) => fits(view.host_name(condition.subject().0), pattern, query),
        Test::Label(selector) => {
            let requirements = selector
                .requirements()
                .map(|(key, test)| label_test(&who.label(&query.text_parameter(key)), test, query));
            all([format!("{} IN ('pod', 'container')", who["kind"])].into_iter().chain(requirements))
        }
        Test::Ip(range) => {
            let (first, last) = (query.address(range.network()), query.address(range.broadcast()));
            let family = if range.addr().is_ipv4() { "" } else { "NOT " };
            at_any_address(&|end| {
                format!("{} BETWEEN {first} AND {last} AND {family}({})", end.ip, end.is_ipv4())
            })
        }
        Test::Port(ports) => {
            let (first, last) = (query.number(*ports.start()), query.number(*ports.end()));
            at_any_address(&|end| format!("{HAS_PORTS} AND {} BETWEEN {first} AND {last}", end.port))
        }
        Test::Proto(proto) => is("proto", &proto.to_string()),
        Test::Direction(direction) => is(&view.direction, direction.name()),
        Test::Outcome(outcome) => is("outcome", outcome.name()),
        Test::Process => {
            let (process, cut) = (&who["process"], Condition::COMM_LEN);
            format!("{process} = {text} OR (length({process}) = {cut} AND startsWith({text}, {process}))")
        }
        Test::Pid(pid) => format!("{0} != 0 AND {0} = {1}", who["pid"], query.number(*pid)),
        Test::Container => {
            let is_id = condition.value().len() >= Condition::SHORT_ID_LEN;
            let by_id = is_id
                .then(|| format!("{} = 'container' AND startsWith({}, {text})", who["kind"], who["uid"]));
            any([&who["container"], &who.name_if(Kind::Container)]
                .map(|name| format!("{name} = {text}"))
                .into_iter()
                .chain(by_id))
        }
        Test::Unit => format!("{0} = {text} OR {0} = concat({text}, '.service')", who.name_if(Kind::Unit)),
        Test::Kind(kind) => is(&who["kind"], kind.name()),
        Test::User(id) => is(&who["user"], &id.to_string()),
        Test::Exe => fits(&who["exe"], condition.value(), query),
        Test::Image => fits(&who["image"], condition.value(), query),
        Test::Failed(has_failed) => format!("{HAS_FAILED} = {has_failed}"),
        Test::EndedBy(end) => any(EndedBy::ALL
            .iter()
            .filter(|own| end.includes(**own))
            .map(|own| format!("ended_by = '{own}'"))),
        Test::DnsError(error) => is(&view.dns_error, error.name()),
        Test::AtLeast(column, least) => {
            let is_known = match column.merge() {
                Merge::Sum => format!("counted AND ({} > 0 OR rtt_us > 0)", column.name()),
                _ => format!("{} > 0", column.name()),
            };
            format!("{is_known} AND {} >= {}", column.name(), query.number(*least))
        }
        Test::Node => format!("{} = {text} OR {} = {text}", view.node, who["node"]),
    }
}

fn fits(text: &str, pattern: &str, query: &mut Query) -> String {
    let pattern = pattern.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_").replace('*', "%");
    format!("{text} != '' AND {text} LIKE {}", query.text_parameter(&pattern))
}

fn label_test(value: &str, test: &LabelTest, query: &mut Query) -> String {
    match test {
        LabelTest::Exists => format!("{value} IS NOT NULL"),
        LabelTest::Absent => format!("{value} IS NULL"),
        LabelTest::In(set) => format!("has({}, {value})", query.texts(set)),
        LabelTest::NotIn(set) => format!("NOT has({}, {value})", query.texts(set)),
        LabelTest::Above(bound) => {
            format!("ifNull(toInt64OrNull({value}) > {}, false)", query.signed(*bound))
        }
        LabelTest::Below(bound) => {
            format!("ifNull(toInt64OrNull({value}) < {}, false)", query.signed(*bound))
        }
    }
}
