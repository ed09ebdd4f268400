//! The command line, and its help.

mod agent;
mod clickhouse;
mod exports;
mod filters;
mod hub;
mod insight;
mod mistakes;
mod net;
mod see;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, CommandFactory, Parser, Subcommand};
use podwire_model::{Endpoint, Proto, PublicAddress};
pub(crate) use podwire_tunnel::flags::Tunnel;

pub(crate) use self::agent::{AgentArgs, DEFAULT_DATA_DIR};
use self::clickhouse::Fleet;
pub(crate) use self::clickhouse::SchemaArgs;
use self::filters::Filters;
pub(crate) use self::hub::{HubAccess, HubArgs};
pub(crate) use self::insight::{CheckArgs, CostArgs, GenerateArgs, HealthArgs, Past, Policy};
pub(crate) use self::mistakes::{explain, nearest, reason};
pub(crate) use self::net::{NetArgs, NetCommand};
pub(crate) use self::see::{TopArgs, TopBy, TopSort, UiArgs};
use crate::output::Format;
use crate::time::{Clock, DateOrder, Zone};
use crate::{address, units};

/// Names and counts every connection on a container node.
#[derive(Debug, Parser)]
#[command(name = "podwire", version, max_term_width = 110, arg_required_else_help = false, after_help = EXAMPLES)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// The socket of `podwire agent`, for commands that ask it [env: PODWIRE_SOCKET] [default: /run/podwire/agent.sock]
    #[arg(long, global = true, value_name = "PATH", display_order = 100)]
    pub(crate) socket: Option<PathBuf>,
    /// The form of rows, for commands that print them; json is one object a line
    #[arg(short, long, global = true, value_name = "FORMAT", default_value = "table")]
    #[arg(ignore_case = true, display_order = 100)]
    pub(crate) output: Format,
}

impl Cli {
    /// With every command's own arguments, and none that clap would add to them.
    pub(crate) fn whole() -> clap::Command {
        Self::command().mut_subcommands(|command| {
            let mut command = command.disable_help_flag(true).disable_help_subcommand(true);
            command.build();
            command
        })
    }

    /// Every command parses `-o` and `--socket`, but one that has no use for them must not seem to obey.
    pub(crate) fn refuse_idle_flags(&self) -> anyhow::Result<()> {
        use Command::{Agent, ClickhouseSchema, Completions, Hub, ManPages, Net, Tunnel, Ui};

        let stands_apart = matches!(
            self.command,
            Hub(_) | Tunnel(_) | Completions { .. } | ManPages { .. } | ClickhouseSchema(_)
        );
        let has_no_rows = stands_apart || matches!(self.command, Agent(_) | Ui(_));
        let asks_no_agent = stands_apart || matches!(self.command, Net(_));
        anyhow::ensure!(
            !has_no_rows || self.output == Format::Table,
            "this command prints no rows: leave out -o"
        );
        anyhow::ensure!(
            !asks_no_agent || self.socket.is_none(),
            "this command asks no agent: leave out --socket"
        );
        Ok(())
    }

    pub(crate) fn socket(&self) -> PathBuf {
        let from_environment = || std::env::var_os("PODWIRE_SOCKET").filter(|path| !path.is_empty());
        let chosen = self.socket.clone().or_else(|| from_environment().map(PathBuf::from));
        chosen.unwrap_or_else(|| podwire_api::DEFAULT_SOCKET.into())
    }
}

/// The command line, where a program called `proxy-server` or `proxy-agent` is that half of `podwire tunnel`.
pub(crate) fn command_line() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    let name = words.first().and_then(|program| Path::new(program).file_name()?.to_str());
    if let Some(half @ ("server" | "agent")) = name.and_then(|name| name.strip_prefix("proxy-")) {
        let command = ["podwire", "tunnel", half].map(OsString::from);
        words.splice(..1, command);
    }
    words
}

