//! A slow way between two nodes. Not every kernel has netem, so frames wait in this process.

use std::collections::VecDeque;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::socket::{bind, setsockopt, sockopt};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{Domain, Socket, Type};

use crate::{Host, Lab, Must, Node};

/// Large frames keep the cost of carrying them low.
const MTU: usize = 9000;
const ETHERNET_HEADER: usize = 14;
/// `ETH_P_IP` and the rest.
const ALL_PROTOCOLS: u16 = 3;
const MAX_WAITING_FRAMES: usize = 16_384;
/// Frames go out in batches, so each may be this much later than it should.
const TICK: Duration = Duration::from_micros(500);

/// While it lives, two nodes reach each other, and nothing else, with a delay.
pub struct LongPath {
    is_over: Arc<AtomicBool>,
    carriers: Vec<JoinHandle<()>>,
}

impl LongPath {
    #[track_caller]
    pub fn between(lab: &Lab, nodes: [&Node; 2], round_trip: Duration) -> Self {
        let ports = nodes.map(|node| {
            let port = node.name();
            lab.outside().ip(&format!("link set {port} nomaster\nlink set {port} mtu {MTU}"));
            node.ip(&format!("link set eth0 mtu {MTU}"));
            // A copied frame must be whole, with its checksum.
            node.run("ethtool", &["-K", "eth0", "tx", "off", "tso", "off"]);
            Arc::new(lab.outside().in_netns(|| tap(port)))
        });
        let is_over = Arc::new(AtomicBool::new(false));
        let carriers = [(0, 1), (1, 0)].map(|(from, to)| {
            let (from, to, is_over) = (ports[from].clone(), ports[to].clone(), is_over.clone());
            std::thread::spawn(move || carry(&from, &to, round_trip / 2, &is_over, |_| true))
        });
        Self { is_over, carriers: carriers.into() }
    }

    /// Delays only what reaches one TCP port of `server` over IPv4. Its clients must compute their own checksums.
    #[track_caller]
    pub fn to_port(server: &Host, port: u16, delay: Duration) -> Self {
        server.sysctl("net.ipv4.conf.all.rp_filter", "0");
        server.sysctl("net.ipv4.conf.lo.rp_filter", "0");
        server.nft(&format!("table ip slow {{ chain in {{ type filter hook input priority 0; iifname eth0 tcp dport {port} drop; }}; }}"));
        let ([from, to], is_over) =
            (server.in_netns(|| ["eth0", "lo"].map(tap)), Arc::new(AtomicBool::new(false)));
        let has_ended = is_over.clone();
        let prepare = move |frame: &mut [u8]| {
            // Loopback takes only frames with no address.
            frame[..12].fill(0);
            frame[12..14] == [8, 0]
                && frame.get(ETHERNET_HEADER + 22..ETHERNET_HEADER + 24) == Some(&port.to_be_bytes())
        };
        Self {
            is_over,
            carriers: vec![std::thread::spawn(move || carry(&from, &to, delay, &has_ended, prepare))],
        }
    }
}

impl Drop for LongPath {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        self.carriers.drain(..).for_each(|carrier| _ = carrier.join());
    }
}

fn tap(link: &str) -> Socket {
    let protocol = i32::from(ALL_PROTOCOLS.to_be()).into();
    let socket =
        Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol)).must("make a packet socket");
    let mut links = nix::ifaddrs::getifaddrs().must("list links").filter(|it| it.interface_name == link);
    let address = links.find_map(|it| it.address?.as_link_addr().copied());
    bind(socket.as_raw_fd(), &address.ok_or("it is not there").must(format_args!("find {link}")))
        .must("tap a link");
    setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20)).must("enlarge a packet socket");
    setsockopt(&socket, sockopt::SndBufForce, &(64 << 20)).must("enlarge a packet socket");
    socket
}

fn carry(
    mut from: &Socket,
    to: &Socket,
    delay: Duration,
    is_over: &AtomicBool,
    prepare: impl Fn(&mut [u8]) -> bool,
) {
    let (mut waiting, mut buffer) = (VecDeque::new(), vec![0; MTU + ETHERNET_HEADER]);
    while !is_over.load(Ordering::Relaxed) {
        if waiting.is_empty() {
            let _ = poll(
                &mut [PollFd::new(from, PollFlags::IN)],
                Some(&Timespec { tv_sec: 0, tv_nsec: 50_000_000 }),
            );
        } else {
            std::thread::sleep(TICK);
        }
        while waiting.len() < MAX_WAITING_FRAMES
            && let Ok(length) = from.read(&mut buffer)
        {
            if prepare(&mut buffer[..length]) {
                waiting.push_back((Instant::now() + delay, buffer[..length].to_vec()));
            }
        }
        while let Some((_, frame)) = waiting.pop_front_if(|(due, _)| *due <= Instant::now()) {
            let _ = to.send(&frame);
        }
    }
}
