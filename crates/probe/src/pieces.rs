//! The DNS answers that sockets have received, and their TLS hellos.

use std::time::Duration;

use aya::Ebpf;
use aya::maps::{MapData, MapError, RingBuf};
use podwire_model::sockets::Piece;
use zerocopy::FromBytes;

use crate::Error;
use crate::layout::RawPiece;

/// More than a ring holds, so that one call ends however quickly it fills.
const MAX_PIECES: usize = 4096;

pub(crate) struct Rings {
    dns: RingBuf<MapData>,
    hellos: RingBuf<MapData>,
}

impl Rings {
    pub(crate) fn take(programs: &mut Ebpf) -> Result<Self, Error> {
        Ok(Self { dns: ring(programs, "dns_answers")?, hellos: ring(programs, "hellos")? })
    }

    pub(crate) fn drain(&mut self, mut each: impl FnMut(Piece<'_>)) {
        for (ring, is_hello) in [(&mut self.dns, false), (&mut self.hellos, true)] {
            for _ in 0..MAX_PIECES {
                let Some(item) = ring.next() else { break };
                let Ok((head, rest)) = RawPiece::read_from_prefix(&item) else { continue };
                each(Piece {
                    cookie: head.cookie,
                    cgroup: head.cgroup,
                    at: Duration::from_nanos(head.at_ns),
                    sequence: (head.is_stream != 0).then_some(head.seq),
                    is_hello,
                    payload: rest.get(..head.length.into()).unwrap_or_default(),
                });
            }
        }
    }
}

pub(crate) fn ring(programs: &mut Ebpf, name: &str) -> Result<RingBuf<MapData>, Error> {
    let ring = programs.take_map(name).ok_or(MapError::KeyNotFound).and_then(TryInto::try_into);
    ring.map_err(|error| Error::new(format!("map the eBPF ring {name}"), &error))
}
