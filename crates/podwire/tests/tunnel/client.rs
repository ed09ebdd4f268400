//! A blocking client for both front ends. It shares no code with the product, and works with Konnectivity too.
#![allow(dead_code, reason = "the tests and the benchmark each use a part")]

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use prost::Message;

const FRAME: usize = 16 << 10;
const WINDOW: u32 = 1 << 20;
/// As much as kube-apiserver's copies write at once.
const PACKET: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Connect,
    Grpc,
}

pub(crate) const MODES: [Mode; 2] = [Mode::Connect, Mode::Grpc];

#[derive(Message)]
pub(crate) struct Packet {
    #[prost(int32, tag = "1")]
    pub(crate) kind: i32,
    #[prost(message, tag = "2")]
    dial: Option<Dial>,
    #[prost(message, tag = "3")]
    pub(crate) dialled: Option<Outcome>,
    #[prost(message, tag = "4")]
    pub(crate) data: Option<Data>,
    #[prost(message, tag = "5")]
    close: Option<Data>,
    #[prost(message, tag = "6")]
    closed: Option<Outcome>,
}

#[derive(Message)]
struct Dial {
    #[prost(string, tag = "1")]
    protocol: String,
    #[prost(string, tag = "2")]
    address: String,
    #[prost(int64, tag = "3")]
    random: i64,
}

#[derive(Message)]
pub(crate) struct Outcome {
    #[prost(string, tag = "1")]
    error: String,
    #[prost(int64, tag = "2")]
    pub(crate) id: i64,
}

#[derive(Message)]
pub(crate) struct Data {
    #[prost(int64, tag = "1")]
    id: i64,
    #[prost(bytes = "bytes", tag = "3")]
    pub(crate) bytes: bytes::Bytes,
}

impl Packet {
    pub(crate) fn dial(address: &str) -> Self {
        let dial = Dial { protocol: "tcp".into(), address: address.into(), random: fastrand::i64(1..) };
        Self { dial: Some(dial), ..Self::default() }
    }

    pub(crate) fn data(id: i64, bytes: &[u8]) -> Self {
        Self { kind: 4, data: Some(Data { id, bytes: bytes.to_vec().into() }), ..Self::default() }
    }

    pub(crate) fn to_message(&self) -> Vec<u8> {
        [&[0][..], &(self.encoded_len() as u32).to_be_bytes(), &self.encode_to_vec()].concat()
    }

    /// Takes the first message out of `stream`, if it is whole.
    pub(crate) fn take_from(stream: &mut bytes::BytesMut) -> Option<Self> {
        let length = 5 + u32::from_be_bytes(stream.get(1..5)?.try_into().unwrap()) as usize;
        (stream.len() >= length).then(|| Self::decode(stream.split_to(length).freeze().slice(5..)).unwrap())
    }
}

/// A tunnel. Dropping it closes the connection at once.
pub(crate) struct Tunnel {
    pub(crate) socket: UnixStream,
    call: Option<Box<Call>>,
}

struct Call {
    id: i64,
    reader: BufReader<UnixStream>,
    /// Of the connection and of the stream.
    windows: [i64; 2],
    initial_window: i64,
    unacknowledged: u32,
    received: bytes::BytesMut,
    unread: bytes::Bytes,
    end: Option<String>,
}

impl Tunnel {
    /// With no handshake.
    pub(crate) fn plain(path: &str) -> Self {
        let socket = UnixStream::connect(path).unwrap();
        socket.set_read_timeout(Some(podwire_lab::patience())).unwrap();
        socket.set_write_timeout(Some(podwire_lab::patience())).unwrap();
        Self { socket, call: None }
    }

    /// Sends the request, and does not wait.
    pub(crate) fn ask(path: &str, mode: Mode, address: &str) -> Self {
        let mut tunnel = Self::plain(path);
        if mode == Mode::Connect {
            tunnel
                .write_all(format!("CONNECT {address} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n").as_bytes())
                .unwrap();
            return tunnel;
        }
        let authority = path.replace('/', "%2F");
        let fields = [
            [":method", "POST"],
            [":scheme", "http"],
            [":path", "/ProxyService/Proxy"],
            [":authority", &authority],
            ["content-type", "application/grpc"],
            ["te", "trailers"],
        ];
        let text = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        let block = fields.map(|[name, value]| [vec![0], text(name), text(value)].concat()).concat();
        let dial = Packet::dial(address).to_message();
        let opening = [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
            frame(4, 0, 0, &[&[0, 4][..], &WINDOW.to_be_bytes()].concat()),
            frame(8, 0, 0, &WINDOW.to_be_bytes()),
            frame(1, 4, 1, &block),
            frame(0, 0, 1, &dial),
        ];
        tunnel.write_all(&opening.concat()).unwrap();
        tunnel.call = Some(Box::new(Call {
            id: 0,
            reader: BufReader::with_capacity(128 << 10, tunnel.socket.try_clone().unwrap()),
            windows: [65_535 - dial.len() as i64; 2],
            initial_window: 65_535,
            unacknowledged: 0,
            received: Default::default(),
            unread: Default::default(),
            end: None,
        }));
        tunnel
    }

