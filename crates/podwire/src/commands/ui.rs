//! `podwire ui`.

use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, bail};
use podwire_page::{Answers, Loopback};
use tokio::signal::unix::{SignalKind, signal};

use super::cost::prices;
use crate::args::{Cli, UiArgs};
use crate::output;

/// The same each time, so that an `ssh -L` can be set up before.
const USUAL_PORT: u16 = 7480;

pub(crate) async fn run(cli: &Cli, args: &UiArgs) -> anyhow::Result<u8> {
    if let Some(reason) = podwire_page::missing() {
        bail!(reason);
    }
    let source = super::clickhouse::source(cli, &args.hub, &args.reading)?;
    let answers = Answers::new(source.kind(), args.reading.clock(), prices(args.prices.as_deref())?);
    let (client, server) = (source.client()?, listen(args.listen).await?);
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let url = server.url()?;
    output::print(|out| writeln!(out, "{url}"))?;
    output::note("open that in a browser; whoever has it sees what you may. Ctrl-C stops");
    tokio::select! {
        _ = server.serve(Arc::new(answers), client) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(0)
}

async fn listen(chosen: Option<SocketAddr>) -> anyhow::Result<Loopback> {
    let address = chosen.unwrap_or((Ipv4Addr::LOCALHOST, USUAL_PORT).into());
    let bound = match Loopback::bind(address).await {
        Err(taken) if taken.kind() == ErrorKind::AddrInUse && chosen.is_none() => {
            Loopback::bind((address.ip(), 0).into()).await
        }
        bound => bound,
    };
    bound.with_context(|| format!("cannot listen at {address}, so choose another --listen"))
}
