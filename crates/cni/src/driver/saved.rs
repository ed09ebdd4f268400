//! What each attachment needs of the firewall, kept where a flush does not reach it.
//!
//! A file for each, named for its veth. They are in `/run`, so they go at a reboot with all that they describe.
//! An upgrade finds them there, so a new field needs a default. They change only under the [`Writer`]'s lock.
//!
//! [`Writer`]: super::writer::Writer

use std::fs;
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::settings::{IngressPolicy, Settings, Snat};
use super::{Owner, VETH_PREFIX, ruleset};
use crate::nftables::Ip;
use crate::{Context, Port, Result, files};

const FOLDER: &str = "/run/podwire-driver";
const SCRATCH: &str = "new";
const MAX_FILE: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Saved {
    pub(super) veth: String,
    pub(super) id: String,
    pub(super) network: String,
    /// The path of its namespace, and that one's inode.
    netns: Option<(PathBuf, u64)>,
    pub(super) bridge: String,
    pub(super) addresses: Vec<IpAddr>,
    /// The destinations that see its own address, if all others do not.
    pub(super) masquerade_except: Option<Vec<IpNet>>,
    pub(super) ports: Vec<Port>,
    pub(super) snat: Snat,
    pub(super) ingress_policy: IngressPolicy,
    pub(super) admin_chain: Option<String>,
}

impl Saved {
    pub(super) fn new(owner: &Owner<'_>, settings: &Settings, addresses: Vec<IpAddr>, netns: &Path) -> Self {
        let subnets = settings.ranges.iter().flatten().map(|range| range.subnet);
        let spared = subnets.chain(settings.not_masqueraded.iter().map(IpNet::trunc));
        Self {
            veth: owner.veth.clone(),
            id: owner.id.to_owned(),
            network: owner.network.to_owned(),
            netns: netns.to_str().zip(netns.metadata().ok()).map(|(path, file)| (path.into(), file.ino())),
            bridge: settings.bridge.clone(),
            masquerade_except: (settings.masquerade && !addresses.is_empty()).then(|| spared.collect()),
            addresses,
            ports: settings.ports.clone(),
            snat: settings.snat,
            ingress_policy: settings.ingress_policy,
            admin_chain: settings.admin_chain.clone(),
        }
    }

    /// One that cannot be read counts as missing, and is made again from what the node shows.
    pub(crate) fn read(veth: &str) -> Option<Self> {
        let saved: Self = serde_json::from_slice(&files::read(&path(veth)?, MAX_FILE).ok()?).ok()?;
        (saved.veth == veth).then_some(saved)
    }

    pub(super) fn veths() -> Result<Vec<String>> {
        Ok(files::names(Path::new(FOLDER))?.into_iter().filter(|name| path(name).is_some()).collect())
    }

    /// Whole or not at all.
    pub(super) fn write(&self) -> Result<()> {
        let (scratch, path) = (Path::new(FOLDER).join(SCRATCH), Path::new(FOLDER).join(&self.veth));
        let write = || {
            let (mut file, text) = (files::create(&scratch)?, serde_json::to_vec(self)?);
            file.write_all(&text).and_then(|()| file.set_len(text.len() as u64))?;
            fs::rename(&scratch, &path)
        };
        write().cannot("write", &path)
    }

    pub(super) fn remove(veth: &str) -> Result<()> {
        path(veth).map_or(Ok(()), |path| files::remove(&path))?;
        files::remove(&Path::new(FOLDER).join(SCRATCH))
    }

    /// Whether the two need the same of the firewall, apart from their elements.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let needs = |it: &Self| {
            let families = Ip::BOTH.map(|ip| it.addresses.iter().any(|address| Ip::of(*address) == ip));
            (families, it.ingress_policy, ruleset::is_needed_by(it))
        };
        (&self.network, &self.bridge, &self.admin_chain, &self.masquerade_except)
            == (&other.network, &other.bridge, &other.admin_chain, &other.masquerade_except)
            && needs(self) == needs(other)
    }

    /// The path of its namespace, while that still leads there.
    pub(crate) fn namespace(&self) -> Option<&Path> {
        let (path, inode) = self.netns.as_ref()?;
        path.metadata().is_ok_and(|file| file.ino() == *inode).then_some(path)
    }
}

/// The name may come from a comment in the ruleset.
fn path(veth: &str) -> Option<PathBuf> {
    let is_a_veths = veth.starts_with(VETH_PREFIX) && veth.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_a_veths.then(|| Path::new(FOLDER).join(veth))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_earlier_build_saved_is_read_whole() {
        let text = r#"{"veth":"pw1","id":"web","network":"apps","netns":["/run/netns/web",7],"bridge":"br1","addresses":["10.0.0.2"],"masquerade_except":["10.0.0.0/24"],"ports":[{"host":80,"to":81,"proto":"tcp"}],"snat":"local","ingress_policy":"same-bridge","admin_chain":"ADMIN"}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Saved>(text).unwrap()).unwrap(), text);
    }
}
