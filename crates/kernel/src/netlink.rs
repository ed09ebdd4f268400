//! A blocking netlink socket, and the framing of its messages. Nothing is allocated for a message.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const REQUEST: u16 = 1;
const ACK: u16 = 4;
const DUMP_INTERRUPTED: u16 = 0x10;
const DUMP: u16 = 0x300;
pub(crate) const EXCLUSIVE: u16 = 0x200;
pub const CREATE: u16 = 0x400;
pub const APPEND: u16 = 0x800;
const NESTED: u16 = 0x8000;
const ATTRIBUTE_TYPE: u16 = 0x3fff;
pub(crate) const AF_INET: u8 = 2;
pub(crate) const AF_INET6: u8 = 10;

/// The kernel puts at most 32 KiB in one datagram, unless a single object is larger.
const DATAGRAM: usize = 32 << 10;
/// The kernel answers within the call that asks, so this passes only if something is badly wrong.
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a dump is repeated while changes keep interrupting it.
const DUMP_PATIENCE: Duration = Duration::from_secs(5);
const DUMP_PAUSE: Duration = Duration::from_millis(2);

pub struct Netlink {
    socket: OwnedFd,
    sequence: u32,
    buffer: Box<[u8]>,
}

pub(crate) struct Message<'a> {
    pub kind: u16,
    pub payload: &'a [u8],
    flags: u16,
    sequence: u32,
}

