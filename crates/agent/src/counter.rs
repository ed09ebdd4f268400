//! The sockets' side of the kernel: the probe if it loads, and surveys of what it has not seen.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::os::unix::fs::MetadataExt;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use podwire_directory::CgroupTree;
use podwire_flows::Tracker;
use podwire_kernel::{Sockets, process_name, read_clock, residences, survey_sockets, survey_with_owners};
use podwire_model::sockets::Readout;
use podwire_model::survey::{Residence, Survey};
use podwire_model::{Clock, SourceStatus};
use podwire_probe::Probe;

use crate::Config;

const SOURCE: &str = "ebpf";
const WITHOUT_IT: &str = "running on conntrack alone, with no processes, no owners at the node's own addresses, \
                          and only what passes the node's firewall";

const FREE_THE_HOOK: &str = "if that matters, have the hook's other user attach with a link, as Cilium does on a node that has had only 1.14 or later";

/// How often open connections are checked against the kernel's sockets, in case a close was missed.
const SURVEY_INTERVAL: Duration = Duration::from_secs(600);
/// The same after the tables were full, when closes certainly may have been.
const SURVEY_AFTER_OVERFLOW: Duration = Duration::from_secs(2);

/// The same while summaries are kept open for sockets.
const SURVEY_OF_SUMMARIES: Duration = Duration::from_secs(20);
/// The pause after a visit to the namespaces is this many times as long as the visit.
const VISIT_PAUSE: u32 = 20;

pub(crate) enum Counter {
    Attached(Box<Attached>),
    Missing { problem: String, fix: String },
}

pub(crate) struct Attached {
    probe: Probe,
    tree: CgroupTree,
    shares_pids: bool,
    trouble: Option<(String, &'static str)>,
    sockets: Option<Sockets>,
    /// When the namespaces may next be visited, which must not take much of the time.
    visit_due: Duration,
    survey_due: Duration,

    survey: Option<JoinHandle<(Survey, Clock)>>,
}

impl Counter {
    pub(crate) fn attach(config: &Config, tree: &Result<CgroupTree, podwire_directory::Error>) -> Self {
        let missing =
            |problem: &str, fix: &str| Self::Missing { problem: problem.to_owned(), fix: fix.to_owned() };
        let tree = match tree {
            _ if !config.ebpf => return missing("eBPF is switched off", "start the agent without --no-ebpf"),
            Err(error) => return missing(error.problem(), error.fix()),
            Ok(tree) => tree.clone(),
        };
        let probe = match Probe::attach(tree.root(), tree.mount(), config.table_rows) {
            Ok(probe) => probe,
            Err(error) => return missing(&error.to_string(), error.cure()),
        };
        let shares_pids = podwire_kernel::shares_the_nodes_pids();
        let trouble = (!shares_pids).then(|| {
            let problem =
                "the node's processes are out of sight, so sockets older than the agent have no pid";
            (problem.to_owned(), "run the agent in the node's pid namespace (hostPID: true)")
        });
        let survey_due = read_clock().monotonic + SURVEY_INTERVAL;
        Self::Attached(Box::new(Attached {
            probe,
            tree,
            shares_pids,
            trouble,
            sockets: Sockets::open().ok(),
            visit_due: Duration::ZERO,
            survey_due,
            survey: None,
        }))
    }

    pub(crate) fn is_counting(&self) -> bool {
        matches!(self, Self::Attached(_))
    }

    pub(crate) fn problem(&self) -> String {
        match self {
            Self::Attached(_) => String::new(),
            Self::Missing { problem, .. } => problem.clone(),
        }
    }

    pub(crate) fn status(&self) -> SourceStatus {
        match self {
            Self::Missing { problem, fix } => {
                SourceStatus::unavailable(SOURCE, format!("{problem}: {WITHOUT_IT}"), fix)
            }
            Self::Attached(attached) => match (&attached.probe.missing_hooks()[..], &attached.trouble) {
                (missing @ [first, ..], _) => {
                    let mut costs: Vec<_> = missing.iter().map(|hook| hook.cost).collect();
                    costs.dedup();
                    SourceStatus::degraded(
                        SOURCE,
                        format!("{}, so {}", first.problem, costs.join(", and ")),
                        FREE_THE_HOOK,
                    )
                }
                (_, Some((problem, fix))) => SourceStatus::degraded(SOURCE, problem, *fix),
                _ => SourceStatus::ok(
                    SOURCE,
                    format!("counting every socket under {}", attached.tree.root().display()),
                ),
            },
        }
    }

