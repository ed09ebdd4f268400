//! `podwire tunnel server` and `podwire tunnel agent`.

use podwire_tunnel::Stopped;

use crate::args::Tunnel;
use crate::output::log;

/// As with Konnectivity, in place of the 2 of the other commands.
pub(crate) const EXIT_ERROR: u8 = 1;

pub(crate) fn run(half: &Tunnel) -> anyhow::Result<u8> {
    match half {
        Tunnel::Server(args) => {
            log::start(args.shared.log_level());
            let stopped = podwire_tunnel::run_server(args.config()?)?;
            Ok(if stopped == Stopped::Cleanly { 0 } else { EXIT_ERROR })
        }
        Tunnel::Agent(args) => {
            log::start(args.shared.log_level());
            podwire_tunnel::run_agent(args.config()?)?;
            Ok(0)
        }
    }
}

pub(crate) fn is_invoked() -> bool {
    crate::args::command_line().get(1).is_some_and(|word| word == "tunnel")
}
