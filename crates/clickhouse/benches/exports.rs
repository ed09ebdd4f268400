//! Each exporter draining a backlog into its real receiver, against the rate at which the store took it.
#![allow(clippy::unwrap_used, reason = "a benchmark that breaks must stop")]

#[allow(dead_code, reason = "the store's benchmark uses the rest")]
#[path = "../../store/benches/history/traffic.rs"]
mod traffic;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use podwire_clickhouse::{Archive, Inserter, Settings};
use podwire_export::{
    Exporters, HttpUrl, Ipfix, JsonLines, Metrics, Otlp, Rotation, Secret, SeriesLimits, Sink, Target, now,
};
use podwire_lab::{Receivers, wait_until};
use podwire_model::{Query, Question, Record, Scope, When, Window};
use podwire_store::{Limits, Reader, Start, Writer};

const TARGET: f64 = 50_000.0;
const A_SECOND: u64 = 100;
/// IPFIX would take minutes for them all.
const PACED_TIME: Duration = Duration::from_secs(20);

struct Bench {
    folder: PathBuf,
    writer: Writer,
    rows: u64,
    written_a_second: f64,
}

fn main() {
    let Some(receivers) = Receivers::find(&["chdb", "nfcapd", "rotel-agent"]) else { return };
    let connections = std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or(500_000);
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let (bench, example) = Bench::write(&path("history"), connections);
    println!("{} records, stored at {:.0} a second", bench.rows, bench.written_a_second);
    println!(
        "{:12} {:>10} {:>9} {:>12} {:>14}",
        "exporter", "a second", "x 50,000", "x the store", "own µs a record"
    );

    let rotation = Rotation { max_bytes: 100 << 20, kept: 1 };
    bench.drain("file", JsonLines::to_file(&path("out.jsonl"), rotation).unwrap());
    bench.drain("metrics", Metrics::new(SeriesLimits { max_pairs: 2000, expiry: Duration::from_secs(900) }));

    let port = unused_port().to_string();
    std::fs::create_dir(path("nfcapd")).unwrap();
    let flags =
        ["-b", "127.0.0.1", "-p", &port, "-B", "4000000", "-w", &path("nfcapd").display().to_string()]
            .map(str::to_owned);
    let mut collector = receivers.spawn(None, "nfcapd", &flags.each_ref().map(String::as_str));
    collector.wait_for_output("Startup");
    let Ok(Target::Ipfix(host)) = format!("ipfix://127.0.0.1:{port}").parse() else { return };
    bench.drain("ipfix", Ipfix::new(host, "n1"));
    collector.terminate();
    collector
        .stderr()
        .lines()
        .filter(|line| line.contains("Sequence Errors"))
        .for_each(|line| println!("  nfcapd: {line}"));

    let [http, grpc] = [unused_port(), unused_port()].map(|port| format!("127.0.0.1:{port}"));
    let flags =
        ["start", "--otlp-http-endpoint", &http, "--otlp-grpc-endpoint", &grpc, "--exporter", "blackhole"];
    let collector = receivers.spawn(None, "rotel-agent", &flags);
    wait_until("Rotel to listen", || TcpStream::connect(&http).is_ok());
    let Ok(Target::Otlp(url)) = format!("otlp+http://{http}").parse() else { return };
    bench.drain("otlp", Otlp::new(url, Secret::None, None).unwrap());
    drop(collector);

    let (_engine, port) =
        receivers.clickhouse(None, &path("clickhouse").display().to_string(), &["127.0.0.1", "0", ""]);
    let url = HttpUrl::of_clickhouse(&format!("http://127.0.0.1:{port}")).unwrap();
    let settings = Settings { url, password: Secret::None, ca: None };
    bench.drain(
        "clickhouse",
        Inserter::new(settings.clone(), Duration::from_secs(86_400), "n1", &path("history")).unwrap(),
    );
    ["flows", "hourly"]
        .iter()
        .for_each(|table| drop(sql(port, &format!("OPTIMIZE TABLE podwire.{table} FINAL"))));
    let sizes = "SELECT table, sum(rows), round(sum(bytes_on_disk) / sum(rows), 1) FROM system.parts
                 WHERE active AND table IN ('flows', 'hourly') GROUP BY table ORDER BY table";
    println!("\ntable, rows and bytes a row in ClickHouse:\n{}", sql(port, sizes));
    queries(&Archive::new(settings).unwrap(), &Reader::new(path("history")), &example);
}

