//! What lies past the limits on requests and settings.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use podwire_lab::{Certificate, patience};

use crate::client::Mode;
use crate::crowd::{Crowd, NAME};
use crate::rig::{PODWIRE, with_rig};

fn status(mut stream: impl Read + Write, request: &str) -> String {
    let mut start = [0; 12];
    // The server may close before it has read everything.
    let _ = stream.write_all(request.as_bytes());
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start[9..]).into()
}

#[test]
fn a_head_that_is_too_long_or_has_too_many_fields_is_refused() {
    with_rig(|rig| {
        let server = rig.server(Mode::Connect, "");
        let many = format!("CONNECT {} HTTP/1.1\r\n{}\r\n", rig.echo(), "a: b\r\n".repeat(101));
        assert_eq!(status(UnixStream::connect(&server.socket).unwrap(), &many), "431");
        let long = format!("GET /metrics HTTP/1.1\r\na: {}\r\n\r\n", "x".repeat(50_000));
        for port in [server.health_port, server.admin_port] {
            assert_eq!(status(TcpStream::connect(("127.0.0.1", port)).unwrap(), &long), "431");
        }
    });
}

#[test]
fn a_setting_past_its_limit_is_refused() {
    with_rig(|rig| {
        let hosts: Vec<_> = (1..=65).map(|number| format!("127.0.0.{number}")).collect();
        std::fs::write(rig.file("token"), "x".repeat(33 << 10)).unwrap();
        for (flag, limit) in [
            (format!("--proxy-server-host={}", hosts.join(",")), "1 to 64 hosts"),
            (format!("--agent-id={}", "x".repeat(1025)), "up to 1024"),
            (format!("--service-account-token-path={}", rig.file("token")), "larger than 32KiB"),
        ] {
            let mut agent =
                rig.lab.outside().spawn(PODWIRE, &["tunnel", "agent", "--ca-cert", &rig.ca, &flag]);
            agent.wait_for_output(limit);
        }
    });
}

#[test]
fn a_handshake_too_many_takes_the_place_of_a_silent_client() {
    with_rig(|rig| {
        let (port, ca, Certificate { cert, key }) = (rig.port(), &rig.ca, &rig.for_server);
        let front = format!(
            "--uds-name= --server-port={port} --server-cert={cert} --server-key={key} --server-ca-cert={ca}"
        );
        let _server = rig.server(Mode::Connect, &front);
        let connect = || TcpStream::connect(("127.0.0.1", port)).unwrap();
        let silent: Vec<_> = (0..4096).map(|_| connect()).collect();
        let mut late = connect();
        late.set_read_timeout(Some(patience())).unwrap();
        // This is no TLS, so it gets an alert as soon as it has its turn.
        late.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        late.read_exact(&mut [0]).unwrap();
        let is_closed = |client: &TcpStream| {
            client.set_nonblocking(true).unwrap();
            matches!(client.peek(&mut [0]), Ok(0))
        };
        assert!(is_closed(&silent[0]) && !is_closed(&silent[4095]));
    });
}

#[test]
fn only_so_many_addresses_of_a_destination_are_dialled() {
    with_rig(|rig| {
        let (crowd, server) = (Crowd::on(rig.lab, rig.lab.outside()), rig.server(Mode::Connect, ""));
        let (ca, Certificate { cert, key }) = (&rig.ca, &rig.for_client);
        let port = format!("--proxy-server-port={}", server.agent_port);
        let _agent = crowd.podwire(&[
            "tunnel",
            "agent",
            &port,
            "--allowed-ranges=127.0.1.0/24",
            "--ca-cert",
            ca,
            "--agent-cert",
            cert,
            "--agent-key",
            key,
        ]);
        server.wait_for_metric("ready_backend_connections", 1);
        server.refusal(&format!("{NAME}:81"));
        assert_eq!(crowd.dialled(81), 16);
    });
}
