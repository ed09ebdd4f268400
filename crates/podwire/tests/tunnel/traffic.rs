//! What happens to bytes. How long things take is checked on the core's virtual clock, and in the benchmark.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::sync_channel;
use std::time::Duration;

use bytes::BytesMut;
use podwire_lab::{full, patience, wait_until};

use crate::client::{MODES, Mode, Packet, Tunnel};
use crate::rig::{Rig, Server, with_rig};

pub(crate) fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

pub(crate) fn read_all(mut from: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.read_to_end(&mut bytes).map(|_| bytes)
}

/// Writes until nothing more is taken.
pub(crate) fn fill(tunnel: &mut Tunnel) -> io::Error {
    let brief = Some(Duration::from_millis(500));
    tunnel.socket.set_write_timeout(brief).and(tunnel.socket.set_read_timeout(brief)).unwrap();
    (0..4096).find_map(|_| tunnel.write_all(&[0; 64 << 10]).err()).unwrap()
}

/// The client may close without reading the greeting, which on a bare socket would reset the connection.
pub(crate) fn check_uploads(rig: &Rig, server: &Server, greeting: &'static [u8]) {
    let (sender, uploads) = sync_channel(1);
    let sink = rig.destination(move |mut stream| {
        let _ = stream.write_all(greeting);
        sender.send(read_all(stream)).map_err(io::Error::other)
    });
    for size in [1, 70_000, 3 << 20].repeat(if full() { 5 } else { 2 }) {
        let (mut tunnel, bytes) = (server.dial(&sink), noise(size));
        tunnel.write_all(&bytes).unwrap();
        tunnel.close();
        let arrived = uploads.recv_timeout(patience()).unwrap().unwrap();
        assert!(arrived == bytes, "{} of {size} bytes arrived", arrived.len());
    }
}

#[test]
fn a_stalled_client_or_destination_holds_up_nothing_else() {
    with_rig(|rig| {
        let (echo, source) = (rig.echo(), rig.source());
        let deaf = rig.destination(|stream| stream.peek(&mut [0]).map(|_| std::thread::sleep(patience())));
        for mode in MODES {
            let server = rig.server(mode, "");
            let agent = rig.agent(&server, "");
            let mut neighbour = server.dial(&echo);
            neighbour.echo(&noise(100_000));
            let before = server.resident_kib() + agent.resident_kib();
            let (mut download, mut upload) = (server.dial(&source), server.dial(&deaf));
            assert_eq!(fill(&mut upload).kind(), ErrorKind::WouldBlock);
            for _ in 0..20 {
                neighbour.echo(b"ping");
                server.dial(&echo).echo(&noise(50_000));
            }
            let grown = (server.resident_kib() + agent.resident_kib()).saturating_sub(before);
            assert!(grown < 20 << 10, "{grown} KiB");
            download.read_exact(&mut vec![0; 20 << 20]).unwrap();
        }
    });
}

/// With the `h2` crate as the client, and all tunnels on one connection, as newer API servers have them.
#[test]
fn thousands_of_keystrokes_wait_behind_a_stalled_reader_and_the_connection_lives() {
    with_rig(|rig| {
        let server = rig.server(Mode::Grpc, "");
        let (_agent, echo) = (rig.agent(&server, ""), rig.echo());
        let (open, gate) = sync_channel::<()>(0);
        let gate = Arc::new(std::sync::Mutex::new(gate));
        let late = rig.destination(move |stream| {
            let _ = gate.lock().unwrap().recv();
            io::copy(&mut (&stream).take(u64::MAX), &mut &stream).map(drop)
        });
        let test = async {
            let socket = tokio::net::UnixStream::connect(&server.socket).await.unwrap();
            let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
            tokio::spawn(connection);
            let mut dial = async |address: &str| {
                let request = http::Request::post("http://localhost/ProxyService/Proxy");
                let request = request.header("content-type", "application/grpc").body(()).unwrap();
                let (response, mut sender) = client.send_request(request, false).unwrap();
                sender.send_data(Packet::dial(address).to_message().into(), false).unwrap();
                let mut body = response.await.unwrap().into_body();
                let answer = Packet::take_from(&mut body.data().await.unwrap().unwrap().into()).unwrap();
                (answer.dialled.unwrap().id, sender, body)
            };
            let expect = async |body: &mut h2::RecvStream, count: usize| {
                let (mut stream, mut data) = (BytesMut::new(), Vec::new());
                while data.len() < count {
                    let more = body.data().await.unwrap().unwrap();
                    body.flow_control().release_capacity(more.len()).unwrap();
                    stream.extend_from_slice(&more);
                    data.extend(
                        std::iter::from_fn(|| Packet::take_from(&mut stream))
                            .flat_map(|it| it.data.unwrap().bytes),
                    );
                }
                data
            };
            let ((id, mut stalled, mut stalled_body), bytes) = (dial(&late).await, noise(4 << 20));
            let (bulk, keystrokes) = bytes.split_at(bytes.len() - 10_000);
            for piece in bulk.chunks(1 << 20).chain(keystrokes.chunks(1)) {
                stalled.send_data(Packet::data(id, piece).to_message().into(), false).unwrap();
            }
            let (id, mut neighbour, mut body) = dial(&echo).await;
            for _ in 0..200 {
                neighbour.send_data(Packet::data(id, b"ping").to_message().into(), false).unwrap();
                assert_eq!(expect(&mut body, 4).await, b"ping");
            }
            drop(open);
            assert!(expect(&mut stalled_body, bytes.len()).await == bytes);
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { tokio::time::timeout(patience(), test).await.unwrap() });
    });
}

