//! Merges a daemon's settings: a flag, or else its variable, or else its key in the file.
//!
//! A variable or a key becomes its flag's default, so that one definition parses and checks them all.

mod file;
#[cfg(test)]
mod pinned;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::iter::successors;
use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, CommandFactory, FromArgMatches};
use podwire_ident::Rule;

use crate::args::{self, AgentArgs, Cli, Command, HubArgs, Tunnel};

const CONFIG: &str = "config";

pub(crate) struct Settings {
    pub(crate) socket: PathBuf,
    pub(crate) agent: AgentArgs,
    /// Only a file can give these.
    pub(crate) ident_rules: Vec<Rule>,
}

pub(crate) fn resolve(
    words: &[OsString],
    environment: impl Fn(&str) -> Option<OsString>,
) -> anyhow::Result<Settings> {
    let (cli, ident_rules) = merge(words, environment)?;
    let socket = cli.socket();
    let Command::Agent(agent) = cli.command else { bail!("the command is not agent") };
    let agent = *agent;
    Ok(Settings { socket, agent, ident_rules })
}

pub(crate) fn resolve_hub(
    words: &[OsString],
    environment: impl Fn(&str) -> Option<OsString>,
) -> anyhow::Result<HubArgs> {
    let Command::Hub(hub) = without_ident("hub", merge(words, environment)?)? else {
        bail!("the command is not hub")
    };
    Ok(hub)
}

pub(crate) fn resolve_tunnel(
    words: &[OsString],
    environment: impl Fn(&str) -> Option<OsString>,
) -> anyhow::Result<Tunnel> {
    let Command::Tunnel(half) = without_ident("tunnel", merge(words, environment)?)? else {
        bail!("the command is not tunnel")
    };
    Ok(half)
}

fn without_ident(daemon: &str, (cli, ident_rules): (Cli, Vec<Rule>)) -> anyhow::Result<Command> {
    ensure!(ident_rules.is_empty(), "a {daemon} answers no ident: move [[ident-rule]] to the agent's file");
    Ok(cli.command)
}

/// Only the variables of known settings are read: Kubernetes sets others, such as `PODWIRE_PORT`.
fn merge(
    words: &[OsString],
    environment: impl Fn(&str) -> Option<OsString>,
) -> anyhow::Result<(Cli, Vec<Rule>)> {
    let mut cli = Cli::command();
    cli.build();
    let matches = cli.try_get_matches_from_mut(words)?;
    let path: Vec<_> = successors(matches.subcommand(), |(_, inner)| inner.subcommand()).collect();
    let (_, typed) = path.last().context("there is no command")?;
    let command = path.iter().try_fold(&mut cli, |outer, (name, _)| outer.find_subcommand_mut(name));
    let command = command.context("there is no such command")?;

    let mut settings = settings(command, matches.subcommand_name() == Some("agent"));
    let mut variables = BTreeMap::new();
    for setting in &settings {
        let id = setting.get_id().as_str();
        let variable = format!("PODWIRE_{}", id.to_ascii_uppercase());
        if typed.value_source(id) != Some(ValueSource::CommandLine)
            && let Some(value) = environment(&variable).filter(|value| is_meant(&variable, value))
        {
            check(setting, &value).context(variable)?;
            variables.insert(key(setting).to_owned(), value);
        }
    }
    settings.retain(|setting| key(setting) != CONFIG);
    let config =
        typed.get_one::<PathBuf>(CONFIG).cloned().or_else(|| variables.remove(CONFIG).map(PathBuf::from));
    let file = config.map(|path| file::read(&path, &settings)).transpose()?.unwrap_or_default();

    *command = std::mem::take(command).mut_args(|arg| {
        match (variables.get(key(&arg)), file.values.get(key(&arg))) {
            // Ours also wins over a variable of Konnectivity's, which clap would prefer to a default.
            (Some(value), _) => arg.env(None).default_value(value),
            (None, Some(value)) => arg.default_value(value),
            (None, None) => arg,
        }
    });
    Ok((Cli::from_arg_matches(&cli.try_get_matches_from(words)?)?, file.ident_rules))
}

/// Beside a Service called `podwire-agent`, Kubernetes sets `PODWIRE_AGENT_PORT=tcp://10.96.0.7:8091`.
fn is_meant(variable: &str, value: &OsStr) -> bool {
    !(value.is_empty() || variable.ends_with("_PORT") && value.to_string_lossy().contains("://"))
}

/// The command's own flags. Of those that every command has, only the agent's socket is a setting.
fn settings(command: &clap::Command, is_agent: bool) -> Vec<Arg> {
    let is_setting = |arg: &&Arg| match key(arg) {
        "socket" => is_agent,
        key => key != "help" && !arg.is_global_set(),
    };
    command.get_arguments().filter(is_setting).cloned().collect()
}

fn key(setting: &Arg) -> &str {
    setting.get_long().unwrap_or_default()
}

/// Clap runs a flag's parser only within a command.
fn check(setting: &Arg, value: &OsStr) -> anyhow::Result<()> {
    let alone = clap::Command::new("").arg(setting.clone().env(None).default_value(value.to_owned()));
    alone.try_get_matches_from([""]).map(drop).map_err(|error| anyhow!(args::reason(&error)))
}
