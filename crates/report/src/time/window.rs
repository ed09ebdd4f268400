//! The window between two times.

use anyhow::{Context, bail, ensure};
use podwire_model::{Timestamp, Window};

use super::{Clock, in_full, now};

/// Reads `--since` and `--until`.
pub fn window(
    clock: &Clock,
    [since, until]: [&Option<String>; 2],
    usual_start: impl FnOnce(Timestamp) -> Timestamp,
) -> anyhow::Result<Window> {
    let read =
        |text: &Option<String>, flag| text.as_ref().map(|text| clock.read(text)).transpose().context(flag);
    let (from, to) = (read(since, "--since")?, read(until, "--until")?);
    if let Some(warning) = from.as_ref().and_then(|from| from.future_warning(clock.now)) {
        bail!("--since: {warning}");
    }
    let until = to.map_or_else(now, |to| to.at);
    let since = from.map_or(usual_start(until), |from| from.at);
    ensure!(
        since <= clock.now,
        "--until: {} is in the future; check its zone, or add --since",
        in_full(until)
    );
    ensure!(since < until, "--since ({}) must be earlier than --until ({})", in_full(since), in_full(until));
    Ok(Window { since, until })
}
