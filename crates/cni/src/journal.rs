//! A workload's journal: lines of JSON, each of which says what is about to be done or what has been.
//!
//! `docs/attaching.md` has the format. A change to it needs a new [`FORMAT`], and the old fixture must still open.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use podwire_kernel::NamespaceId;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::spec::network::Definition;
use crate::spec::outcome::Outcome;
use crate::spec::version::Version;
use crate::{Attachment, Port, State};

pub(crate) const FORMAT: u64 = 1;

/// The first line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    pub(crate) format: u64,
    pub(crate) boot: String,
    pub(crate) netns: PathBuf,
    pub(crate) inode: u64,
    pub(crate) cookie: Option<u64>,
    /// We made the namespace, and so remove it.
    pub(crate) owned: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) run: Option<Run>,
}

/// The cgroup of a command that runs in the workload. The process that is to clean up after it locks the journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub(crate) cgroup: PathBuf,
}

/// All that is needed to add one interface, and to delete it whatever becomes of the files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(crate) ifname: String,
    pub(crate) network: Definition,
    pub(crate) version: Version,
    pub(crate) path: Vec<PathBuf>,
    pub(crate) args: Vec<(String, String)>,
    pub(crate) capabilities: Map<String, Value>,
    pub(crate) ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "lowercase")]
pub(crate) enum Entry {
    /// The plugins are about to run, in order.
    Add(Box<Plan>),
    /// One has succeeded, at `at` milliseconds since 1970, and the next is about to run.
    Result { ifname: String, result: Outcome, at: u64 },
    /// All that were being added are complete.
    Attached,
    /// The plugins are about to run in reverse, for one interface or for all.
    Delete { ifname: Option<String> },
    /// The plugin at this index has succeeded.
    Deleted { ifname: String, plugin: usize },
    /// Nothing is left of the interface.
    Removed { ifname: String },
    /// The interface is about to be removed and added again. Until that has succeeded, it is owed.
    Rewire(Box<LostInterface>),
}

/// An interface that the workload is to get back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LostInterface {
    pub(crate) plan: Plan,
    /// Those that it had. They are no longer reserved.
    pub(crate) addresses: Vec<ipnet::IpNet>,
}

/// What the lines add up to.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Record {
    pub(crate) header: Option<Header>,
    pub(crate) members: Vec<Member>,
    /// While it has any, the workload keeps its namespace, its processes and its journal.
    pub(crate) owed: Vec<LostInterface>,
    /// Lines are missing or make no sense, so more may exist than this knows.
    pub(crate) is_damaged: bool,
    /// It has at least one plan, even if that has been undone.
    pub(crate) had_members: bool,
    pub(crate) later_format: Option<u64>,
}

/// One interface.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Member {
    pub(crate) plan: Plan,
    /// The latest plugin's.
    pub(crate) result: Option<Outcome>,
    /// How many plugins have succeeded in ADD.
    pub(crate) added: usize,
    /// How many have yet to succeed in DEL.
    pub(crate) undeleted: usize,
    pub(crate) phase: Phase,
    since: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Adding,
    Attached,
    Deleting,
}

impl Header {
    pub(crate) fn namespace(&self) -> NamespaceId {
        NamespaceId { inode: self.inode, cookie: self.cookie }
    }
}

impl Record {
    pub(crate) fn parse(bytes: &[u8]) -> Self {
        let mut lines = bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        let first: Value =
            lines.next().and_then(|line| serde_json::from_slice(line).ok()).unwrap_or_default();
        if let Some(format) = first["format"].as_u64().filter(|format| *format > FORMAT) {
            return Self { later_format: Some(format), ..Self::default() };
        }
        let mut record = Self { header: serde_json::from_value(first).ok(), ..Self::default() };
        for line in lines {
            match serde_json::from_slice(line) {
                Ok(entry) => record.apply(entry),
                Err(_) => record.is_damaged = true,
            }
        }
        // A journal begins with its header and a plan, which are written together.
        record.is_damaged |= record.header.is_none() || !record.had_members;
        record
    }