impl Bench {
    /// With one of its masqueraded connections.
    fn write(folder: &Path, connections: u64) -> (Self, Record) {
        let (seconds, mut traffic) = (connections / A_SECOND, traffic::Traffic::new());
        let began = now() - Duration::from_secs(seconds + 60);
        let limits = Limits { retention: Duration::from_secs(14 * 86_400), max_disk: 8 << 30 };
        let (mut writer, mut took, mut example) =
            (Writer::open(folder, limits, began).unwrap(), Duration::ZERO, None);
        writer.set_addresses(&[traffic::NODE], &[]);
        for second in 0..seconds + 60 {
            let time = began + Duration::from_secs(second);
            let made: Vec<_> =
                (0..A_SECOND).filter(|_| second < seconds).map(|_| traffic.short(time)).collect();
            example =
                example.or(made.into_iter().find(|record| second >= seconds / 2 && record.outside.is_some()));
            let (changes, start) = (traffic.take_due(time), Instant::now());
            writer.write(&changes, &[], time).unwrap();
            took += start.elapsed();
        }
        let (mut tail, mut rows) = (writer.tail(Start::Oldest).unwrap(), 0);
        loop {
            let portion = tail.read(10_000, None).unwrap();
            rows += portion.rows.len() as u64;
            if portion.complete_until.is_some() {
                break;
            }
        }
        (
            Self {
                folder: folder.to_owned(),
                writer,
                rows,
                written_a_second: rows as f64 / took.as_secs_f64(),
            },
            example.unwrap(),
        )
    }

    fn drain<S: Sink>(&self, name: &str, sink: S) {
        let (start, cpu) = (Instant::now(), cpu_time());
        let mut exporters = Exporters::new(&self.folder, Some(Duration::from_secs(1)));
        exporters.spawn(name, FromTheStart(sink), &self.writer).unwrap();
        while let status = exporters.statuses().get().remove(0)
            && status.records < self.rows
            && (name != "ipfix" || start.elapsed() < PACED_TIME)
        {
            assert_eq!((status.failures, status.refused), (0, 0), "{status:?}");
            std::thread::sleep(Duration::from_millis(10));
        }
        let rows = exporters.statuses().get()[0].records;
        let (rate, cpu) = (rows as f64 / start.elapsed().as_secs_f64(), cpu_time() - cpu);
        let micros = cpu.as_secs_f64() * 1e6 / rows as f64;
        println!(
            "{name:12} {rate:10.0} {:9.1} {:12.2} {micros:14.1}",
            rate / TARGET,
            rate / self.written_a_second
        );
        exporters.finish();
    }
}

struct FromTheStart<S>(S);

impl<S: Sink> Sink for FromTheStart<S> {
    const MAX_ROWS: usize = S::MAX_ROWS;
    const BACKFILLS: bool = true;

    async fn send(
        &mut self,
        delivery: &podwire_export::Delivery,
    ) -> Result<Option<podwire_export::Refusal>, podwire_export::Failure> {
        self.0.send(delivery).await
    }
}

fn queries(archive: &Archive, reader: &Reader, example: &Record) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let when = When::new(example.start, When::DEFAULT_WITHIN);
    let question = Question { address: example.outside, peer: None, proto: None, when: Some(when) };
    let window = Window { since: now() - Duration::from_secs(86_400), until: now() };
    let query = Query { group_by: "namespace".parse().ok(), ..Query::new(window) };
    let go_on = &mut || ControlFlow::Continue(());
    let median = |work: &mut dyn FnMut()| {
        let mut times = [(); 5].map(|()| {
            let start = Instant::now();
            work();
            start.elapsed()
        });
        times.sort();
        times[2]
    };
    let ours = median(&mut || {
        drop(runtime.block_on(archive.whois(&question, when, None, &Scope::EVERYTHING)).unwrap())
    });
    println!(
        "whois: {ours:.0?}; from the folder {:.0?}",
        median(&mut || drop(reader.whois(&question, &Scope::EVERYTHING, go_on).unwrap()))
    );
    let ours = median(&mut || drop(runtime.block_on(archive.totals(&query)).unwrap()));
    println!(
        "all of it by namespace: {ours:.0?}; from the folder {:.0?}",
        median(&mut || drop(reader.totals(&query, go_on).unwrap()))
    );
}

fn sql(port: u16, query: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    write!(stream, "POST / HTTP/1.0\r\nContent-Length: {}\r\n\r\n{query}", query.len()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    response.split_once("\r\n\r\n").unwrap().1.to_owned()
}

fn unused_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Of this process, without the receivers.
fn cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap()
}
