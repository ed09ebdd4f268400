//! Gets the controllers and namespaces of one node's pods singly, where a watch would bring the cluster's.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use podwire_http::Backoff;

use crate::api::{Api, Call, Error};
use crate::cluster::{Shared, now};
use crate::objects::{Job, Namespace, Object, ReplicaSet};
use crate::state::{ControllerKind, Wanted};
use crate::watch::BACKOFF;

/// Labels and owners seldom change, and 5,000 nodes must not keep the API server busy asking.
const REFRESH_SECONDS: std::ops::Range<u64> = 300..600;
const LOOK_EVERY: Duration = Duration::from_secs(10);

struct Schedule {
    due: Instant,
    backoff: Backoff,
}

pub(crate) async fn keep_fetching(api: Api, shared: Arc<Shared>) {
    let mut schedules: HashMap<Wanted, Schedule> = HashMap::new();
    loop {
        let wanted: HashSet<Wanted> = shared.state.read().wanted();
        for (unwanted, _) in schedules.extract_if(|known, _| !wanted.contains(known)) {
            shared.state.write().release(&unwanted, now());
        }
        for each in wanted {
            schedules.entry(each).or_insert_with(|| Schedule { due: Instant::now(), backoff: BACKOFF });
        }
        let mut failing = HashSet::new();
        for (wanted, schedule) in &mut schedules {
            if schedule.due <= Instant::now() {
                let wait = match get(&api, &shared, wanted).await {
                    Ok(()) => {
                        schedule.backoff.reset();
                        Duration::from_secs(fastrand::u64(REFRESH_SECONDS))
                    }
                    Err(error) => {
                        shared.failed(resource(wanted), error);
                        schedule.backoff.pause()
                    }
                };
                schedule.due = Instant::now() + wait;
            }
            if schedule.backoff.is_failing() {
                failing.insert(resource(wanted));
            }
        }
        for resource in [Namespace::RESOURCE, ReplicaSet::RESOURCE, Job::RESOURCE] {
            if !failing.contains(resource) {
                shared.recovered(resource);
            }
        }
        let next = schedules.values().map(|it| it.due).fold(Instant::now() + LOOK_EVERY, Instant::min);
        let _ = tokio::time::timeout_at(next.into(), shared.changed.notified()).await;
    }
}

fn resource(wanted: &Wanted) -> &'static str {
    match wanted {
        Wanted::Namespace(_) => Namespace::RESOURCE,
        Wanted::Controller { kind: ControllerKind::ReplicaSet, .. } => ReplicaSet::RESOURCE,
        Wanted::Controller { kind: ControllerKind::Job, .. } => Job::RESOURCE,
    }
}

async fn get(api: &Api, shared: &Shared, wanted: &Wanted) -> Result<(), Error> {
    match wanted {
        Wanted::Namespace(name) => get_as::<Namespace>(api, shared, wanted, None, name).await,
        Wanted::Controller { kind: ControllerKind::ReplicaSet, namespace, name, .. } => {
            get_as::<ReplicaSet>(api, shared, wanted, Some(namespace), name).await
        }
        Wanted::Controller { kind: ControllerKind::Job, namespace, name, .. } => {
            get_as::<Job>(api, shared, wanted, Some(namespace), name).await
        }
    }
}

async fn get_as<O: Object>(
    api: &Api,
    shared: &Shared,
    wanted: &Wanted,
    namespace: Option<&str>,
    name: &str,
) -> Result<(), Error> {
    // Whoever makes a pod writes its owner's name, so it must stay one segment of the path.
    let segment = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    let within = namespace.map(|it| format!("/namespaces/{}", segment(it))).unwrap_or_default();
    let path = &format!("{}{within}/{}/{}", O::GROUP_PATH, O::plural(), segment(name));
    let action = &format!("get {}", O::RESOURCE);
    let found = match api.json::<O>(Call { action, path, accept: O::ACCEPT, body: None }).await {
        Ok(object) => Some(object),
        Err(error) if matches!(error.code(), Some(400 | 404)) => None,
        Err(error) => return Err(error),
    };
    shared.state.write().fetched(wanted, found, now());
    Ok(())
}
