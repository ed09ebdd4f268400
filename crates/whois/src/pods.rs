//! Which pod holds an address, by the runtime's word.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use podwire_directory::{SharedDirectory, Watchers};
use podwire_model::{Health, Identity, Kind, Timestamp};

use crate::table::now;
use crate::{Error, ErrorKind};

/// Longer than the directory gives any listing. The caller's deadline usually comes first.
const LISTING: Duration = Duration::from_secs(15);

pub(crate) struct Pods {
    directory: SharedDirectory,
    _watchers: Watchers,
}

impl Pods {
    pub(crate) async fn watch(cri_socket: PathBuf) -> Self {
        let no_cgroups = podwire_directory::Error::absent("cgroups are not watched", "none is needed");
        let (directory, _watchers) = podwire_directory::watch(Err(no_cgroups), Some(cri_socket)).await;
        Self { directory, _watchers }
    }

    /// The running pod that has `ip`, by a listing that begins after this call does.
    pub(crate) async fn holder(&self, ip: IpAddr) -> Result<Arc<Identity>, Error> {
        let asked = now();
        loop {
            let listed = self.directory.refreshed(LISTING).await;
            listed.map_err(|cause| Error::new(ErrorKind::RuntimeDown, cause))?;
            let directory = self.directory.read();
            // To the directory, a socket that does not serve the CRI is just a node without pods.
            let mut sources = directory.sources().into_iter();
            let runtime = sources.rfind(|source| source.name == "cri");
            if let Some(down) = runtime.as_ref().filter(|runtime| runtime.health == Health::Unavailable) {
                let message = format!("{}; name the socket of the kubelet's runtime", down.detail);
                return Err(Error::new(ErrorKind::RuntimeDown, message));
            }
            // Not at `asked`: for that time the directory still names a pod that this listing found gone.
            match directory.holder(ip, now()).into_inner() {
                Some(pod) if pod.kind == Kind::Pod => return Ok(pod),
                Some(_) => {
                    let message = format!("two pods claim {ip}, or one without a name; see `crictl pods`");
                    return Err(Error::new(ErrorKind::Unsure, message));
                }
                // A new pod has yet to give its addresses.
                None if !directory.holder(ip, asked).is_settled() => {}
                None => {
                    return Err(match runtime.filter(|runtime| runtime.health == Health::Degraded) {
                        Some(runtime) => Error::new(
                            ErrorKind::Unsure,
                            format!("no pod is known to hold {ip}: {}", runtime.detail),
                        ),
                        None => Error::new(ErrorKind::NoPod, format!("no running pod holds {ip}")),
                    });
                }
            }
        }
    }

    pub(crate) fn held(&self, pod: &Identity, ip: IpAddr, at: Timestamp) -> bool {
        self.directory.read().holder(ip, at).into_inner().is_some_and(|holder| holder.same_workload(pod))
    }
}
