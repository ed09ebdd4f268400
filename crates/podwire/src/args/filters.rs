//! The filter flags. They are built by hand because `--not` depends on their order.

mod values;

use anyhow::Context;
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, Error, FromArgMatches};
use podwire_model::{Attribute, Condition, Filter, Side};

const NOT: &str = "not";

#[derive(Debug)]
pub(crate) struct Filters(pub(crate) Filter);

impl Args for Filters {
    fn augment_args(command: Command) -> Command {
        let not = Arg::new(NOT).long(NOT).num_args(0).default_missing_value("");
        let all = flags().map(|(attribute, side)| flag(attribute, side));
        let all = all.chain([not.help("Leave out what the next filter matches")]);
        command.args(all.map(|arg| arg.action(ArgAction::Append).help_heading("Filters")))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Filters {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let places = |id: &str| matches.indices_of(id).into_iter().flatten();
        let mut typed: Vec<(usize, Option<&Vec<Condition>>)> =
            places(NOT).map(|place| (place, None)).collect();
        for id in flags().map(|(attribute, side)| attribute.flag(side)) {
            typed.extend(places(&id).zip(matches.get_many(&id).into_iter().flatten().map(Some)));
        }
        typed.sort_by_key(|(place, _)| *place);
        let mut typed = typed.into_iter().map(|(_, conditions)| conditions);
        let mut all = Vec::new();
        while let Some(next) = typed.next() {
            match next {
                Some(conditions) => all.extend(conditions.iter().cloned()),
                None => {
                    let message = "--not needs a filter after it, as in --not --port 53";
                    let negated =
                        typed.next().flatten().ok_or_else(|| Error::raw(ErrorKind::Format, message))?;
                    all.extend(negated.iter().cloned().map(Condition::negate));
                }
            }
        }
        let filter = Filter::from(all);
        filter.check().map_err(|error| Error::raw(ErrorKind::Format, error))?;
        Ok(Self(filter))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|filters| *self = filters)
    }
}

/// `NAME: KEY=VALUE KEY=VALUE`, with the keys of the API.
pub(super) fn named(text: &str) -> anyhow::Result<podwire_export::NamedFilter> {
    let cure = "write one as \"mail: to-port=25 to-port=587\", with no comma";
    let is_a_name = |name: &str| podwire_model::is_label_value(name.trim()) && !name.trim().is_empty();
    let (name, words) = text
        .split_once(':')
        .filter(|(name, _)| is_a_name(name))
        .with_context(|| format!("it has no name: {cure}"))?;
    let mut conditions = Vec::new();
    for word in words.split_whitespace() {
        let (key, value) = word
            .trim_start_matches('-')
            .split_once('=')
            .with_context(|| format!("{word:?} has no =: {cure}"))?;
        let (is_negated, key) = key.strip_prefix("not-").map_or((false, key), |key| (true, key));
        let (attribute, side) = flags()
            .find(|(attribute, side)| attribute.flag(*side) == key)
            .with_context(|| format!("{key:?} is no filter of `podwire flows`"))?;
        conditions.extend(
            values::read(attribute, side, value)?
                .into_iter()
                .map(|it| if is_negated { it.negate() } else { it }),
        );
    }
    let filter = Filter::from(conditions);
    anyhow::ensure!(!filter.is_empty(), "it has no filter: {cure}");
    filter.check()?;
    Ok(podwire_export::NamedFilter { name: name.trim().to_owned(), filter })
}

fn flags() -> impl Iterator<Item = (Attribute, Side)> {
    Attribute::ALL.iter().flat_map(|attribute| attribute.sides().iter().map(|side| (*attribute, *side)))
}

fn flag(attribute: Attribute, side: Side) -> Arg {
    let (value_name, help) = describe(attribute);
    let arg = Arg::new(attribute.flag(side))
        .long(attribute.flag(side))
        .value_name(value_name)
        .value_parser(move |text: &str| values::read(attribute, side, text));
    match (side, attribute) {
        (Side::From, _) => arg.help("  at the end that began the connection"),
        (Side::To, _) => arg.help("  at the end that accepted it"),
        (_, Attribute::Namespace) => arg.help(help).short('n'),
        (_, Attribute::Label) => arg.help(help).short('l').alias("selector"),
        (_, Attribute::Fqdn) => arg.help(help).alias("dns"),
        (_, Attribute::Proto) => arg.help(help).alias("protocol"),
        (_, Attribute::Node) => arg.help(help).alias("node-name"),
        (_, Attribute::Failed) => arg.help(help).value_name(None).num_args(0).default_missing_value("true"),
        _ => arg.help(help),
    }
}

fn describe(attribute: Attribute) -> (&'static str, &'static str) {
    match attribute {
        Attribute::Namespace => ("NAME", "A namespace"),
        Attribute::Pod => ("[NS/]PREFIX", "Pods whose names begin this way"),
        Attribute::Workload => ("[NS/]NAME", "A Deployment, StatefulSet, CronJob or other top controller"),
        Attribute::Service => ("[NS/]NAME", "A Service"),
        Attribute::Fqdn => ("PATTERN", "The DNS name that was asked for, such as *.example.com"),
        Attribute::Label => ("SELECTOR", "A Kubernetes label selector"),
        Attribute::Ip => (
            "ADDR[/LEN]",
            "An address or range, before or after NAT. Any filter takes @FILE, a list of values",
        ),
        Attribute::Port => ("PORT[-PORT]", "A port or range, before or after NAT"),
        Attribute::Proto => ("PROTO", "tcp, udp, icmp, or another name or number"),
        Attribute::Direction => ("DIRECTION", "out, in, forward or unknown"),
        Attribute::Outcome => ("OUTCOME", "established, refused or no-reply"),
        Attribute::Process => ("NAME", "A process's name"),
        Attribute::Pid => ("PID", "A process's ID, as the node sees it"),
        Attribute::Container => ("NAME", "A container's name, or a Docker or Podman ID"),
        Attribute::Unit => ("NAME", "A systemd unit"),
        Attribute::Kind => {
            ("KIND", "pod, container, attachment, unit, process, service, node, range, external or unknown")
        }
        Attribute::Node => ("NAME", "A node"),
        Attribute::User => ("UID", "A process's user, as the node sees it, or root"),
        Attribute::Exe => ("PATTERN", "The file that a process runs, such as /tmp/*"),
        Attribute::Image => ("PATTERN", "A container's image, such as *nginx*"),
        Attribute::Sni => ("PATTERN", "The name in the TLS client hello"),
        Attribute::Failed => ("", "Refused, unanswered, cut off, or answered with an error by DNS"),
        Attribute::EndedBy => ("END", "close, reset, client-reset, server-reset or timeout"),
        Attribute::DnsError => ("CODE", "nxdomain, servfail, refused, formerr, notimp or other"),
        Attribute::MinConnect => ("DURATION", "Took at least this long to connect, such as 50ms"),
        Attribute::MinRtt => ("DURATION", "Had a round trip of at least this"),
        Attribute::MinResponse => ("DURATION", "Waited at least this long for the server's first byte"),
        Attribute::MinRetransmits => ("N", "Sent at least this many segments again"),
    }
}
