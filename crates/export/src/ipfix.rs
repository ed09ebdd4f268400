//! IPFIX over UDP (RFC 7011): flow records, and the NAT events of RFC 8158.

mod message;
mod pace;
mod records;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use self::message::Encoder;
use self::pace::Pace;
use crate::{Delivery, Failure, Host, Refusal, Sink, now};

/// Templates go before every delivery, so a collector that has restarted loses nothing; and this often without one.
const IDLE_TEMPLATES: Duration = Duration::from_secs(15);
/// A name may come to lead elsewhere.
const RESOLVE_INTERVAL: Duration = Duration::from_secs(300);
/// UDP has no receipt, but a host that has no collector says so. This is how long that may take.
const REFUSAL_TIME: Duration = Duration::from_millis(300);
/// A shorter sleep would take longer than it asks for.
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const SEND_TIME: Duration = Duration::from_secs(5);

pub struct Ipfix {
    host: Host,
    domain: u32,
    session: Option<Session>,
    /// Which of the host's addresses is tried next.
    attempts: usize,
    pace: Pace,
}

struct Session {
    socket: UdpSocket,
    peer: SocketAddr,
    /// Sequence numbers count the records of one session.
    encoder: Encoder,
    resolved: Instant,
    templates_sent: Option<Instant>,
    /// One delivery follows another at once, and hears of a refusal of the last.
    is_catching_up: bool,
}

impl Ipfix {
    /// The observation domain is the CRC-32 of `node`.
    pub fn new(host: Host, node: &str) -> Self {
        Self {
            host,
            domain: crc32fast::hash(node.as_bytes()),
            session: None,
            attempts: 0,
            pace: Pace::default(),
        }
    }

    async fn session(&mut self) -> Result<Session, Failure> {
        let known = match self.session.take() {
            Some(session) if session.resolved.elapsed() < RESOLVE_INTERVAL => return Ok(session),
            stale => stale,
        };
        let addresses = crate::target::resolve(&self.host).await?;
        if let Some(session) = known.filter(|session| addresses.contains(&session.peer)) {
            return Ok(Session { resolved: Instant::now(), ..session });
        }
        let peer = addresses.iter().cycle().nth(self.attempts % addresses.len().max(1));
        self.attempts += 1;
        let connect = || {
            let peer = *peer.ok_or(io::ErrorKind::AddrNotAvailable)?;
            let any =
                if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let socket = UdpSocket::bind(SocketAddr::new(any, 0))?;
            socket.connect(peer)?;
            socket.set_write_timeout(Some(SEND_TIME))?;
            let encoder = Encoder::new(self.domain);
            Ok(Session {
                socket,
                peer,
                encoder,
                resolved: Instant::now(),
                templates_sent: None,
                is_catching_up: false,
            })
        };
        connect().map_err(|cause| self.failure(&cause))
    }

    fn failure(&self, cause: &io::Error) -> Failure {
        Failure::new(
            format!("cannot send to {}: {cause}", self.host),
            "check that a collector listens on that UDP port",
        )
    }
}

impl Sink for Ipfix {
    /// Few, since a batch that is cut off is sent again whole.
    const MAX_ROWS: usize = 2048;

    async fn send(&mut self, delivery: &Delivery) -> Result<Option<Refusal>, Failure> {
        let (mut session, rows) = (self.session().await?, &delivery.portion.rows);
        if !rows.is_empty() || session.templates_sent.is_none_or(|at| at.elapsed() >= IDLE_TEMPLATES) {
            let (templates, data) = (session.encoder.templates(now()), session.encoder.data(rows, now()));
            let latest = rows.iter().map(|row| row.last_seen.min(delivery.read_at)).max();
            let gap = latest.map(|latest| self.pace.gap(data.len(), latest)).unwrap_or_default();
            let has_more = !rows.is_empty() && delivery.portion.complete_until.is_none();
            session.send(&templates, &data, gap, has_more).map_err(|cause| self.failure(&cause))?;
        }
        self.session = Some(session);
        Ok(None)
    }
}

impl Session {
    fn send(&mut self, templates: &[u8], data: &[Vec<u8>], gap: Duration, has_more: bool) -> io::Result<()> {
        // They also find out whether anyone is there, before any record is at stake.
        self.socket.send(templates)?;
        self.templates_sent = Some(Instant::now());
        if !std::mem::replace(&mut self.is_catching_up, has_more) {
            self.await_refusal()?;
        }
        let mut owed = Duration::ZERO;
        for message in data {
            self.socket.send(message)?;
            owed += gap;
            if owed >= SHORTEST_PAUSE {
                sleep(std::mem::take(&mut owed));
            }
        }
        if has_more || data.is_empty() { Ok(()) } else { self.await_refusal() }
    }

    fn await_refusal(&self) -> io::Result<()> {
        sleep(REFUSAL_TIME);
        self.socket.take_error()?.map_or(Ok(()), Err)
    }
}
