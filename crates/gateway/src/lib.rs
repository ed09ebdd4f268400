//! The logs of the clouds' NAT gateways. They turn a question about a gateway's public address into questions about
//! the addresses behind it: [`Logs::read`], then [`Logs::trace`], then [`Trace::judge`].
//!
//! Internal to podwire: its items may change in any release.
#![forbid(unsafe_code)]

mod cloud_nat;
mod coverage;
mod flow_log;
mod index;
mod input;
mod judge;
#[cfg(test)]
mod tests;
mod trace;
mod wanted;

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use podwire_model::{PublicAddress, Question};

use self::cloud_nat::CloudNat;
use self::flow_log::FlowLog;
use self::input::Input;
pub use self::judge::{Link, Traced};
pub use self::trace::Trace;
use self::wanted::Wanted;

/// The most lines that are held, of each kind of log.
const MAX_KEPT: usize = if cfg!(test) { 10_000 } else { 1_000_000 };

/// What some logs say about the questions for which they were read.
pub struct Logs {
    names: Vec<String>,
    public: Vec<PublicAddress>,
    cloud_nat: CloudNat,
    flow_log: FlowLog,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct Error {
    path: PathBuf,
    cause: io::Error,
}

/// Is told the file's place among the paths, and how many of its bytes have been read.
pub type Progress<'a> = &'a mut dyn FnMut(usize, u64);

/// A line of one of the files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    file: u32,
    line: u64,
}

impl Logs {
    /// Reads each file once. `public` may map an Elastic IP to its gateway's private address.
    pub fn read(
        paths: &[PathBuf],
        questions: &[Question],
        public: &[PublicAddress],
        progress: Progress,
    ) -> Result<Self, Error> {
        let wanted = Wanted::new(questions);
        let (mut entries, mut lines) = (cloud_nat::Kept::new(&wanted), flow_log::Kept::new(&wanted));
        for_each(paths, progress, |input| match input.is_json()? {
            true => entries.read(input),
            false => lines.read(input),
        })?;
        Ok(Self {
            names: paths.iter().map(|path| path.display().to_string()).collect(),
            public: public.to_vec(),
            cloud_nat: entries.finish(),
            flow_log: lines.finish(),
        })
    }

    /// For one of the questions for which the logs were read. `None` if it has no address or no time.
    pub fn trace(&self, question: Question) -> Option<Trace<'_>> {
        let (address, when) = question.address.zip(question.when)?;
        let mut trace = Trace::new(self, question, address, when);
        if self.cloud_nat.names(address.ip) || self.flow_log.is_empty() {
            self.cloud_nat.follow(&mut trace);
        } else {
            self.flow_log.follow(&mut trace, &self.public);
        }
        trace.plan();
        Some(trace)
    }
}

/// The public addresses in Cloud NAT's logs, found without parsing their entries. A flow log of AWS has none, and is
/// left after its first bytes.
pub fn public_addresses(paths: &[PathBuf], progress: Progress) -> Result<BTreeSet<IpAddr>, Error> {
    let mut addresses = BTreeSet::new();
    for_each(paths, progress, |input| match input.is_json()? {
        true => cloud_nat::find_addresses(input, &mut addresses),
        false => Ok(()),
    })?;
    Ok(addresses)
}

fn for_each(
    paths: &[PathBuf],
    progress: Progress,
    mut read: impl FnMut(&mut Input) -> io::Result<()>,
) -> Result<(), Error> {
    paths.iter().enumerate().try_for_each(|(file, path)| {
        let done = Input::open(path, file, progress).and_then(|mut input| read(&mut input));
        done.map_err(|cause| Error { path: path.clone(), cause })
    })
}
