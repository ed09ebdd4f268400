//! Reads a complaint or a list of questions, and finds out which of its addresses were ours.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::net::IpAddr;
use std::path::Path;

use anyhow::Context;
use podwire_gateway::Traced;
use podwire_model::{Endpoint, Proto, Question, When};
use podwire_report::complaint::{Complaint, Kind, Ours};

use super::{batches, gateway};
use crate::args::WhoisArgs;
use crate::commands::Source;
use crate::output::{self, progress};
use crate::questions::{Asked, Entry};
use crate::time::Clock;

/// It is kept for experiments, so a question about it matches nothing, and tells only whose its address was.
const UNUSED_PROTO: u8 = 253;

pub(super) struct Input {
    pub(super) lines: Vec<Entry>,
    pub(super) kind: Kind,
    pub(super) reference: Option<String>,
}

impl Input {
    pub(super) fn of_one(asked: Asked) -> Self {
        Self {
            lines: vec![Entry { line: 1, place: None, asked: Ok(asked) }],
            kind: Kind::List,
            reference: None,
        }
    }

    pub(super) async fn read(
        source: &Source,
        args: &WhoisArgs,
        clock: &Clock,
        defaults: &Asked,
    ) -> anyhow::Result<Self> {
        let path = args.file.as_deref().filter(|path| *path != Path::new("-"));
        let failed = || {
            path.map_or("cannot read standard input".to_owned(), |path| {
                format!("cannot read {}", path.display())
            })
        };
        if path.is_none() && io::stdin().is_terminal() {
            output::note("paste the complaint or the questions, then press Ctrl-D on an empty line");
        }
        let complaint = match path {
            Some(path) => Complaint::read(File::open(path).with_context(failed)?, clock, defaults),
            None => Complaint::read(io::stdin().lock(), clock, defaults),
        };
        let complaint = complaint.with_context(failed)?;
        let ours = progress::while_searching(ours(source, args, complaint.addresses())).await?;
        let questions = complaint.questions(&ours).with_context(failed)?;
        questions.notes.iter().for_each(|note| output::note(note));
        Ok(Self { lines: questions.lines, kind: complaint.kind, reference: complaint.reference })
    }
}

async fn ours(
    source: &Source,
    args: &WhoisArgs,
    mut named: Vec<(IpAddr, Option<When>)>,
) -> anyhow::Result<Ours> {
    // Every machine has these.
    named.retain(|(ip, _)| !ip.is_loopback() && !ip.is_unspecified());
    if named.is_empty() {
        return Ok(Ours::default());
    }
    let mut ours = Ours::from_iter(
        gateway::public_addresses(&args.nat_log)?
            .into_iter()
            .chain(args.public_address.iter().map(|pair| pair.outside)),
    );
    let about = |ip, when| Question {
        address: Some(Endpoint::new(ip, Some(1))),
        peer: None,
        proto: Some(Proto::from_number(UNUSED_PROTO)),
        when,
    };
    let mut questions =
        Vec::from_iter(named.iter().filter(|(_, when)| when.is_some()).map(|(ip, when)| about(*ip, *when)));
    // A time that is in the wrong zone, or older than the history, would otherwise make us a stranger.
    if source.kind().is_live() {
        let is_worth_a_wait =
            |(nth, (_, when)): &(usize, &(IpAddr, Option<When>))| when.is_none() || *nth < 2;
        questions
            .extend(named.iter().enumerate().filter(is_worth_a_wait).map(|(_, (ip, _))| about(*ip, None)));
    }
    let answers = batches::ask_all(&source.client()?, source.kind(), &questions).await?;
    let held = questions.iter().zip(&answers).filter(|(_, answer)| Traced::yields_to(answer));
    held.filter_map(|(question, _)| question.address).for_each(|end| ours.insert(end.ip));
    Ok(ours)
}
