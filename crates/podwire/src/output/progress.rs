//! One line on a terminal's standard error, which is rewritten while long work goes on.

use std::io::{self, IsTerminal, Write};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::units;

/// Work that is done sooner shows nothing.
pub(crate) const TICK: Duration = Duration::from_secs(1);

static IS_SHOWN: AtomicBool = AtomicBool::new(false);

/// Says whether there is a terminal to show it on. `text` must be short, since a wrapped line stays.
pub(crate) fn show(text: &str) -> bool {
    let can_show = io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb");
    if can_show {
        let _ = io::stderr().write_all(format!("\rpodwire: {text}\x1b[K").as_bytes());
        IS_SHOWN.store(true, Ordering::Relaxed);
    }
    can_show
}

pub(crate) fn show_search(began: Instant) -> bool {
    show(&format!("searching for {}; a shorter window is quicker", units::duration(began.elapsed())))
}

pub(crate) async fn while_searching<T>(work: impl Future<Output = T>) -> T {
    let (mut work, began) = (pin!(work), Instant::now());
    loop {
        match timeout(TICK, &mut work).await {
            Ok(result) => return result,
            Err(_) => show_search(began),
        };
    }
}

pub(crate) fn clear() {
    if IS_SHOWN.swap(false, Ordering::Relaxed) {
        let _ = io::stderr().write_all(b"\r\x1b[K");
    }
}

/// The line may stay while the data goes elsewhere.
pub(super) fn make_way_for_data() {
    if IS_SHOWN.load(Ordering::Relaxed) && io::stdout().is_terminal() {
        clear();
    }
}