#[test]
fn a_client_that_writes_and_closes_at_once_loses_nothing() {
    with_rig(|rig| {
        for mode in MODES {
            let server = rig.server(mode, "");
            let agent = rig.agent(&server, "");
            let before = server.descriptors() + agent.descriptors();
            check_uploads(rig, &server, b"hello");
            wait_until("every socket to be closed", || server.descriptors() + agent.descriptors() <= before);
        }
    });
}

#[test]
fn a_client_that_half_closes_gets_its_answer() {
    with_rig(|rig| {
        let server = rig.server(Mode::Connect, "");
        let _agent = rig.agent(&server, "");
        let mirror = rig.destination(|stream| (&stream).write_all(&read_all(&stream)?));
        for (size, waits_for_reply) in [(2 << 20, true), (1000, false), (0, false)] {
            let (asked, bytes) = (server.ask(&mirror), noise(size));
            let mut tunnel = if waits_for_reply { asked.answer().unwrap() } else { asked };
            tunnel.write_all(&bytes).unwrap();
            tunnel.socket.shutdown(Shutdown::Write).unwrap();
            assert!(
                read_all(if waits_for_reply { tunnel } else { tunnel.answer().unwrap() }).unwrap() == bytes
            );
        }
    });
}

#[test]
fn a_destination_that_speaks_first_comes_after_the_reply_and_whole() {
    with_rig(|rig| {
        let banner = rig.destination(|mut stream| stream.write_all(&noise(200_000)));
        for mode in MODES {
            let server = rig.server(mode, "");
            let _agent = rig.agent(&server, "");
            let asked: Vec<_> = (0..30).map(|_| server.ask(&banner)).collect();
            assert!(
                asked.into_iter().all(|tunnel| read_all(tunnel.answer().unwrap()).unwrap() == noise(200_000))
            );
        }
    });
}

#[test]
fn a_death_in_mid_stream_is_an_error_at_the_other_end() {
    with_rig(|rig| {
        let mut server = rig.server(Mode::Grpc, "");
        let agent = rig.agent(&server, "");
        let mut download = server.dial(&rig.source());
        download.read_exact(&mut [0; 100_000]).unwrap();
        drop(agent);
        assert!(read_all(download).unwrap_err().to_string().starts_with("the link to the agent was lost"));

        server.wait_for_metric("ready_backend_connections", 0);
        let (_agent, (sender, uploads)) = (rig.agent(&server, ""), sync_channel(1));
        let mut upload =
            server.dial(&rig.destination(move |it| sender.send(read_all(it)).map_err(io::Error::other)));
        upload.write_all(b"half of it").unwrap();
        server.signal(podwire_lab::Signal::KILL);
        assert_eq!(uploads.recv_timeout(patience()).unwrap().unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn black_holes_and_abandoned_dials_harm_nobody_and_leave_nothing() {
    with_rig(|rig| {
        let (echo, hole) = (rig.echo(), rig.black_hole());
        for mode in MODES {
            let server = rig.server(mode, "");
            let agent = rig.agent(&server, "");
            let descriptors = server.descriptors() + agent.descriptors();
            let lost: Vec<_> = (0..500).map(|_| server.ask(&hole)).collect();
            let abandon = |count| {
                for _ in 0..count / 250 {
                    let batch: Vec<_> = (0..250).map(|_| server.ask(&hole)).collect();
                    server.dial(&echo).echo(b"ping");
                    drop(batch);
                }
                server.resident_kib() + agent.resident_kib()
            };
            let (warm, after) = (abandon(500), abandon(if full() { 10_000 } else { 1000 }));
            assert!(after < warm + 2048, "from {warm} KiB to {after}");
            for tunnel in lost {
                let refusal = tunnel.answer().err().unwrap();
                assert!(
                    refusal.ends_with(": i/o timeout") && (mode == Mode::Grpc || refusal.contains(" 504 "))
                );
            }
            for gauge in ["pending_backend_dials", "established_connections", "http_connections"] {
                server.wait_for_metric(gauge, 0);
            }
            server.wait_for_metric("grpc_connections{service_method=\"Proxy\"}", 0);
            agent.wait_for_metric("open_endpoint_connections", 0);
            wait_until("every socket to be closed", || {
                server.descriptors() + agent.descriptors() <= descriptors
            });
            assert!(agent.metric("endpoint_dial_failure_total{reason=\"timeout\"}") == 500.0);
        }
    });
}

#[test]
fn two_hundred_downloads_get_even_shares_beside_an_echo() {
    with_rig(|rig| {
        let server = rig.server(Mode::Connect, "");
        let (_agent, source) = (rig.agent(&server, ""), rig.source());
        let mut terminal = server.dial(&rig.echo());
        let tunnels: Vec<_> = (0..200).map(|_| server.ask(&source)).collect();
        let counts: Vec<_> = tunnels.iter().map(|_| AtomicUsize::new(0)).collect();
        let shares = || counts.iter().map(|count| count.load(Ordering::Relaxed)).collect::<Vec<_>>();
        let total = || shares().iter().sum::<usize>();
        std::thread::scope(|scope| {
            for (tunnel, count) in tunnels.into_iter().zip(&counts) {
                scope.spawn(move || {
                    let (mut tunnel, mut buffer) = (tunnel.answer().unwrap(), vec![0; 256 << 10]);
                    while total() < 400 << 20 {
                        count.fetch_add(tunnel.read(&mut buffer).unwrap(), Ordering::Relaxed);
                    }
                });
            }
            let echoes =
                std::iter::repeat_with(|| terminal.echo(b"k")).take_while(|()| total() < 400 << 20).count();
            // A round of all downloads is 13 MB, so waiting one's turn would allow 30.
            assert!(echoes > 50, "{echoes}");
        });
        assert!(shares().into_iter().all(|share| share > total() / 200 / 3), "{:?}", shares());
    });
}