    pub(crate) fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Add(plan) => {
                self.had_members = true;
                self.members.retain(|member| member.plan.ifname != plan.ifname);
                self.members.push(Member::new(*plan));
            }
            Entry::Result { ifname, result, at } => self.change(&ifname, |member| {
                if member.addresses().is_empty() {
                    member.since = at;
                }
                (member.result, member.added) = (Some(result), member.added + 1);
            }),
            Entry::Attached => {
                let adding = self.members.iter_mut().filter(|member| member.phase == Phase::Adding);
                for member in adding {
                    member.phase = Phase::Attached;
                    self.owed.retain(|owed| owed.plan.network.name != member.plan.network.name);
                }
            }
            Entry::Delete { ifname: Some(ifname) } => {
                self.change(&ifname, |member| member.phase = Phase::Deleting)
            }
            Entry::Delete { ifname: None } => {
                self.owed.clear();
                self.members.iter_mut().for_each(|member| member.phase = Phase::Deleting)
            }
            Entry::Deleted { ifname, plugin } => {
                self.change(&ifname, |member| member.undeleted = member.undeleted.min(plugin));
            }
            Entry::Removed { ifname } => self.members.retain(|member| member.plan.ifname != ifname),
            Entry::Rewire(owed) => {
                self.had_members = true;
                match self.owed.iter_mut().find(|earlier| earlier.plan.network.name == owed.plan.network.name)
                {
                    Some(earlier) => *earlier = *owed,
                    None => self.owed.push(*owed),
                }
            }
        }
    }

    pub(crate) fn member(&self, ifname: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.plan.ifname == ifname)
    }

    /// What is owed, and of which nothing exists.
    pub(crate) fn unwired(&self) -> impl Iterator<Item = &LostInterface> {
        let is_there = |name: &str| self.members.iter().any(|member| member.plan.network.name == name);
        self.owed.iter().filter(move |owed| !is_there(&owed.plan.network.name))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.members.is_empty() && self.owed.is_empty()
    }

    pub(crate) fn is_finished(&self) -> bool {
        !self.is_empty() && self.members.iter().all(|member| member.phase == Phase::Attached)
    }

    /// `whole` is the state of a member that is attached. A record with no member still shows.
    pub(crate) fn attachments(&self, id: &str, whole: State) -> Vec<Attachment> {
        let blank = Attachment {
            id: id.to_owned(),
            network: String::new(),
            netns: self.header.as_ref().map(|header| header.netns.clone()).unwrap_or_default(),
            interface: String::new(),
            addresses: Vec::new(),
            dns: crate::Dns::default(),
            ports: Vec::new(),
            state: if self.is_damaged || self.header.is_none() {
                State::Unreadable
            } else {
                State::Unfinished
            },
            since: SystemTime::UNIX_EPOCH,
        };
        let of_member = |member: &Member| Attachment {
            network: member.plan.network.name.clone(),
            interface: member.interface().to_owned(),
            addresses: member.addresses(),
            dns: member.result.as_ref().map(Outcome::dns).unwrap_or_default(),
            ports: member.plan.ports.clone(),
            state: if member.phase == Phase::Attached || whole == State::Rebooted {
                whole
            } else {
                State::Unfinished
            },
            since: SystemTime::UNIX_EPOCH
                .checked_add(Duration::from_millis(member.since))
                .unwrap_or(blank.since),
            ..blank.clone()
        };
        let of_owed = |LostInterface { plan, .. }: &LostInterface| Attachment {
            network: plan.network.name.clone(),
            interface: plan.ifname.clone(),
            state: if whole == State::Attached { State::Unwired } else { whole },
            ..blank.clone()
        };
        if self.is_empty() {
            return vec![blank];
        }
        self.members.iter().map(of_member).chain(self.unwired().map(of_owed)).collect()
    }

    fn change(&mut self, ifname: &str, change: impl FnOnce(&mut Member)) {
        match self.members.iter_mut().find(|member| member.plan.ifname == ifname) {
            Some(member) => change(member),
            None => self.is_damaged = true,
        }
    }
}

impl Member {
    pub(crate) fn new(plan: Plan) -> Self {
        let undeleted = plan.network.plugins.len();
        Self { plan, result: None, added: 0, undeleted, phase: Phase::Adding, since: 0 }
    }

    pub(crate) fn addresses(&self) -> Vec<ipnet::IpNet> {
        self.result.as_ref().map(|result| result.addresses(&self.plan.ifname)).unwrap_or_default()
    }

    pub(crate) fn as_owed(&self) -> LostInterface {
        LostInterface { plan: self.plan.clone(), addresses: self.addresses() }
    }

