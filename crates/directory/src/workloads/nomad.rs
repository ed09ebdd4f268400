//! Nomad's API. Each question goes on to its servers, so an allocation is asked about only while it is new, or
//! while no namespace vouches for its address.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::StatusCode;
use podwire_model::{Identity, Kind};
use serde::Deserialize;
use tokio::net::TcpStream;

use super::folder::Folder;
use super::http::{self, Failure};
use super::{Api, PERIOD, REVISIT};
use crate::shared::{Shared, now};
use crate::state::is_uuid;
use crate::{Error, Workload};

const MAX_TOKEN_BYTES: u64 = 64 << 10;
/// Nomad names an allocation's network namespace for it.
const NAMESPACES: &str = "/run/netns";
/// CRI-O names a pod's by a UUID too, but first pins its UTS namespace here, under the same name.
const UTS_NAMESPACES: &str = "/run/utsns";
/// A client reports an allocation's address to the servers some time after it has it.
const ADDRESS_WAIT: Duration = Duration::from_secs(30);
const RECHECK: Duration = Duration::from_secs(1);
/// One round of questions ends after this, so that the answers so far are of use.
const ROUND: Duration = Duration::from_secs(2);

/// Where the node's Nomad agent listens, for plain HTTP.
#[derive(Clone, Debug)]
pub struct NomadApi {
    /// A host and a port.
    pub address: String,
    /// Has a token that may read jobs. It is read anew for each round.
    pub token_file: Option<PathBuf>,
}

pub(super) struct Nomad {
    api: NomadApi,
    answered: HashMap<String, Answered>,
}

#[derive(Clone, Copy)]
struct Answered {
    first: Instant,
    last: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Allocation {
    name: String,
    namespace: String,
    #[serde(rename = "JobID")]
    job_id: String,
    job: Option<Job>,
    #[serde(default)]
    client_status: String,
    network_status: Option<NetworkStatus>,
}

#[derive(Deserialize)]
struct Job {
    /// Of a periodic or dispatched job's run.
    #[serde(rename = "ParentID")]
    parent_id: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NetworkStatus {
    #[serde(rename = "Address")]
    first: String,
    #[serde(rename = "AddressIPv6")]
    ipv6: String,
}

impl Nomad {
    pub(super) fn new(api: NomadApi) -> Self {
        Self { api, answered: HashMap::new() }
    }

    async fn allocation(&self, id: &str, token: Option<&str>) -> Result<Option<Workload>, Error> {
        let (path, header) = (
            format!("/v1/allocation/{id}?stale=true&namespace=*"),
            token.map(|token| ("X-Nomad-Token", token)),
        );
        let allocation: Allocation =
            match http::get(TcpStream::connect(&self.api.address), &path, header).await {
                Ok(allocation) => allocation,
                Err(Failure::Status(StatusCode::NOT_FOUND)) => return Ok(None),
                Err(failure) => {
                    let fix = match failure {
                        Failure::Status(StatusCode::FORBIDDEN) => {
                            "give --nomad-token-file a token that has read-job"
                        }
                        _ => "give --nomad the address at which its agent speaks plain HTTP, or none",
                    };
                    return Err(Error::new(format!("{} {failure}", self.origin()), fix));
                }
            };
        let parent = allocation.job.and_then(|job| job.parent_id).filter(|parent| !parent.is_empty());
        let identity = Identity {
            namespace: Some(allocation.namespace),
            uid: Some(id.to_owned()),
            runtime: Some("nomad".to_owned()),
            workload: Some(parent.unwrap_or(allocation.job_id)),
            workload_kind: Some("Job".to_owned()),
            ..Identity::named(Kind::Container, &allocation.name)
        };
        // Nomad goes on showing the address that a finished allocation once had.
        let has_ended = matches!(&*allocation.client_status, "complete" | "failed" | "lost");
        let NetworkStatus { first, ipv6 } =
            allocation.network_status.filter(|_| !has_ended).unwrap_or_default();
        let addresses = [first, ipv6].iter().filter_map(|text| text.parse().ok()).collect();
        Ok(Some(Workload { id: id.to_owned(), identity: identity.into(), addresses, at: now(), task: None }))
    }
}

impl Api for Nomad {
    fn origin(&self) -> String {
        format!("the API at http://{}", self.api.address)
    }

