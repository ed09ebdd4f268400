//! The DNS answers that sockets have received.

use std::time::Duration;

use aya::Ebpf;
use aya::maps::{MapData, MapError, RingBuf};
use podwire_model::sockets::DnsPiece;
use zerocopy::FromBytes;

use crate::Error;
use crate::layout::RawDnsPiece;

/// More than the ring holds, so that one call ends however quickly it fills.
const MAX_PIECES: usize = 4096;

pub(crate) struct DnsRing(RingBuf<MapData>);

impl DnsRing {
    pub(crate) fn take(programs: &mut Ebpf) -> Result<Self, Error> {
        let ring = programs.take_map("dns_answers").ok_or(MapError::KeyNotFound).and_then(TryInto::try_into);
        ring.map(Self).map_err(|error| Error::new("map the eBPF ring of DNS answers", &error))
    }

    pub(crate) fn drain(&mut self, mut each: impl FnMut(DnsPiece<'_>)) {
        for _ in 0..MAX_PIECES {
            let Some(item) = self.0.next() else { return };
            let Ok((head, rest)) = RawDnsPiece::read_from_prefix(&item) else { continue };
            each(DnsPiece {
                cookie: head.cookie,
                cgroup: head.cgroup,
                at: Duration::from_nanos(head.at_ns),
                sequence: (head.is_stream != 0).then_some(head.seq),
                payload: rest.get(..head.length.into()).unwrap_or_default(),
            });
        }
    }
}
