//! The `podwire` binary: arguments and printing.

#![cfg_attr(fuzzing, no_main)]
#![cfg_attr(not(fuzzing), forbid(unsafe_code))]

mod args;
mod commands;
mod config;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod output;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use podwire_report::messages::one_line;
use podwire_report::{address, encoding, questions, time, units};

use crate::args::{Cli, Command};
use crate::commands::{Source, suggest_folder};

const EXIT_ERROR: u8 = 2;

fn main() -> ExitCode {
    if let Some(status) = commands::net::as_plugin() {
        return status;
    }
    let result = run();
    output::progress::clear();
    ExitCode::from(result.unwrap_or_else(|error| {
        if output::is_closed_pipe(&error) {
            return 0;
        }
        output::note(&one_line(&error));
        if commands::tunnel::is_invoked() { commands::tunnel::EXIT_ERROR } else { EXIT_ERROR }
    }))
}

fn run() -> anyhow::Result<u8> {
    let words = args::command_line();
    let matches = match Cli::command().try_get_matches_from(&words) {
        Ok(matches) => matches,
        Err(error) if error.use_stderr() => anyhow::bail!(args::explain(&error)),
        Err(help) => return Ok(help.print().map(|()| 0)?),
    };
    let cli = Cli::from_arg_matches(&matches).map_err(|error| anyhow::anyhow!(args::explain(&error)))?;
    cli.refuse_idle_flags()?;
    let environment = |name: &str| std::env::var_os(name);
    let source = |hub, data_dir| Source::choose(&cli, hub, data_dir);
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match &cli.command {
        Command::Agent(_) => commands::agent::run(config::resolve(&words, environment)?),
        Command::Hub(_) => commands::hub::run(config::resolve_hub(&words, environment)?),
        Command::Tunnel(_) => commands::tunnel::run(&config::resolve_tunnel(&words, environment)?),
        Command::Completions { shell } => commands::manual::print_completions(*shell),
        Command::ManPages { folder } => commands::manual::write_pages(folder),
        Command::ClickhouseSchema(args) => commands::clickhouse::print_schema(args),
        Command::Net(args) => commands::net::run(args, cli.output),
        Command::Status(hub) => runtime()?.block_on(commands::status::run(&source(hub, None)?, cli.output)),
        Command::Whois(args) => {
            let source = commands::clickhouse::source(&cli, &args.hub, &args.reading)?;
            runtime()?.block_on(commands::whois::run(&source, args, cli.output)).map_err(suggest_folder)
        }
        Command::Cost(args) => runtime()?.block_on(commands::cost::run(&cli, args)).map_err(suggest_folder),
        Command::Health(args) => {
            runtime()?.block_on(commands::health::run(&cli, args)).map_err(suggest_folder)
        }
        Command::Top(args) => runtime()?.block_on(commands::top::run(&cli, args)).map_err(suggest_folder),
        Command::Ui(args) => runtime()?.block_on(commands::ui::run(&cli, args)),
        Command::Policy(args) => {
            runtime()?.block_on(commands::policy::run(&cli, args)).map_err(suggest_folder)
        }
        Command::Flows(args) => {
            let source = commands::clickhouse::source(&cli, &args.hub, &args.reading)?;
            runtime()?.block_on(commands::flows::run(&source, args, cli.output)).map_err(suggest_folder)
        }
    }
}