// Only the command that was typed has its arguments built, which would otherwise be much of an attach's time.
// A doc comment on one of their structs would replace the help that is given here, and a `mut_args` here would
// find no argument.
#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub(crate) enum Command {
    /// Record this node's connections, and answer the other commands
    #[command(after_help = AGENT_HELP)]
    Agent(Box<AgentArgs>),
    /// Show whether the agent is recording, what it has lost and what to fix
    #[command(after_help = STATUS_HELP)]
    Status(HubAccess),
    /// Name the owner of a connection, live or past, from its address as seen from outside
    #[command(after_help = WHOIS_HELP)]
    Whois(WhoisArgs),
    /// List, follow or add up connections, with their owners and bytes
    #[command(after_help = FLOWS_HELP)]
    Flows(FlowsArgs),
    /// Say which connections fail or are slow, and why; exit with 1 if any do
    #[command(after_help = insight::HEALTH_HELP)]
    Health(HealthArgs),
    /// Watch who moves the most right now, in the terminal
    #[command(after_help = see::TOP_HELP)]
    Top(TopArgs),
    /// Serve a web page with a map of who talks to whom
    #[command(after_help = see::UI_HELP)]
    Ui(UiArgs),
    /// Give workloads a network through CNI, and leave nothing behind
    Net(NetArgs),
    /// Add up the network bill: bytes by where they went, and at your prices what they cost
    #[command(after_help = insight::COST_HELP)]
    Cost(CostArgs),
    /// Write NetworkPolicies from the history, or replay it against any
    #[command(subcommand, after_help = insight::POLICY_HELP)]
    Policy(Policy),
    /// Watch a cluster for its agents, and answer the other commands for all of them
    #[command(after_help = HUB_HELP)]
    Hub(HubArgs),
    /// Let the API server reach nodes that it has no route to, as a drop-in Konnectivity
    #[command(subcommand)]
    Tunnel(Tunnel),
    /// Print the script with which a shell completes these commands
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    /// Print the SQL that makes podwire's tables in ClickHouse, to adapt for a replicated or sharded one
    ClickhouseSchema(SchemaArgs),
}

#[derive(Debug, Args)]
pub(crate) struct WhoisArgs {
    /// Our end, as the other side saw it, or - to read a complaint or many questions from standard input
    #[arg(value_name = "ADDR[:PORT]")]
    pub(crate) address: Vec<String>,
    /// Their end, or their port alone, as in :22
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = address::parse_peer)]
    pub(crate) peer: Option<Endpoint>,
    /// tcp, udp, icmp, or another protocol's name or number
    #[arg(long, alias = "protocol")]
    pub(crate) proto: Option<Proto>,
    /// When, as the report writes it [default: the connections that are open now]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub(crate) at: Option<String>,
    /// In the place of --at: the start of a range of time
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, conflicts_with = "at")]
    pub(crate) since: Option<String>,
    /// The end of that range [default: now]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true, requires = "since")]
    pub(crate) until: Option<String>,
    /// How far the report's clock may be from ours, either way [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = units::parse_margin, allow_hyphen_values = true)]
    pub(crate) within: Option<Duration>,
    /// A cloud's one-to-one public address, and the node's address behind it
    #[arg(long, value_name = "OUTSIDE=INSIDE", value_delimiter = ',')]
    pub(crate) public_address: Vec<PublicAddress>,
    /// The log of a cloud's NAT gateway: Cloud NAT's, or a VPC flow log of AWS; repeatable
    #[arg(long, value_name = "FILE", conflicts_with = "token")]
    pub(crate) nat_log: Vec<PathBuf>,
    /// A complaint as it came (a mail, a report, log lines), CSV, or a list of questions
    #[arg(long, value_name = "FILE")]
    pub(crate) file: Option<PathBuf>,
    /// Print only the verdict on all the lines together
    #[arg(long, conflicts_with = "token")]
    pub(crate) verdict: bool,
    /// Print only text to send back, with no inner address, name or label
    #[arg(long, conflicts_with_all = ["token", "verdict"])]
    pub(crate) reply: bool,
    /// Name the owner of a token that ident gave out
    #[arg(long)]
    pub(crate) token: Option<String>,
    #[command(flatten)]
    pub(crate) reading: Reading,
    #[command(flatten)]
    pub(crate) hub: HubAccess,
}

// What `whois` and `flows` share. A doc comment here would replace their help.
#[derive(Debug, Args)]
pub(crate) struct Reading {
    /// The zone of times that name none: Europe/Berlin, UTC or +01:00 [default: this machine's]
    #[arg(long, value_name = "ZONE", alias = "timezone", allow_hyphen_values = true)]
    tz: Option<Zone>,
    /// Whether 03/04/2026 has its day or its month first
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    date_order: Option<DateOrder>,
    /// Read a copy of an agent's folder, with no agent running
    #[arg(long, value_name = "DIR")]
    pub(crate) data_dir: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) fleet: Box<Fleet>,
}

impl Reading {
    pub(crate) fn clock(&self) -> Clock {
        Clock::new(self.tz.clone(), self.date_order)
    }
}