    /// Why the wire is not being checked.
    pub(crate) fn wire_problem(&self) -> Option<String> {
        match self {
            Self::Attached(attached) => attached.probe.wire_problem(),
            Self::Missing { .. } => Some("the check needs eBPF".to_owned()),
        }
    }

    /// The root cgroup, whose hooks are left to Cilium.
    pub(crate) fn unhooked_cgroup(&self) -> Option<u64> {
        let Self::Attached(attached) = self else { return None };
        let root = Some(attached.tree.root()).filter(|root| *root == attached.tree.mount())?;
        Some(root.metadata().ok()?.ino())
    }

    pub(crate) fn poll_unhooked(&mut self, tracker: &mut Tracker, now: Clock) {
        if let Self::Attached(attached) = self
            && let Some(sockets) = &mut attached.sockets
        {
            tracker.poll_unhooked(|tuple| sockets.held(tuple).ok(), now);
        }
    }

    /// Who lives in the `wanted` namespaces, unless it is too soon to look again.
    pub(crate) fn residences(&mut self, wanted: &[NonZeroU64]) -> Option<Vec<Residence>> {
        let Self::Attached(attached) = self else { return None };
        let began = read_clock().monotonic;
        if wanted.is_empty() || began < attached.visit_due {
            return None;
        }
        let (found, trouble) = residences(wanted, &attached.tree.processes());
        trouble.inspect(|error| tracing::debug!("{error}"));
        attached.visit_due = began + read_clock().monotonic.saturating_sub(began) * VISIT_PAUSE;
        Some(found)
    }

    /// The sockets that were there before the probe, with their processes.
    pub(crate) fn first_survey(&mut self) -> Survey {
        let Self::Attached(attached) = self else { return Survey::default() };
        let survey = survey_with_owners(&attached.tree.processes());
        if let Some(error) = &survey.trouble {
            let problem = format!("{error}, so some sockets older than the agent have no pid or direction");
            attached
                .trouble
                .get_or_insert((problem, "run the agent as root, or add CAP_SYS_ADMIN and CAP_SYS_PTRACE"));
        }
        survey
    }

    pub(crate) fn read(&mut self, now: Clock) -> Result<Readout, podwire_probe::Error> {
        let Self::Attached(attached) = self else { return Ok(Readout::default()) };
        let mut readout = attached.probe.read()?;
        if readout.was_full || readout.overflow_packets > 0 {
            attached.survey_due = attached.survey_due.min(now.monotonic + SURVEY_AFTER_OVERFLOW);
        }
        if attached.shares_pids {
            name_processes_not_threads(&mut readout);
        } else {
            readout.executables.clear();
        }
        Ok(readout)
    }

    pub(crate) fn hasten_survey(&mut self, tracker: &Tracker) {
        if let Self::Attached(attached) = self
            && tracker.holds_sockets()
        {
            attached.survey_due = attached.survey_due.min(read_clock().monotonic + SURVEY_OF_SUMMARIES);
        }
    }

    /// Passes on the DNS answers and the hellos that are waiting.
    pub(crate) fn read_pieces(&mut self, tracker: &mut Tracker) {
        if let Self::Attached(attached) = self {
            attached.probe.read_pieces(|piece| tracker.on_piece(piece));
        }
    }

    /// A finished survey and when it began. One is started in the background when it is due.
    pub(crate) fn later_survey(&mut self, now: Clock) -> Option<(Survey, Clock)> {
        let Self::Attached(attached) = self else { return None };

        // A survey that cannot see every process would find their connections gone.
        if attached.survey.is_none() && attached.shares_pids && now.monotonic >= attached.survey_due {
            attached.survey_due = now.monotonic + SURVEY_INTERVAL;
            let tree = attached.tree.clone();
            let take = move || (survey_sockets(&tree.processes()), now);
            attached.survey = thread::Builder::new().name("podwire-survey".into()).spawn(take).ok();
        }
        attached.survey.take_if(|survey| survey.is_finished())?.join().ok()
    }
}

/// The probe can read only the calling thread's name, such as `tokio-runtime-w`.
fn name_processes_not_threads(readout: &mut Readout) {
    let mut names = HashMap::new();
    for process in
        readout.rows.iter_mut().filter_map(|row| row.process.as_mut()).filter(|process| process.of_thread)
    {
        if let Some(name) = names.entry(process.pid).or_insert_with(|| process_name(process.pid)) {
            process.comm = std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0));
        }
    }
}
