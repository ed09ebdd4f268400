//! One tunnel against plain TCP, over a round trip of 50 ms.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use podwire_lab::LongPath;

use crate::client::MODES;
use crate::destination::{self, choose, transfer};
use crate::measure::Sample;
use crate::rig::{Maker, Rig};

/// Timed from the first byte, so the growth of the windows counts.
const BYTES: usize = 192 << 20;

pub(crate) fn run(rig: &Rig) {
    let (near, far) = (rig.lab.node().start(), rig.lab.node().start());
    let _path = LongPath::between(rig.lab, [&near, &far], Duration::from_millis(50));
    let _destination = destination::start(&far);
    for (way, is_download) in [("down", true), ("up", false)] {
        let rounds = [(); 3].map(|()| {
            let plain =
                speed(near.in_netns(|| TcpStream::connect(far.v4(destination::PORT))).unwrap(), is_download);
            let [connect, grpc] = MODES.map(|mode| {
                let server = rig.server_on(&near, Maker::Podwire, mode, "");
                let _agent = rig.agent_on(
                    &far,
                    Maker::Podwire,
                    &server,
                    &format!("--proxy-server-host={}", near.ipv4()),
                );
                speed(server.dial(destination::ADDRESS), is_download)
            });
            [plain, connect, grpc]
        });
        let [plain, connect, grpc] =
            [0, 1, 2].map(|index| Sample::of(rounds.map(|round| round[index])).median());
        println!(
            "  Mbit/s {way}: plain TCP {plain:.0}, CONNECT {connect:.0} ({:.2}), gRPC {grpc:.0} ({:.2})",
            connect / plain,
            grpc / plain
        );
    }
}

fn speed(mut stream: impl Read + Write, is_download: bool) -> f64 {
    let began = Instant::now();
    choose(&mut stream, is_download);
    transfer(&mut stream, is_download, BYTES);
    BYTES as f64 * 8e-6 / began.elapsed().as_secs_f64()
}
