//! A hub's surroundings outside Kubernetes: client certificates, and named ranges.

use std::path::Path;
use std::sync::Arc;

use http::StatusCode;
use podwire_api::serving::Refused;
use podwire_model::{
    FarEnd, Finding, Findings, Identity, Kind, Lookups, NamedRange, Party, Ranges, SourceStatus, Timestamp,
    Window,
};
use podwire_tls::{CertificateDer, ClientCa, Reloading, Subject};

use crate::{Cluster, Credential, Right, Roster, User};

pub(crate) type ClientCaFile = Reloading<ClientCa, 1>;

/// A node's certificate may link and nothing else, and any other from the same CA may read all.
#[derive(Debug)]
pub struct Standalone {
    client_ca: ClientCaFile,
    ranges: Ranges,
}

impl Standalone {
    pub fn new(client_ca: &Path, ranges: Vec<NamedRange>) -> Result<Self, podwire_tls::Error> {
        Ok(Self { client_ca: read_client_ca(client_ca)?, ranges: Ranges::new(ranges) })
    }
}

pub(crate) fn read_client_ca(path: &Path) -> Result<ClientCaFile, podwire_tls::Error> {
    Reloading::new([path.into()], |[pem]| ClientCa::new(pem))
}

pub(crate) fn verify(ca: &ClientCa, chain: &[CertificateDer<'_>]) -> Result<Subject, Refused> {
    ca.verify(chain)
        .map_err(|cause| Refused::new(StatusCode::UNAUTHORIZED, format!("the client certificate {cause}")))
}

impl User for Subject {
    fn name(&self) -> &str {
        &self.common_name
    }

    fn node(&self) -> Option<&str> {
        self.common_name.strip_prefix("system:node:").filter(|node| !node.is_empty())
    }
}

impl Cluster for Standalone {
    type User = Subject;

    fn look_up(&self, _: &str, lookups: &Lookups) -> Findings {
        let external = Arc::new(Identity::of_kind(Kind::External));
        let find = |(end, _): &(FarEnd, Timestamp)| {
            let named = end.backend.into_iter().chain([end.address]).find_map(|end| self.ranges.find(end.ip));
            Finding {
                peer: Party::new(named.unwrap_or(&external).clone()),
                is_final: true,
                since: Timestamp::MIN,
                predates_watch: false,
            }
        };
        let far_ends = lookups.far_ends.iter().map(find).collect();
        Findings { far_ends, pods: vec![None; lookups.pods.len()], ..Findings::default() }
    }

    fn roster(&self, _: Window) -> Option<Roster> {
        None
    }

    fn namespaces(&self, _: usize) -> Result<Vec<String>, Refused> {
        Ok(Vec::new())
    }

    fn sources(&self) -> Vec<SourceStatus> {
        Vec::new()
    }

    async fn authenticate(&self, credential: &Credential) -> Result<Subject, Refused> {
        match credential {
            Credential::Certificate(chain) => verify(&self.client_ca.get(), chain),
            Credential::Token(_) => Err(Refused::new(
                StatusCode::UNAUTHORIZED,
                "outside Kubernetes it takes no tokens: give --hub-cert and --hub-key",
            )),
        }
    }

    async fn allows(&self, user: &Subject, right: Right<'_>) -> Result<bool, Refused> {
        Ok(user.node().is_some() == (right == Right::Link))
    }
}
