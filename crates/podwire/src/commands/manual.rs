//! `podwire completions` and `podwire man-pages`, both made from the command line's own definition.

use std::io::Write;
use std::path::Path;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::args::Cli;

pub(crate) fn print_completions(shell: Shell) -> anyhow::Result<u8> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "podwire", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(0)
}

pub(crate) fn write_pages(folder: &Path) -> anyhow::Result<u8> {
    let written =
        std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Cli::command(), folder));
    written.with_context(|| format!("cannot write man pages into {}", folder.display()))?;
    Ok(0)
}