    /// The error is a CONNECT's whole reply, or a DIAL_RSP's text.
    pub(crate) fn answer(mut self) -> Result<Self, String> {
        if let Some(call) = &mut self.call {
            let Outcome { error, id } = call.packet().unwrap().dialled.unwrap();
            call.id = id;
            return if error.is_empty() { Ok(self) } else { Err(error) };
        }
        let mut reply = vec![0; 39];
        self.read_exact(&mut reply).unwrap();
        if reply == b"HTTP/1.1 200 Connection Established\r\n\r\n" {
            return Ok(self);
        }
        let _ = self.read_to_end(&mut reply);
        Err(String::from_utf8_lossy(&reply).into_owned())
    }

    /// Keeps the tunnel open with one descriptor and no buffer.
    pub(crate) fn park(self) -> UnixStream {
        self.socket
    }

    /// As kube-apiserver does it.
    pub(crate) fn close(mut self) {
        if let Some(call) = self.call.as_mut().filter(|call| call.end.is_none()) {
            let close = Some(Data { id: call.id, ..Data::default() });
            let _ = call.send(&Packet { kind: 2, close, ..Packet::default() });
            let _ = io::copy(&mut self, &mut io::sink());
        }
    }

    pub(crate) fn echo(&mut self, bytes: &[u8]) {
        let mut back = vec![0; bytes.len()];
        self.write_all(bytes).unwrap();
        self.read_exact(&mut back).unwrap();
        assert!(back == bytes);
    }
}

impl Read for Tunnel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(call) = &mut self.call else { return self.socket.read(buffer) };
        while call.unread.is_empty() && call.end.is_none() {
            let packet = call.packet()?;
            call.unread = packet.data.unwrap_or_default().bytes;
            call.end = packet.closed.map(|closed| closed.error);
        }
        if let Some(error) = call.end.as_ref().filter(|error| !error.is_empty()) {
            return Err(io::Error::other(error.clone()));
        }
        (&call.unread.split_to(buffer.len().min(call.unread.len()))[..]).read(buffer)
    }
}

impl Write for Tunnel {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(call) = &mut self.call else { return self.socket.write(bytes) };
        let bytes = &bytes[..bytes.len().min(PACKET)];
        call.send(&Packet::data(call.id, bytes)).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Call {
    fn send(&mut self, packet: &Packet) -> io::Result<()> {
        let message = packet.to_message();
        let mut rest = &message[..];
        while !rest.is_empty() {
            while self.windows.iter().any(|window| *window <= 0) {
                self.read_frame()?;
            }
            let length = rest.len().min(self.windows[0].min(self.windows[1]) as usize);
            let frames: Vec<_> =
                rest.split_off(..length).unwrap().chunks(FRAME).map(|it| frame(0, 0, 1, it)).collect();
            self.windows = self.windows.map(|window| window - length as i64);
            self.reader.get_ref().write_all(&frames.concat())?;
        }
        Ok(())
    }

    fn packet(&mut self) -> io::Result<Packet> {
        loop {
            if self.unacknowledged > WINDOW / 4 {
                let more = std::mem::take(&mut self.unacknowledged).to_be_bytes();
                let _ =
                    self.reader.get_ref().write_all(&[frame(8, 0, 0, &more), frame(8, 0, 1, &more)].concat());
            }
            match Packet::take_from(&mut self.received) {
                Some(packet) => return Ok(packet),
                None => self.read_frame()?,
            }
        }
    }

    fn read_frame(&mut self) -> io::Result<()> {
        let mut head = [0; 9];
        self.reader.read_exact(&mut head)?;
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        self.reader.read_exact(&mut payload)?;
        let number = |bytes: &[u8]| i64::from(u32::from_be_bytes(bytes.try_into().unwrap()));
        match (head[3], head[4] & 1) {
            (0, _) => {
                self.unacknowledged += payload.len() as u32;
                self.received.extend_from_slice(&payload);
            }
            (1, 1) | (3, _) => return Err(io::Error::other("the stream has ended")),
            (4, 0) => {
                for size in payload.chunks(6).filter(|it| it[..2] == [0, 4]).map(|it| number(&it[2..])) {
                    self.windows[1] += size - std::mem::replace(&mut self.initial_window, size);
                }
                let _ = self.reader.get_ref().write_all(&frame(4, 1, 0, &[]));
            }
            (6, 0) => _ = self.reader.get_ref().write_all(&frame(6, 1, 0, &payload)),
            (8, _) => self.windows[usize::from(head[8])] += number(&payload),
            _ => {}
        }
        Ok(())
    }
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}
