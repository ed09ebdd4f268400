//! What a caller asks for.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Map, Value};

use crate::spec::{PORT_MAPPINGS, names};
use crate::{Error, ErrorKind, Port, Result};

/// Each costs a file, and a rule with the reference plugins.
const MAX_PORTS: usize = 4096;

/// A workload, and the networks that it should join.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// Names the workload: a letter or digit, then letters, digits, `_`, `.` or `-`.
    pub id: String,
    /// The names of the networks, each of which gives one interface.
    pub networks: Vec<String>,
    /// The workload's namespace. With `None` it is `/run/netns/ID`, which is made if need be.
    pub netns: Option<PathBuf>,
    /// The name of the first network's interface.
    pub interface: Option<String>,
    /// Other interfaces are called this, with the lowest free number. By default `eth`.
    pub interface_prefix: String,
    /// They go to the first network that takes the capability `portMappings`.
    pub ports: Vec<Port>,
    /// Maps the ports on all addresses, whichever they name.
    pub ignore_host_ip: bool,
    /// The pairs of `CNI_ARGS`.
    pub args: Vec<(String, String)>,
    /// Values for the plugins that declare these capabilities.
    pub capabilities: Map<String, Value>,
    /// Accepts a result that has no address.
    pub allow_no_address: bool,
    /// Once this is set, the running plugin may finish, and then all is undone.
    pub cancel: Arc<AtomicBool>,
}

impl Request {
    /// For one network, with no ports.
    pub fn new(id: impl Into<String>, network: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            networks: vec![network.into()],
            netns: None,
            interface: None,
            interface_prefix: "eth".to_owned(),
            ports: Vec::new(),
            ignore_host_ip: false,
            args: Vec::new(),
            capabilities: Map::new(),
            allow_no_address: false,
            cancel: Arc::default(),
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        names::check_id(&self.id)?;
        if self.networks.is_empty() {
            return Err(Error::invalid("name a network to attach to"));
        }
        if let Some((_, twice)) =
            self.networks.iter().enumerate().find(|(at, name)| self.networks[..*at].contains(name))
        {
            return Err(Error::invalid(format!(
                "the network {twice} is named twice; a workload joins it once"
            )));
        }
        self.interface.as_deref().map_or(Ok(()), names::check_interface)?;
        names::check_interface(&format!("{}0", self.interface_prefix))?;
        let is_bad = |text: &str| text.contains([';', '=', '\0']);
        match self.args.iter().find(|(key, value)| key.is_empty() || is_bad(key) || is_bad(value)) {
            None => Ok(()),
            Some((key, value)) => Err(Error::invalid(format!(
                "the argument {key:?} = {value:?} cannot be passed: CNI_ARGS needs a key, and has no way to write ; or ="
            ))),
        }
    }

    /// With those that were given as a capability.
    pub(crate) fn all_ports(&self) -> Result<Vec<Port>> {
        let more = self.capabilities.get(PORT_MAPPINGS).map_or(Ok(Vec::new()), Port::of_capability)?;
        if self.ports.len() + more.len() > MAX_PORTS {
            return Err(Error::invalid(format!("a workload can have at most {MAX_PORTS} port maps")));
        }
        let place = |port: &Port| Port { ip: port.ip.filter(|_| !self.ignore_host_ip), ..*port };
        Port::checked(self.ports.iter().chain(&more).map(place))
    }

    pub(crate) fn go_on(&self) -> Result<()> {
        if self.cancel.load(Ordering::SeqCst) {
            Err(Error::new(ErrorKind::Cancelled, "cancelled"))
        } else {
            Ok(())
        }
    }
}
