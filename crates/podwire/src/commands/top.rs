//! `podwire top`.

mod draw;
mod feed;
mod meter;
mod past;
mod rows;
mod terminal;
#[cfg(test)]
mod tests;
mod view;

use std::future::poll_fn;
use std::io::{self, IsTerminal};
use std::task::Poll;
use std::time::Duration;

use anyhow::ensure;
use podwire_api::SourceKind;
use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{MissedTickBehavior, interval};

use self::feed::{Feed, Period};
use self::terminal::Terminal;
use self::view::{Action, Navigation};
use crate::args::{Cli, TopArgs};
use crate::output::{Format, Screen};
use crate::time;

const REDRAW: Duration = Duration::from_secs(1);
/// The signals that people and supervisors end a program with.
const ENDINGS: [i32; 7] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGALRM, SIGUSR1, SIGUSR2];
const INSTEAD: &str = "`podwire flows --group-by workload` prints totals";

pub(crate) async fn run(cli: &Cli, args: &TopArgs) -> anyhow::Result<u8> {
    ensure!(cli.output == Format::Table, "top only draws a screen: leave out -o; {INSTEAD}");
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    ensure!(io::stdout().is_terminal() && !is_dumb, "top needs a terminal that can draw; {INSTEAD}");
    let (source, clock) = (super::clickhouse::source(cli, &args.hub, &args.reading)?, args.reading.clock());
    time::show_in(&clock.zone);
    let is_past = source.has_only_the_past() || args.since.is_some() || args.until.is_some();
    let (client, mut until) = (source.client()?, args.until.clone());
    if source.kind() == SourceKind::Folder && args.since.is_none() && until.is_none() {
        until = client.end_of_copy(time::now()).await?.map(|end| end.to_string());
    }
    let period = is_past.then(|| Period { clock, since: args.since.clone(), until });
    let mut view = Navigation::new(args.by, args.sort, args.filters.0.clone());
    let mut feed = Feed::open(client, period, view.subject()).await?;

    let listen = |number| signal(SignalKind::from_raw(number));
    let (mut endings, mut stop) =
        (ENDINGS.into_iter().map(listen).collect::<io::Result<Vec<_>>>()?, listen(SIGTSTP)?);
    let (mut terminal, has_colour) = (Terminal::take()?, Screen::detect().has_colour());
    let mut redraws = interval(REDRAW);
    redraws.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut frozen = None;
    loop {
        let action = tokio::select! {
            is_urgent = feed.next() => if is_urgent { Action::Draw } else { continue },
            _ = redraws.tick() => Action::Draw,
            event = terminal.next() => view.take(&event?),
            _ = stop.recv() => Action::Suspend,
            () = any_of(&mut endings) => Action::Quit,
        };
        match action {
            Action::Quit => return Ok(0),
            Action::Suspend => {
                terminal.suspend()?;
                // What has piled up meanwhile would pass for the traffic of a moment.
                feed.restart();
            }
            Action::Draw => {}
        }
        view.is_paused &= !feed.turn_to(view.subject());
        let reading = if view.is_paused {
            frozen.get_or_insert_with(|| feed.reading().clone())
        } else {
            frozen = None;
            feed.reading()
        };
        let tables = view.tables(&reading.meter);
        let scene = draw::Scene { view: &view, tables, reading, source: source.kind(), has_colour };
        terminal.draw(|frame| scene.draw(frame))?;
    }
}

async fn any_of(signals: &mut [Signal]) {
    poll_fn(|context| match signals.iter_mut().any(|signal| signal.poll_recv(context).is_ready()) {
        true => Poll::Ready(()),
        false => Poll::Pending,
    })
    .await;
}
