//! Runs the wire check of `bpf/wire.h` within its allowance.
//!
//! A quiet node never spends it, and so has every connection seen. A busy one is sampled once a second.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aya::Ebpf;
use aya::maps::{Array, MapData, MapError, RingBuf};
use aya::programs::{Program, ProgramError};
use parking_lot::Mutex;
use podwire_model::sockets::Sighting;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, eth};
use zerocopy::FromBytes;

use crate::layout::RawSighting;
use crate::worker::{Waiter, Worker};
use crate::{Error, load};

const PROGRAM: &str = "pw_wire";
const PERIOD: Duration = Duration::from_secs(1);
/// For each period. A packet spends one as it leaves its socket, and one at each device that it passes.
const ALLOWANCE: i64 = 2000;
/// A node with this many times the traffic that the allowance covers can only be sampled, and so gets less.
const FAR_TOO_BUSY: u32 = 8;
const SAMPLE: i64 = 500;
/// More than the ring holds, so that one call ends however quickly it fills.
const MAX_SIGHTINGS: usize = 4096;

pub(crate) struct Wire {
    sightings: RingBuf<MapData>,
    state: Arc<Mutex<State>>,
    _worker: Option<Worker>,
}

#[derive(Default)]
struct State {
    problem: Option<String>,
    is_open: bool,
    /// Since the agent last asked.
    was_closed: bool,
}

impl Wire {
    /// A check that cannot run is no error, but a [`Wire::problem`].
    pub(crate) fn start(programs: &Arc<Mutex<Ebpf>>) -> Result<Self, Error> {
        let loaded = load::load(&mut programs.lock(), PROGRAM);
        let take = |name| programs.lock().take_map(name).ok_or(MapError::KeyNotFound);
        let failed = |error: MapError| Error::new("set up the wire check's eBPF maps", &error);
        let sightings = take("sightings").and_then(TryInto::try_into).map_err(failed)?;
        let mut tap = Tap {
            programs: programs.clone(),
            allowance: take(".bss").and_then(TryInto::try_into).map_err(failed)?,
            spent: take("spent").and_then(TryInto::try_into).map_err(failed)?,
            socket: None,
            state: Arc::default(),
        };
        let state = tap.state.clone();
        let worker = loaded.and_then(|()| {
            tap.renew(ALLOWANCE);
            Worker::spawn("podwire-wire", |waiter| tap.run(waiter))
                .map_err(|error| Error::new("start the wire check's thread", &error))
        });
        let worker = worker.map_err(|error| state.lock().problem = Some(error.to_string())).ok();
        Ok(Self { sightings, state, _worker: worker })
    }

    pub(crate) fn problem(&self) -> Option<String> {
        self.state.lock().problem.clone()
    }

    /// Whether it has looked at every packet since the last call.
    pub(crate) fn saw_everything(&self) -> bool {
        let mut state = self.state.lock();
        let is_closed = !state.is_open;
        !std::mem::replace(&mut state.was_closed, is_closed) && !is_closed
    }

    pub(crate) fn drain(&mut self) -> Vec<Sighting> {
        let mut next = || Some(RawSighting::read_from_bytes(&self.sightings.next()?).ok()?.as_sighting());
        std::iter::from_fn(&mut next).take(MAX_SIGHTINGS).flatten().collect()
    }
}

struct Tap {
    programs: Arc<Mutex<Ebpf>>,
    allowance: Array<MapData, i64>,
    spent: RingBuf<MapData>,
    socket: Option<OwnedFd>,
    state: Arc<Mutex<State>>,
}

impl Tap {
    fn run(mut self, waiter: &Waiter) {
        let mut granted = ALLOWANCE;
        loop {
            let began = Instant::now();
            if !waiter.wait(Some(self.spent.as_fd()), PERIOD) {
                return;
            }
            let whole_would_last = began.elapsed().mul_f64(ALLOWANCE as f64 / granted as f64);
            granted = if whole_would_last * FAR_TOO_BUSY < PERIOD { SAMPLE } else { ALLOWANCE };
            if self.spent.next().is_some() {
                *self.state.lock() = State { problem: None, is_open: false, was_closed: true };
                self.socket = None;
                while self.spent.next().is_some() {}
                // Traffic that comes at a steady beat must not always fall between two samples.
                let rest = PERIOD.mul_f32(0.75 + fastrand::f32() / 2.0).saturating_sub(began.elapsed());
                if !waiter.wait(None, rest) {
                    return;
                }
            }
            self.renew(granted);
        }
    }

    /// The allowance comes first, so that every socket's packet that the filter sees has been offered.
    fn renew(&mut self, allowance: i64) {
        let granted =
            self.allowance.set(0, allowance, 0).map_err(|error| Error::new("start the wire check", &error));
        let socket = granted.and_then(|()| self.socket.take().map_or_else(|| self.open(), Ok));
        let mut state = self.state.lock();
        (state.problem, state.is_open) = (socket.as_ref().err().map(ToString::to_string), socket.is_ok());
        self.socket = socket.ok();
        if self.socket.is_none() {
            let _ = self.allowance.set(0, 0, 0);
        }
    }

    fn open(&self) -> Result<OwnedFd, Error> {
        let socket = rustix::net::socket_with(
            AddressFamily::PACKET,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            Some(eth::ALL),
        )
        .map_err(|error| Error::new("open a packet socket", &error))?;
        match self.programs.lock().program(PROGRAM) {
            Some(Program::SocketFilter(filter)) => filter.attach(&socket),
            _ => Err(ProgramError::UnexpectedProgramType),
        }
        .map_err(|error| Error::new("filter a packet socket", &error))?;
        // What came before the filter is thrown away unread.
        while rustix::net::recv(&socket, &mut [0; 0], RecvFlags::DONTWAIT).is_ok() {}
        Ok(socket)
    }
}
