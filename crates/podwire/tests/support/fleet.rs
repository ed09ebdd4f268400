//! Made-up nodes with days of history in a bucket, written by the agent's own code, and a count of the requests for it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use podwire_bucket::{Bucket, Uploader};
use podwire_export::Mirror;
use podwire_lab::{Host, S3};
use podwire_model::{Change, Endpoint, FlowId, Record, Timestamp};
use podwire_store::{Limits, Writer};
use serde_json::json;

pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const DAY: Duration = Duration::from_secs(86_400);
/// One in this many connections lasts for hours.
const LONG_LIVED: u32 = 100;

#[derive(Clone, Copy)]
pub(crate) struct MadeUpNode {
    pub number: u32,
    pub until: Timestamp,
    pub days: u32,
    pub retention: Duration,
    /// Of each day, it has connections in so many hours, and so many in each.
    pub busy_hours: u32,
    pub connections: u32,
}

impl MadeUpNode {
    pub(crate) fn address(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(Ipv4Addr::new(10, 1, 0, 1).to_bits() + self.number)
    }

    /// The `nth` that ends in `hour`, counted from the history's beginning.
    pub(crate) fn connection(self, hour: u32, nth: u32) -> Record {
        let end = self.until - DAY * self.days + HOUR * hour + HOUR * nth / self.connections;
        let length = if nth % LONG_LIVED == 1 && hour > 3 { HOUR * 3 } else { Duration::ZERO };
        let (pod, [_, _, high, low]) = (nth % 4, self.number.to_be_bytes());
        let record: Record = serde_json::from_value(json!({
            "id": "1", "start": end - length, "end": end, "node": format!("node-{}", self.number), "proto": "tcp",
            "direction": "out", "outcome": "established", "peer": {"kind": "external"},
            "owner": {"kind": "pod", "namespace": "shop", "name": format!("pod-{}-{pod}", self.number)},
            "local": format!("10.{}.{low}.{pod}:{}", 128 + high, 30_000 + nth % 30_000),
            "remote": format!("203.0.113.{}:443", nth % 200),
            "tx_bytes": 100 + nth % 977, "rx_bytes": nth * 7 % 50_000, "tx_packets": 5, "rx_packets": 4,
        })).unwrap();
        let outside = Endpoint::new(self.address().into(), Some(1024 + (nth * 7919 % 60_000) as u16));
        Record { id: FlowId(u64::from(hour) << 32 | u64::from(nth)), outside: Some(outside), ..record }
    }

    pub(crate) fn upload(self, host: &Host, server: SocketAddr, prefix: &str) {
        let (folder, began) = (tempfile::tempdir_in("/dev/shm").unwrap(), self.until - DAY * self.days);
        let mut writer =
            Writer::open(folder.path(), Limits { retention: DAY * 400, max_disk: 1 << 34 }, began).unwrap();
        writer.set_addresses(&[self.address().into()], &[]);
        for hour in (0..self.days * 24).filter(|hour| hour % 24 < self.busy_hours) {
            let change = |nth| {
                let record = self.connection(hour, nth);
                Change { last_seen: record.end.unwrap(), record, anchor: None }
            };
            writer.write(&[], &[], began + HOUR * hour).unwrap();
            writer
                .write(&Vec::from_iter((0..self.connections).map(change)), &[], began + HOUR * (hour + 1))
                .unwrap();
            while writer.compactor().step(&false.into()).unwrap() {}
        }
        let reader = writer.reader();
        writer.close(self.until).unwrap();
        on_the_bucket(host, server, prefix, async |bucket| {
            let mut uploader = Uploader::new(
                bucket,
                reader,
                folder.path(),
                &format!("node-{}", self.number),
                self.retention,
            );
            while uploader.update(self.until, true).await.unwrap().has_more {}
        });
    }
}

/// With an agent's rights.
pub(crate) fn on_the_bucket(
    host: &Host,
    server: SocketAddr,
    prefix: &str,
    work: impl AsyncFnOnce(Bucket) + Send,
) {
    let (url, variables) =
        (format!("s3://{}/{prefix}", S3::BUCKET).parse().unwrap(), S3::variables(server, S3::WRITER));
    let bucket =
        Bucket::with_settings(&url, &variables.each_ref().map(|(name, value)| (*name, value.as_str())))
            .unwrap();
    host.in_netns(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work(bucket))
    });
}

/// Stands before a server, counts what passes, and holds each request for a time.
pub(crate) struct Turnstile {
    pub address: SocketAddr,
    counts: Arc<[AtomicUsize; 2]>,
}

impl Turnstile {
    pub(crate) fn before(host: &Host, server: SocketAddr, delay: Duration) -> Self {
        host.in_netns(|| {
            let (listener, counts) =
                (TcpListener::bind((host.ipv4(), 0)).unwrap(), Arc::<[AtomicUsize; 2]>::default());
            let turnstile = Self { address: listener.local_addr().unwrap(), counts: counts.clone() };
            thread::spawn(move || {
                for near in listener.incoming().flatten() {
                    let far = TcpStream::connect(server).unwrap();
                    for (way, (mut from, mut to)) in
                        [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)]
                            .into_iter()
                            .enumerate()
                    {
                        let (counts, mut bytes) = (counts.clone(), vec![0; 1 << 16]);
                        to.set_nodelay(true).unwrap();
                        thread::spawn(move || {
                            while let Ok(length @ 1..) = from.read(&mut bytes) {
                                let is_a_request =
                                    way == 0 && bytes[..length].windows(11).any(|it| it == b" HTTP/1.1\r\n");
                                counts[way]
                                    .fetch_add(if way == 0 { is_a_request.into() } else { length }, SeqCst);
                                if is_a_request {
                                    thread::sleep(delay);
                                }
                                let _ = to.write_all(&bytes[..length]);
                            }
                            to.shutdown(std::net::Shutdown::Write)
                        });
                    }
                }
            });
            turnstile
        })
    }

    /// The requests, and the bytes of their responses, since the last call.
    pub(crate) fn take(&self) -> [usize; 2] {
        self.counts.each_ref().map(|count| count.swap(0, SeqCst))
    }
}
