//! Prints the questions of a file, with no agent: `read FILE [OUR_ADDRESS]...`.

use std::fs::File;
use std::io::{BufWriter, Write, stdout};
use std::time::Duration;

use anyhow::Context;
use podwire_report::complaint::{Complaint, Ours};
use podwire_report::questions::Asked;
use podwire_report::time::Clock;

fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let file = File::open(args.next().context("give a file, and then our addresses")?)?;
    let ours: Ours = args.map(|ip| ip.parse()).collect::<Result<_, _>>()?;
    let questions = Complaint::read(file, &Clock::new(None, None), &Asked::default())?.questions(&ours)?;
    questions.notes.iter().for_each(|note| eprintln!("{note}"));
    let mut out = BufWriter::new(stdout().lock());
    for entry in questions.lines {
        write!(out, "{}\t{}\t", entry.line, entry.place.unwrap_or_default())?;
        match entry.asked.map(|asked| asked.question(Duration::ZERO)) {
            Ok(question) => {
                let ends = [question.address, question.peer].map(|end| end.map(|end| end.to_string()));
                let proto = question.proto.map(|proto| proto.to_string());
                let when = question.when.map(|when| format!("{}\t{:?}", when.at, when.length));
                writeln!(
                    out,
                    "{}",
                    [&ends[0], &ends[1], &proto, &when].map(|it| it.as_deref().unwrap_or("")).join("\t")
                )?;
            }
            Err(error) => writeln!(out, "refused: {error:#}")?,
        }
    }
    Ok(out.flush()?)
}
