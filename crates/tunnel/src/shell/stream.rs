//! One socket, and what epoll has said of it. That saves the system calls that would only find nothing to do.

use std::io::{self, ErrorKind, IoSlice, Read, Write};

use mio::event::Event;

use crate::net::would_block;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Tcp,
    Unix,
}

pub(super) struct Stream {
    pub(super) socket: socket2::Socket,
    pub(super) family: Family,
    pub(super) is_readable: bool,
    pub(super) is_writable: bool,
    /// Its end is there to be read, perhaps after some bytes.
    is_ending: bool,
    pub(super) has_ended: bool,
    pub(super) has_left: bool,
    pub(super) has_error: bool,
}

impl Stream {
    pub(super) fn new(socket: socket2::Socket, family: Family, is_connected: bool) -> Self {
        Self {
            socket,
            family,
            is_readable: is_connected,
            is_writable: is_connected,
            is_ending: false,
            has_ended: false,
            has_left: false,
            has_error: false,
        }
    }

    pub(super) fn note(&mut self, event: &Event) {
        self.has_error |= event.is_error();
        self.has_left |= event.is_write_closed();
        self.is_ending |= event.is_read_closed() || event.is_error();
        self.is_readable |= event.is_readable() || self.is_ending;
        self.is_writable |= event.is_writable() || self.has_left;
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.is_readable {
            return Err(ErrorKind::WouldBlock.into());
        }
        let outcome = match self.socket.read(buffer) {
            // There it only means that the peer closed with something unread. All that it wrote has come.
            Err(error) if self.family == Family::Unix && error.kind() == ErrorKind::ConnectionReset => Ok(0),
            outcome => outcome,
        };
        match &outcome {
            Err(error) if would_block(error) => self.is_readable = false,
            Ok(0) | Err(_) => self.has_ended = true,
            Ok(count) => self.is_readable = *count == buffer.len() || self.is_ending,
        }
        outcome
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, bytes: &[IoSlice<'_>]) -> io::Result<usize> {
        if !self.is_writable {
            return Err(ErrorKind::WouldBlock.into());
        }
        let outcome = match bytes {
            [only] => self.socket.send(only),
            _ => self.socket.send_vectored(bytes),
        };
        match &outcome {
            Err(error) if would_block(error) => self.is_writable = false,
            Err(_) => (self.is_readable, self.is_ending, self.has_left) = (true, true, true),
            Ok(_) => {}
        }
        outcome
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
