//! A server with a fault at each of its ports.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

/// Resets each connection once it has read a request.
pub(crate) const RESETS: u16 = 7302;
/// Accepts nothing.
pub(crate) const FULL: u16 = 7303;
/// Echoes a request, and takes [`PAUSE`] over one that has more than a byte.
pub(crate) const PONDERS: u16 = 7304;
/// Echoes one request, and resets the connection two seconds later.
pub(crate) const TIRES: u16 = 7320;
pub(crate) const PAUSE: Duration = Duration::from_millis(300);

pub(crate) fn faulty_server(_: &[String]) {
    let [resets, full, ponders, tires] =
        [RESETS, FULL, PONDERS, TIRES].map(|port| TcpListener::bind(("0.0.0.0", port)).unwrap());
    rustix::net::listen(&full, 0).unwrap();
    let serve = |listener: TcpListener, answer: fn(&TcpStream, &[u8])| {
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut request = [0; 64];
                let length = stream.read(&mut request).unwrap_or(0);
                answer(&stream, &request[..length]);
            }
        });
    };
    serve(resets, |stream, _| rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO)).unwrap());
    serve(ponders, |mut stream, request| {
        std::thread::sleep(if request.len() > 1 { PAUSE } else { Duration::ZERO });
        let _ = stream.write_all(request);
    });
    serve(tires, |mut stream, request| {
        let _ = stream.write_all(request);
        std::thread::sleep(Duration::from_secs(2));
        rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO)).unwrap();
    });
    println!("ready");
    std::io::stdin().lines().for_each(drop);
}
