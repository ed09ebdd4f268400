//! Reads objects in blocks, and keeps the latest. A request costs more than the bytes of a few columns do.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use bytes::Bytes;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use parking_lot::Mutex;
use podwire_export::Failure;

use crate::Bucket;

const BLOCK: u64 = 256 << 10;
/// An object up to this size is one block.
pub(crate) const SMALL: u64 = 1 << 20;
const KEPT_BYTES: usize = 48 << 20;

type Key = (Path, u64);

#[derive(Default)]
pub(crate) struct Blocks(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    blocks: HashMap<Key, Bytes>,
    order: VecDeque<Key>,
    bytes: usize,
}

impl Bucket {
    /// `None` if the object is missing, or shorter than `size`.
    pub(crate) async fn read(
        &self,
        key: &Path,
        size: u64,
        range: Range<u64>,
    ) -> Result<Option<Vec<u8>>, Failure> {
        let block = if size <= SMALL { SMALL } else { BLOCK };
        let (mut bytes, mut at) = (Vec::new(), range.start);
        while at < range.end {
            let start = at / block * block;
            let known = self.blocks.0.lock().blocks.get(&(key.clone(), start)).cloned();
            let got = match known {
                Some(known) => known,
                None => {
                    let wanted = start..range.end.next_multiple_of(block).min(size);
                    let got = match self.store.get_range(key, wanted.clone()).await {
                        Ok(got) if got.len() as u64 == wanted.end - start => got,
                        Ok(_) | Err(object_store::Error::NotFound { .. }) => return Ok(None),
                        Err(error) => return Err(self.failure("read", key, &error)),
                    };
                    let mut kept = self.blocks.0.lock();
                    for (nth, part) in (0..).zip(got.chunks(block as usize)) {
                        kept.add((key.clone(), start + nth * block), got.slice_ref(part));
                    }
                    got
                }
            };
            let end = range.end.min(start + got.len() as u64);
            let Some(part) =
                got.get((at - start) as usize..(end - start) as usize).filter(|part| !part.is_empty())
            else {
                return Ok(None);
            };
            bytes.extend_from_slice(part);
            at = end;
        }
        Ok(Some(bytes))
    }
}

impl Kept {
    fn add(&mut self, key: Key, block: Bytes) {
        if self.blocks.contains_key(&key) {
            return;
        }
        self.bytes += block.len();
        self.blocks.insert(key.clone(), block);
        self.order.push_back(key);
        while self.bytes > KEPT_BYTES
            && let Some(oldest) = self.order.pop_front()
        {
            self.bytes -= self.blocks.remove(&oldest).map_or(0, |block| block.len());
        }
    }
}