impl Netlink {
    /// Opens a socket in the calling thread's network namespace, joined to the `groups` bit mask.
    pub fn open(protocol: Option<Protocol>, groups: u32) -> io::Result<Self> {
        let socket =
            net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        // A connected socket accepts messages from the kernel alone.
        net::connect(&socket, &SocketAddrNetlink::new(0, 0))?;
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(REPLY_TIMEOUT))?;
        Ok(Self { socket, sequence: 0, buffer: vec![0; DATAGRAM].into() })
    }

    /// Passes the machine's limit where the caller is privileged enough.
    pub(crate) fn set_receive_buffer(&self, bytes: usize) -> io::Result<()> {
        sockopt::set_socket_recv_buffer_size_force(&self.socket, bytes)
            .or_else(|_| sockopt::set_socket_recv_buffer_size(&self.socket, bytes))?;
        Ok(())
    }

    /// Sends a request that has one reply.
    pub fn get(&mut self, kind: u16, payload: &[u8], reply: impl FnMut(&[u8])) -> io::Result<()> {
        self.exchange(kind, REQUEST, payload, reply)
    }

    /// Sends a request that has a reply for each object, and gathers what `decode` makes of them.
    ///
    /// A change in the middle can hide objects that it did not touch, so the dump is then begun again.
    pub fn dump<Found: IntoIterator>(
        &mut self,
        kind: u16,
        payload: &[u8],
        decode: impl FnMut(&[u8]) -> Found,
    ) -> io::Result<Vec<Found::Item>> {
        self.dump_within(DUMP_PATIENCE, kind, payload, decode)
    }

    fn dump_within<Found: IntoIterator>(
        &mut self,
        patience: Duration,
        kind: u16,
        payload: &[u8],
        mut decode: impl FnMut(&[u8]) -> Found,
    ) -> io::Result<Vec<Found::Item>> {
        let began = Instant::now();
        loop {
            let mut found = Vec::new();
            match self.exchange(kind, REQUEST | DUMP, payload, |reply| found.extend(decode(reply))) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted && began.elapsed() < patience => {
                    std::thread::sleep(DUMP_PAUSE);
                }
                other => return other.map(|()| found),
            }
        }
    }

    /// Sends a request that changes something, and waits for its acknowledgement.
    pub fn change(&mut self, kind: u16, flags: u16, payload: &[u8]) -> io::Result<()> {
        self.exchange(kind, REQUEST | ACK | flags, payload, |_| {})
    }

    /// Sends messages made by [`frame`] in one datagram. The kernel works through them within the call, and
    /// answers only those that fail.
    pub fn send_all(&mut self, datagram: &[u8]) -> io::Result<()> {
        if datagram.len() > DATAGRAM {
            sockopt::set_socket_send_buffer_size_force(&self.socket, datagram.len() + DATAGRAM)?;
        }
        retry_on_intr(|| net::send(&self.socket, datagram, SendFlags::empty()))?;
        let mut first = Ok(());
        loop {
            match self.notifications() {
                Ok(None) => return first,
                Ok(Some(replies)) => {
                    first = replies.filter(|each| each.kind == ERROR).map(status).fold(first, Result::and);
                }
                Err(Errno::NOBUFS) => first = first.and(Err(Errno::NOBUFS.into())),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    pub(crate) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// The next datagram of notifications, if one is waiting.
    pub(crate) fn notifications(&mut self) -> Result<Option<impl Iterator<Item = Message<'_>>>, Errno> {
        match self.receive(RecvFlags::DONTWAIT) {
            Ok(datagram) => Ok(Some(messages(datagram))),
            Err(Errno::AGAIN) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    fn exchange(
        &mut self,
        kind: u16,
        flags: u16,
        payload: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.sequence = self.sequence.wrapping_add(1);
        let sequence = self.sequence;
        let request = frame(kind, flags, sequence, payload);
        retry_on_intr(|| net::send(&self.socket, &request, SendFlags::empty()))?;
        let mut is_interrupted = false;
        loop {
            if flags & DUMP == DUMP {
                self.make_room()?;
            }
            // Replies to a request that was given up are passed over.
            for message in
                messages(self.receive(RecvFlags::empty())?).filter(|each| each.sequence == sequence)
            {
                is_interrupted |= message.flags & DUMP_INTERRUPTED != 0;
                if message.kind == ERROR || message.kind == DONE {
                    status(message)?;
                    let cause = "it kept changing while it was listed; try again";
                    return if is_interrupted {
                        Err(io::Error::new(io::ErrorKind::Interrupted, cause))
                    } else {
                        Ok(())
                    };
                }
                each(message.payload);
                if flags & DUMP == 0 {
                    return Ok(());
                }
            }
        }
    }

    /// Waits for the next datagram, and fits the buffer to it.
    fn make_room(&mut self) -> Result<(), Errno> {
        let peek = RecvFlags::PEEK | RecvFlags::TRUNC;
        let (_, length) = retry_on_intr(|| net::recv(&self.socket, &mut self.buffer[..0], peek))?;
        if length > self.buffer.len() {
            self.buffer = vec![0; length].into();
        }
        Ok(())
    }

    fn receive(&mut self, flags: RecvFlags) -> Result<&[u8], Errno> {
        let flags = flags | RecvFlags::TRUNC;
        let (_, length) = retry_on_intr(|| net::recv(&self.socket, &mut self.buffer[..], flags))?;
        self.buffer.get(..length).ok_or(Errno::MSGSIZE)
    }
}

pub fn frame(kind: u16, flags: u16, sequence: u32, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(HEADER + payload.len()).unwrap_or(u32::MAX);
    let flags = flags | REQUEST;
    [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &sequence.to_ne_bytes(),
        &[0; 4],
        payload,
    ]
    .concat()
}

fn status(message: Message<'_>) -> io::Result<()> {
    match field(message.payload, 0).map_or(0, i32::from_ne_bytes) {
        0.. => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.saturating_neg())),
    }
}

pub(crate) fn messages(mut rest: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let length = u32::from_ne_bytes(field(rest, 0)?) as usize;
        let message = Message {
            kind: u16::from_ne_bytes(field(rest, 4)?),
            flags: u16::from_ne_bytes(field(rest, 6)?),
            sequence: u32::from_ne_bytes(field(rest, 8)?),
            payload: rest.get(HEADER..length)?,
        };
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// The type and value of each attribute that follows a fixed header of `skip` bytes.
pub fn attributes(bytes: &[u8], skip: usize) -> impl Iterator<Item = (u16, &[u8])> {
    let mut rest = bytes.get(skip..).unwrap_or_default();
    std::iter::from_fn(move || {
        let length = usize::from(u16::from_ne_bytes(field(rest, 0)?));
        let attribute = (u16::from_ne_bytes(field(rest, 2)?) & ATTRIBUTE_TYPE, rest.get(4..length)?);
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(attribute)
    })
}

/// The value of one attribute inside a nested one.
pub fn attribute(nest: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(nest, 0).find_map(|(kind, value)| (kind == wanted).then_some(value))
}

pub fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

pub(crate) fn family(ip: IpAddr) -> u8 {
    if ip.is_ipv4() { AF_INET } else { AF_INET6 }
}

pub fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// The text before the first NUL.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}

pub fn put_text(request: &mut Vec<u8>, kind: u16, text: &str) {
    put(request, kind, &[text.as_bytes(), &[0]].concat());
}

pub fn put(request: &mut Vec<u8>, kind: u16, value: &[u8]) {
    put_with(request, kind, |request| request.extend_from_slice(value));
}

pub fn put_nested(request: &mut Vec<u8>, kind: u16, contents: impl FnOnce(&mut Vec<u8>)) {
    put_with(request, kind | NESTED, contents);
}

pub(crate) fn put_with(request: &mut Vec<u8>, kind: u16, contents: impl FnOnce(&mut Vec<u8>)) {
    let start = request.len();
    request.extend_from_slice(&[0, 0]);
    request.extend_from_slice(&kind.to_ne_bytes());
    contents(request);
    let length = u16::try_from(request.len() - start).unwrap_or(u16::MAX);
    request[start..start + 2].copy_from_slice(&length.to_ne_bytes());
    request.resize(request.len().next_multiple_of(4), 0);
}

#[cfg(test)]
pub(crate) mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn a_length_that_is_too_short_or_too_long_ends_the_list() {
        let mut bytes = Vec::new();
        put(&mut bytes, 7, b"abcde");
        for bad_length in [0_u16, 3, 200] {
            let damaged = [&bytes[..], &bad_length.to_ne_bytes(), &[1, 0, 9, 9, 9, 9]].concat();
            assert_eq!(attributes(&damaged, 0).collect::<Vec<_>>(), [(7, &b"abcde"[..])]);
        }
        assert_eq!(messages(&[0; 64]).count(), 0);
        assert_eq!(messages(&[0xff; 64]).count(), 0);
    }

    /// A socket at which these datagrams wait, and the end that must stay open.
    pub(crate) fn answered_with(datagrams: &[Vec<u8>]) -> (Netlink, UnixDatagram) {
        let (ours, kernel) = UnixDatagram::pair().unwrap();
        ours.set_read_timeout(Some(REPLY_TIMEOUT)).unwrap();
        for datagram in datagrams {
            kernel.send(datagram).unwrap();
        }
        (Netlink { socket: ours.into(), sequence: 0, buffer: vec![0; DATAGRAM].into() }, kernel)
    }

    #[test]
    fn a_dump_is_repeated_whichever_message_says_that_it_was_interrupted() {
        let done = |flags, sequence| frame(DONE, flags, sequence, &[0; 4]);
        let (mut netlink, _kernel) = answered_with(&[
            frame(20, DUMP_INTERRUPTED, 1, b"torn"),
            done(0, 1),
            [frame(20, 0, 2, b"torn"), done(DUMP_INTERRUPTED, 2)].concat(),
            [frame(20, 0, 3, b"this"), frame(20, 0, 3, b"that"), done(0, 3)].concat(),
        ]);
        assert_eq!(netlink.dump(22, &[], |reply| Some(text(reply))).unwrap(), ["this", "that"]);
    }

    pub(crate) fn not_found(sequence: u32) -> Vec<u8> {
        frame(ERROR, 0, sequence, &(-libc::ENOENT).to_ne_bytes())
    }

    #[test]
    fn a_dump_that_is_still_interrupted_when_its_time_is_up_is_an_error() {
        let (mut netlink, _kernel) =
            answered_with(&[frame(DONE, DUMP_INTERRUPTED, 1, &[0; 4]), frame(DONE, 0, 2, &[0; 4])]);
        let error = netlink.dump_within(Duration::ZERO, 22, &[], |reply| Some(text(reply))).unwrap_err();
        assert_eq!(error.to_string(), "it kept changing while it was listed; try again");
    }

    #[test]
    fn a_large_object_is_dumped_whole_and_is_otherwise_an_error() {
        let large = |sequence| frame(20, 0, sequence, &vec![1; DATAGRAM]);
        let (mut netlink, _kernel) = answered_with(&[large(1), large(2), frame(DONE, 0, 2, &[0; 4])]);
        assert_eq!(netlink.get(22, &[], |_| {}).unwrap_err().raw_os_error(), Some(libc::EMSGSIZE));
        assert_eq!(netlink.dump(22, &[], |reply| Some(reply.len())).unwrap(), [DATAGRAM]);
    }
}
