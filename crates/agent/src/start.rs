//! Start-up and shutdown, in the order that loses nothing.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use podwire_api::Server;
use podwire_directory::{CgroupTree, SharedDirectory, Watchers};
use podwire_flows::{Settings, Tracker};
use podwire_ident::Tokens;
use podwire_kernel::conntrack;
use podwire_kernel::{Addresses, read_clock};
use podwire_model::{Health, Ranges};
use podwire_store::{Limits, Writer};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::block_in_place;

use crate::backend::Agent;
use crate::cluster::{ClusterSources, PublicAddresses};
use crate::compaction::Compaction;
use crate::counter::Counter;
use crate::engine::{Core, Engine};
use crate::history::History;
use crate::recorder::Recorder;
use crate::translator::Translator;
use crate::{Config, Cri, Error, exports};

/// How long the hubs get to hear the last of the agent.
const LINKS_CLOSE: Duration = Duration::from_secs(2);

pub(crate) async fn serve(config: Config) -> Result<(), Error> {
    let stop_signal = stop_signal()?;
    let node: Arc<str> = match &config.node_name {
        Some(name) => name.as_str().into(),
        None => rustix::system::uname().nodename().to_string_lossy().into(),
    };
    let tree = match CgroupTree::find(config.cgroup.as_deref()) {
        Err(error) if config.cgroup.is_some() => return Err(Error::Cgroup(error)),
        found => found,
    };

    let (cluster, links) = ClusterSources::connect(&config, &node).await?;
    let public = PublicAddresses::new(&config.public_addresses);

    // The history counts as covered from when it is opened, so the kernel is watched before that.
    let translator = Translator::open(config.conntrack_file.clone(), config.conntrack_settings.as_deref())
        .map_err(Error::ConntrackFile)?;
    let counter = Counter::attach(&config, &tree);
    if !translator.is_available() && !counter.is_counting() {
        return Err(Error::Blind { ebpf: counter.problem(), conntrack: translator.problem() });
    }
    let addresses = Addresses::watch().map_err(Error::Addresses)?;
    let started = read_clock();
    let limits = Limits { retention: config.retention, max_disk: config.max_disk };
    let mut writer = Writer::open(&config.data_dir, limits, started.timestamp())?;
    writer.leave_free_space();
    let server = Server::bind(&config.socket)?;
    let ident = match config.ident.listen[..] {
        [] => None,
        _ => Some(podwire_ident::Server::bind(
            config.ident.clone(),
            Tokens::open_or_create(&config.data_dir)?,
        )?),
    };
    let (directory, mut watchers) = watch_directory(tree, &config.cri).await;
    crate::attachments::watch(&mut watchers, &config).await;

    let settings = Settings {
        cluster_name: config.cluster_name.as_deref().map(Arc::from),
        node: node.clone(),
        has_cluster: cluster.exist(),
        ranges: Ranges::new(config.ranges.clone()),
        idle_timeout: config.idle_timeout,
        report_interval: config.report_interval,
        max_connections: config.max_connections,
        sees_sockets: counter.is_counting(),
        unhooked_cgroup: counter.unhooked_cgroup(),
        netns: podwire_kernel::netns_cookie(),
        // Without it no record of an earlier run may be taken for a socket of this one.
        boot_id: podwire_kernel::boot_id().unwrap_or(started.timestamp().millis().cast_unsigned()),
        timeouts: conntrack::timeouts(),
    };
    let core = Arc::new(Mutex::new(Core::new(Tracker::new(settings, started), translator, counter.status())));
    let unfinished = writer.unfinished()?;
    core.lock().tracker.ask_again(&writer.take_unconfirmed(), started);
    // Before the compactor, which must know where the exporters are.
    let (exporters, metrics) =
        exports::start(&config.exports, &config.data_dir, &node, config.retention, &mut writer)?;
    [podwire_ident::KEY_FILE, podwire_clickhouse::HISTORY_FILE]
        .into_iter()
        .for_each(|name| writer.preserve(name));
    let (compaction, reader) = (Compaction::spawn(writer.compactor())?, writer.reader());
    let recorder = Recorder::spawn(writer, config.data_dir.clone(), public.clone())?;
    let recorder_state = recorder.state();
    let engine = Engine::new(core.clone(), counter, addresses, directory.clone(), recorder);
    let questions = engine.questions();
    let mut engine = block_in_place(|| engine.start(unfinished))?;

    let agent = Arc::new(Agent {
        node,
        started: started.timestamp(),
        core,
        rounds: engine.rounds.clone(),
        directory,
        cluster,
        history: History::new(
            &config.data_dir,
            if podwire_api::has_a_spare_core() { reader.with_a_spare_core() } else { reader },
            public.clone(),
        ),
        recorder: recorder_state,
        ident: ident.as_ref().map(podwire_ident::Server::status),
        exports: exporters.statuses(),
    });
    announce(&agent, &config);

    let (stop_ident, ident_stopped) = oneshot::channel::<()>();
    if let Some(ident) = ident {
        tokio::spawn(ident.serve(agent.clone(), ident_stopped));
    }

    if let Some((server, metrics)) = metrics {
        let agent = agent.clone();
        tokio::spawn(server.serve(metrics, move || agent.current_status()));
    }

    let asker = agent.clone();
    tokio::spawn(async move { asker.cluster.keep_asking(&asker.core, questions, &public).await });
    let (stop_links, links_stopped) = oneshot::channel::<()>();
    let links = links.map(|links| tokio::spawn(links.serve(agent.clone(), links_stopped)));

    // The engine stops before the API, so that followers get its last intervals.
    let mut result = Ok(());
    server
        .serve(agent, async {
            tokio::select! {
                () = stop_signal => tracing::info!("stopping"),
                () = engine.failed() => {}
            }
            drop(stop_ident);
            result = block_in_place(|| {
                // Before the writer lets go of the folder's lock.
                drop(compaction);
                let stopped = engine.stop();
                exporters.finish();
                stopped
            });
        })
        .await;
    drop(stop_links);
    if let Some(links) = links {
        let _ = tokio::time::timeout(LINKS_CLOSE, links).await;
    }
    result
}

async fn watch_directory(
    tree: Result<CgroupTree, podwire_directory::Error>,
    cri: &Cri,
) -> (SharedDirectory, Watchers) {
    match cri {
        Cri::Find => podwire_directory::watch(tree, None).await,
        Cri::At(socket) => podwire_directory::watch(tree, Some(socket.clone())).await,
        Cri::Off => podwire_directory::watch_source(tree, podwire_directory::NoRuntime).await,
    }
}

/// Registered at once, so that a signal during start-up also gets an orderly stop.
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

fn announce(agent: &Agent, config: &Config) {
    for source in agent.sources() {
        match (source.health, source.fix) {
            (Health::Ok, _) | (_, None) => tracing::info!("{}: {}", source.name, source.detail),
            (_, Some(fix)) => tracing::warn!("{}: {}; {fix}", source.name, source.detail),
        }
    }
    tracing::info!(node = &*agent.node, socket = %config.socket.display(), "recording; try `podwire flows -f`");
}