    pub(crate) fn interface(&self) -> &str {
        self.result.as_ref().map_or(&self.plan.ifname, |result| result.interface(&self.plan.ifname))
    }
}

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis().try_into().unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIXTURE: &[u8] = include_bytes!("../tests/fixtures/journal-1/workloads/web.jsonl");

    #[test]
    fn what_is_written_today_is_the_fixture() {
        let mut lines = FIXTURE.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        let value = |line| serde_json::from_slice::<Value>(line).unwrap();
        let header = lines.next().unwrap();
        assert_eq!(serde_json::to_value(Record::parse(FIXTURE).header).unwrap(), value(header));
        for line in lines {
            assert_eq!(
                serde_json::to_value(serde_json::from_slice::<Entry>(line).unwrap()).unwrap(),
                value(line)
            );
        }
    }

    /// With the steps and the fields that [`FIXTURE`] lacks.
    const JOB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/journal-1/workloads/job.jsonl");

    /// A `net run` whose interface was removed to be made again, and which was then detached.
    fn job() -> (Header, Vec<Entry>) {
        let header = Header {
            format: 1,
            boot: "00000000-0000-4000-8000-000000000001".to_owned(),
            netns: "/run/netns/job".into(),
            inode: 4_026_532_237,
            cookie: None,
            owned: true,
            run: Some(Run { cgroup: "/sys/fs/cgroup/podwire-job.attachment".into() }),
        };
        let mut web = Record::parse(FIXTURE).members.remove(0);
        (web.plan.network.disable_check, web.plan.network.disable_gc) = (true, true);
        web.plan.capabilities.insert("mac".to_owned(), "02:00:00:00:00:07".into());
        web.plan.ports = ["[fd00::1]:53/udp", "9:90/sctp"].map(|it| Port::parse(it).unwrap()).concat();
        let ifname = || "eth0".to_owned();
        let entries = vec![
            Entry::Add(web.plan.clone().into()),
            Entry::Result { ifname: ifname(), result: web.result.clone().unwrap(), at: 1_800_000_000_000 },
            Entry::Attached,
            Entry::Rewire(web.as_owed().into()),
            Entry::Delete { ifname: Some(ifname()) },
            Entry::Deleted { ifname: ifname(), plugin: 0 },
            Entry::Removed { ifname: ifname() },
            Entry::Delete { ifname: None },
        ];
        (header, entries)
    }

    #[test]
    fn every_step_of_the_first_format_is_read_whole() {
        let (text, (header, entries)) = (std::fs::read_to_string(JOB).unwrap(), job());
        let read: Vec<Entry> = text.lines().skip(1).map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(read, entries);

        let before_the_detach = Record::parse(text.trim_end().rsplit_once('\n').unwrap().0.as_bytes());
        assert_eq!(before_the_detach.attachments("job", State::Attached)[0].state, State::Unwired);
        let expected = Record { header: Some(header), had_members: true, ..Record::default() };
        assert_eq!(Record::parse(text.as_bytes()), expected);
    }

    #[test]
    #[ignore = "overwrites the fixture, which must not change once its format has been released"]
    fn make_the_stored_journal() {
        let (header, entries) = job();
        let mut lines = vec![serde_json::to_string(&header).unwrap()];
        lines.extend(entries.iter().map(|entry| serde_json::to_string(entry).unwrap()));
        std::fs::write(JOB, format!("{}\n", lines.join("\n"))).unwrap();
    }

    #[test]
    fn a_journal_cut_anywhere_but_between_lines_is_known_to_be_damaged() {
        let first_plan = FIXTURE.iter().enumerate().filter(|(_, byte)| **byte == b'\n').nth(1).unwrap().0;
        for length in 0..FIXTURE.len() {
            let is_between_lines = length >= first_plan && FIXTURE[length - 1..=length].contains(&b'\n');
            assert_eq!(Record::parse(&FIXTURE[..length]).is_damaged, !is_between_lines, "{length}");
        }
    }

    #[test]
    fn a_later_format_is_not_guessed_at() {
        let later = String::from_utf8_lossy(FIXTURE).replacen("\"format\":1", "\"format\":2", 1);
        assert_eq!(Record::parse(later.as_bytes()), Record { later_format: Some(2), ..Record::default() });
    }
}