    async fn ask(&mut self, wanted: &[String], known: &mut Vec<Workload>) -> Result<(), Error> {
        let read = |path: &PathBuf| {
            let problem = |cause| {
                Error::new(format!("cannot read {}: {cause}", path.display()), "check --nomad-token-file")
            };
            podwire_text::read(path, MAX_TOKEN_BYTES).map_err(problem)
        };
        let token = self.api.token_file.as_ref().map(read).transpose()?;
        let token = token.as_deref().map(str::trim);
        known.retain(|each| wanted.contains(&each.id));
        self.answered.retain(|id, _| wanted.contains(id));

        let is_due = |id: &&String| {
            let Some(Answered { first, last }) = self.answered.get(*id) else { return is_uuid(id) };
            match known.iter().any(|each| each.id == **id && !each.addresses.is_empty()) {
                // After a reboot, Nomad shows an allocation's old address until it has wired the new one.
                true if first.elapsed() < ADDRESS_WAIT => last.elapsed() >= RECHECK,
                true => last.elapsed() >= REVISIT && !Path::new(NAMESPACES).join(id).exists(),
                false => first.elapsed() < ADDRESS_WAIT,
            }
        };
        let mut due: Vec<_> = wanted.iter().filter(is_due).collect();
        due.sort_by_key(|id| self.answered.get(*id).map(|answered| answered.last));
        let began = Instant::now();
        for id in due.into_iter().take_while(|_| began.elapsed() < ROUND) {
            let answer = self.allocation(id, token).await?;
            self.answered.entry(id.clone()).or_insert(Answered { first: began, last: began }).last = began;
            known.retain(|each| each.id != *id);
            known.extend(answer);
        }
        // An allocation keeps its address while its tasks restart.
        known.iter_mut().for_each(|each| each.at = now());
        Ok(())
    }
}

pub(super) async fn follow_namespaces(shared: Arc<Shared>) {
    let mut folder = Folder::watch(NAMESPACES.into());
    let mut of_pods = HashSet::new();
    loop {
        if folder.take_change() {
            let names = std::fs::read_dir(NAMESPACES)
                .into_iter()
                .flatten()
                .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
            // CRI-O also removes the UTS namespace first, so a pod's name is remembered.
            let is_pod =
                |name: &String| of_pods.contains(name) || Path::new(UTS_NAMESPACES).join(name).exists();
            let ids;
            (of_pods, ids) = names.filter(|name| is_uuid(name)).partition(is_pod);
            shared.update(|directory, now| directory.allocations_have_namespaces(ids, now));
            shared.workloads_wanted.send_replace(());
        }
        let _ = tokio::time::timeout(PERIOD, folder.changed()).await;
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};

    use super::*;

    #[tokio::test]
    async fn an_allocation_may_get_another_address_at_first_and_loses_it_at_its_end() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || {
            let states =
                [("running", "172.26.64.9"), ("running", "172.26.64.2"), ("complete", "172.26.64.2")];
            for ((status, ip), stream) in states.into_iter().zip(listener.incoming()) {
                let mut stream = BufReader::new(stream.unwrap());
                while stream.read_line(&mut String::new()).unwrap() > 2 {}
                let allocation = serde_json::json!({
                    "Name": "shop.web[0]", "Namespace": "default", "JobID": "shop", "ClientStatus": status,
                    "NetworkStatus": {"Address": ip},
                });
                write!(stream.get_mut(), "HTTP/1.0 200 OK\r\n\r\n{allocation}").unwrap();
            }
        });
        let (mut nomad, mut known) = (Nomad::new(NomadApi { address, token_file: None }), Vec::new());
        for (addresses, pause) in [("[172.26.64.9]", RECHECK), ("[172.26.64.2]", REVISIT), ("[]", REVISIT)] {
            nomad.ask(&["5f0c3a52-7f6e-4c1d-9a0b-3e2d1c4b5a69".to_owned()], &mut known).await.unwrap();
            assert_eq!(
                (known[0].identity.name.as_deref(), &*format!("{:?}", known[0].addresses)),
                (Some("shop.web[0]"), addresses)
            );
            nomad.answered.values_mut().for_each(|answered| answered.last -= pause);
        }
    }
}