#[derive(Debug, Args)]
pub(crate) struct FlowsArgs {
    /// The start of the window [default: 5m before its end]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub(crate) since: Option<String>,
    /// The end of the window [default: now]
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub(crate) until: Option<String>,
    /// Print traffic as it happens, each line with the counts since its connection's last
    #[arg(short, long)]
    pub(crate) follow: bool,
    #[arg(long, value_name = "FIELD,...", help = group_by_help())]
    pub(crate) group_by: Vec<String>,
    /// Count the different peers or ports of each total, or both: peers,ports
    #[arg(long, value_name = "WHAT,...", value_delimiter = ',')]
    pub(crate) distinct: Vec<podwire_model::Distinct>,
    /// Give each total its failures, its share of retransmits, and the median and p99 of its times
    #[arg(long)]
    pub(crate) health: bool,
    /// Order the rows by bytes, sent, received or packets; records also by start, end, duration, owner, process, remote
    /// or state; totals also by connections, peers, ports, failures, retransmits, rtt_p99 and the like,
    /// or one of their fields. Amounts come largest first
    #[arg(long, value_name = "KEY[:asc|:desc]", allow_hyphen_values = true)]
    pub(crate) sort: Option<podwire_model::Order>,
    /// Print only the first rows
    #[arg(long, value_name = "ROWS", value_parser = rows)]
    pub(crate) limit: Option<usize>,
    #[command(flatten)]
    pub(crate) reading: Reading,
    #[command(flatten)]
    pub(crate) filters: Filters,
    #[command(flatten)]
    pub(crate) hub: HubAccess,
}

fn rows(text: &str) -> Result<usize, podwire_model::ParseError> {
    text.trim().parse().map_err(|_| podwire_model::ParseError::new(text, "a number of rows, such as 10"))
}

fn group_by_help() -> String {
    use podwire_model::Field;

    let fields: Vec<_> =
        Field::ALL.iter().filter(|it| !Field::INTERNAL.contains(it)).map(|it| it.name()).collect();
    format!("Print totals, with each byte counted once, by {}, label:KEY or time:STEP", fields.join(", "))
}

const EXAMPLES: &str = "\
Examples:
  sudo podwire agent                     start recording
  sudo podwire flows -f                  watch connections as they happen
  sudo podwire top                       who moves the most right now
  sudo podwire ui                        a map of who talks to whom
  sudo podwire flows --group-by pod      who moved the most in 5 minutes
  sudo podwire whois 192.0.2.11:37250    whose connection is this?";

const AGENT_HELP: &str = "\
A setting comes from its flag, or else its variable (PODWIRE_DATA_DIR for
--data-dir), or else its key in the --config file (data-dir = \"/srv/podwire\").

Examples:
  sudo podwire agent
  sudo podwire agent --cri /run/k3s/containerd/containerd.sock --retention 30d
  sudo podwire agent --config /etc/podwire/agent.toml";

const HUB_HELP: &str = "\
A setting comes from its flag, or else its variable (PODWIRE_TLS_CERT for
--tls-cert), or else its key in the --config file.

Examples:
  podwire hub --tls-cert hub.crt --tls-key hub.key --kubeconfig hub.conf
  podwire hub --tls-cert hub.crt --tls-key hub.key --client-ca ca.crt";

const STATUS_HELP: &str = "\
Exits with 0 once the agent is recording (with --hub, every node's), 1 while it
is not, and 2 on an error.";

const WHOIS_HELP: &str = "\
Exit status:
  0  exact         every match has the same known owner
  1  none          the address is ours, and nothing matches
  2                an error
  3  ambiguous     several owners, an unknown one, or a gap in the record
  4  not-recorded  nothing matches, but it might have been missed
With many questions it is 2 if a line was bad, and else the highest of theirs.

Examples:
  podwire whois 192.0.2.11:37250
  podwire whois '[2001:db8::11]:37250' --peer '[2001:db8:f::7]:6667' --proto tcp
  podwire whois 192.0.2.11:37250 --at 'Tue, 6 Jan 2026 10:14:03 +0100'
  podwire whois --peer 198.51.100.7 --at 'Jan 6 09:14:03' --tz Asia/Tokyo
  podwire whois --file report.csv -o csv
  redis-cli CLIENT LIST | podwire whois -";

const FLOWS_HELP: &str = "\
A filter matches either end of a connection; its --from- form only the end that
began it, and its --to- form the other. Repeat a flag for any of its values.
Different flags must all hold.

A TIME is 5m, '2h ago', 'yesterday 14:00', 2026-01-06, 2026-01-06T09:14:03Z,
Unix seconds, or a time as a log or a mail header writes it.

Examples:
  podwire flows -f -n shop --not --port 53
  podwire flows --from-pod shop/cart --to-ip 192.0.2.0/24 --since 1h
  podwire flows -l 'app in (web,cart)' --outcome refused -o json
  podwire flows --since yesterday --until today --group-by namespace,peer -o csv";

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_definition_is_consistent() {
        super::Cli::command().debug_assert();
    }

    #[test]
    fn no_command_has_its_arguments_built_before_it_is_typed() {
        let cli = super::Cli::command();
        let mut commands =
            cli.get_subcommands().flat_map(|command| command.get_subcommands().chain([command]));
        assert_eq!(
            commands.find(|it| it.get_arguments().next().is_some()).map(clap::Command::get_name),
            None
        );
    }
}
