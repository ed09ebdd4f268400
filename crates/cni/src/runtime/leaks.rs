//! Lists what other runtimes have left behind, and removes what is proven dead.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Runtime;
use super::suspects::{self, Suspect};
use crate::files::Access;
use crate::remains::reservations::{Reservation, Reservations};
use crate::remains::{self, Trace};
use crate::spec::names;
use crate::{Error, Leak, Result, Verdict};

/// Containers wait to start while these are removed, which can take a run of iptables each.
const AT_ONCE: usize = 16;
/// Those who wait for a lock ask for it at intervals, and without this would never find it free.
const PAUSE: Duration = Duration::from_millis(50);
/// A container that is starting casts doubt on its neighbours, and needs our locks to get any further.
const MAX_LOOKS: u32 = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Removal {
    Rules,
    RulesAndAddresses,
}

impl Runtime {
    /// The rules and reservations of containers that are not in our journals, and that cannot be found.
    pub fn leaks(&self) -> Result<Vec<Leak>, Error> {
        Ok(self.foreign_suspects()?.iter().filter_map(describe).collect())
    }

    /// Like [`Runtime::leaks`], and removes those whose verdict is [`Verdict::Dead`], and still
    /// is at the moment of removal. One that resists is left with the error among its evidence.
    pub fn remove_leaks(&self) -> Result<Vec<Leak>, Error> {
        let mut suspects = self.foreign_suspects()?;
        let _turn = self.turn(Access::Shared)?;
        self.remove_dead(&mut suspects, None, Removal::RulesAndAddresses)?;
        Ok(suspects.iter().filter_map(describe).collect())
    }

    /// Confirms each death and removes the remains, under the locks that an attach needs: the workload's, and those
    /// of `host-local`, without which no runtime gets as far as a rule. The caller has locked `own_id` already.
    pub(super) fn remove_dead(
        &self,
        all: &mut [Suspect],
        own_id: Option<&str>,
        removal: Removal,
    ) -> Result<()> {
        let mut dead: Vec<_> = all.iter_mut().filter(|suspect| suspect.is_dead()).collect();
        for look in 1..=MAX_LOOKS {
            for some in dead.chunks_mut(AT_ONCE) {
                self.remove_if_confirmed(some, own_id, removal)?;
                if some.len() == AT_ONCE {
                    std::thread::sleep(PAUSE);
                }
            }
            dead.retain(|suspect| suspect.verdict == Some(Verdict::Unsure));
            if dead.is_empty() || look == MAX_LOOKS {
                break;
            }
            std::thread::sleep(PAUSE * look);
        }
        Ok(())
    }

    fn remove_if_confirmed(
        &self,
        some: &mut [&mut Suspect],
        own_id: Option<&str>,
        removal: Removal,
    ) -> Result<()> {
        let mut workloads = Vec::new();
        for suspect in some.iter_mut() {
            let may_be_ours = |id: &&str| Some(*id) != own_id && names::check_id(id).is_ok();
            let Some(id) = suspect.id.as_deref().filter(may_be_ours) else { continue };
            match self.state.open(id, Duration::ZERO, self.config.timeout)? {
                Some(workload) if !workload.exists => workloads.push(workload),
                _ => (suspect.verdict, suspect.evidence) = (None, vec![format!("podwire has attached {id}")]),
            }
        }
        let folders = Reservations::lock_all(&self.reservation_folders()?)?;
        let traces = [remains::survey_rules()?, remains::survey_reservations(&folders)?].concat();
        suspects::confirm(some, &traces)?;
        for suspect in some.iter_mut().filter(|suspect| suspect.is_dead()) {
            let is_wanted = |it: &&Trace| removal == Removal::RulesAndAddresses || it.reservation().is_none();
            let traces: Vec<_> = suspect.traces.iter().filter(is_wanted).collect();
            let removed = remains::remove_rules(&traces).and_then(|()| {
                traces.iter().filter_map(|it| it.reservation()).try_for_each(Reservation::remove)
            });
            suspect.is_removed = removed.is_ok();
            suspect.evidence.extend(removed.err().map(|error| format!("removing it failed: {error}")));
        }
        Ok(())
    }

    fn foreign_suspects(&self) -> Result<Vec<Suspect>> {
        // The journals are read before and after, for those that are detached or attached during the survey.
        let mut ours = self.recorded()?;
        let mut suspects = suspects::find(&self.reservation_folders()?, |_| true)?;
        ours.extend(self.recorded()?);
        let is_ours = |trace: &Trace| {
            ours.iter().any(|each| match (&trace.id, &trace.tag) {
                (Some(id), _) => *id == each.id,
                (None, Some(_)) => {
                    trace.belongs_to(&remains::Names::new(&each.network, &each.id, &each.interface, true))
                }
                (None, None) => each.addresses.iter().any(|net| Some(net.addr()) == trace.address),
            })
        };
        suspects.retain(|suspect| !suspect.traces.iter().any(is_ours));
        Ok(suspects)
    }
}

fn describe(Suspect { id, traces, verdict, evidence, is_removed, .. }: &Suspect) -> Option<Leak> {
    Some(Leak {
        id: id.clone(),
        network: traces.iter().filter_map(|trace| trace.network.clone()).max_by_key(String::len),
        addresses: traces
            .iter()
            .filter_map(|trace| trace.address)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect(),
        items: traces.iter().map(|trace| trace.item.to_string()).collect(),
        verdict: (*verdict)?,
        evidence: evidence.clone(),
        removed: *is_removed,
    })
}
