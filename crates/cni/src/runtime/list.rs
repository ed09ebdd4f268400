//! What the journals hold, and whether the node bears it out.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde_json::Map;

use super::check::{Rules, losses};
use super::{Runtime, namespace_of};
use crate::journal::{Header, Record};
use crate::spec::network::Definition;
use crate::spec::version::Version;
use crate::{Attachment, Error, Network, Result, State, state};

impl Runtime {
    /// Says of each file in the configuration folder whether its network is ready, asking plugins of version 1.1.0
    /// for their STATUS.
    pub fn status(&self) -> Result<Vec<Network>, Error> {
        let ask = |network: &Definition| {
            let version = self.plugins.negotiate(network)?;
            let mut plugins = network.plugins.iter().filter(|_| version >= Version::V1_1);
            plugins.try_for_each(|plugin| {
                self.plugins.call_for_network("STATUS", network, plugin, version, Map::new())
            })
        };
        let describe = |(file, network): (PathBuf, Result<Definition>)| {
            let problem =
                network.as_ref().map_err(Error::clone).and_then(ask).err().map(|error| error.to_string());
            let network = network.ok();
            Network {
                file,
                version: network
                    .as_ref()
                    .and_then(|network| network.versions.first())
                    .map(Version::to_string),
                plugins: network
                    .iter()
                    .flat_map(|network| &network.plugins)
                    .map(|plugin| plugin.kind().to_owned())
                    .collect(),
                name: network.map(|network| network.name),
                ready: problem.is_none(),
                problem,
            }
        };
        Ok(self.folder()?.files.into_iter().map(describe).collect())
    }

    /// Every attachment in the journals, by ID. This takes no lock, runs no plugin and changes nothing.
    pub fn list(&self) -> Result<Vec<Attachment>, Error> {
        let rules = Rules::default();
        self.list_with(|id, record, attachments| self.mark_cut_off(id, record, attachments, &rules))
    }

    /// Like [`Runtime::list`], but from the journals alone, so that none is [`State::CutOff`].
    ///
    /// For podwire's own agent: it may change in any release.
    #[doc(hidden)]
    pub fn recorded(&self) -> Result<Vec<Attachment>, Error> {
        self.list_with(|_, _, _| {})
    }

    /// `attachments` are those of `record`, in their order.
    pub(super) fn mark_cut_off(
        &self,
        id: &str,
        record: &Record,
        attachments: &mut [Attachment],
        rules: &Rules,
    ) {
        let mut mark = || {
            let Some(mut namespace) = namespace_of(record)? else { return Ok(()) };
            let all = attachments.iter_mut().zip(&record.members);
            for (attachment, member) in all.filter(|(attachment, _)| attachment.state == State::Attached) {
                if !losses(id, record, member, &mut namespace, rules)?.is_empty() {
                    attachment.state = State::CutOff;
                }
            }
            Result::<()>::Ok(())
        };
        mark()
            .unwrap_or_else(|error| self.warn(format_args!("cannot tell whether {id} is cut off: {error}")));
    }

    fn list_with(&self, look: impl Fn(&str, &Record, &mut [Attachment])) -> Result<Vec<Attachment>> {
        let boot = state::boot()?;
        let mut all = Vec::new();
        for id in self.state.ids()? {
            let Some(record) = self.state.read(&id)? else { continue };
            let is_there =
                |header: &Header| header.netns.metadata().is_ok_and(|file| file.ino() == header.inode);
            let whole = match &record.header {
                Some(header) if header.boot != boot => State::Rebooted,
                Some(header) if is_there(header) => State::Attached,
                Some(_) => State::NamespaceGone,
                None => State::Unreadable,
            };
            let mut attachments = record.attachments(&id, whole);
            look(&id, &record, &mut attachments);
            all.extend(attachments);
        }
        Ok(all)
    }
}
