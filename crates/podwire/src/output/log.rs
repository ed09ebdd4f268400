//! A daemon's log.

use std::io::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::text;

pub(crate) fn start(level: LevelFilter) {
    let log = tracing_subscriber::fmt().with_max_level(level).with_target(false).log_internal_errors(false);
    // The Kubernetes client logs each failed request bare. Our own line for it has the cause and the cure.
    let theirs = if level >= LevelFilter::DEBUG { level } else { LevelFilter::OFF };
    log.with_writer(|| Log)
        .finish()
        .with(Targets::new().with_default(level).with_target("kube_client", theirs))
        .init();
}

/// Standard error, where each write is one event, and stays one line whatever names it holds.
struct Log;

impl Write for Log {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = format!("{}\n", text::escape(String::from_utf8_lossy(event).trim_end()));
        io::stderr().write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
