//! The batch calls on maps, which aya lacks: one system call for thousands of rows.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};

use aya::maps::MapData;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const LOOKUP_BATCH: libc::c_int = 24;
const LOOKUP_AND_DELETE_BATCH: libc::c_int = 25;
const UPDATE_BATCH: libc::c_int = 26;

/// Elements in one call: few enough for the buffers to stay in the cache.
const CHUNK: u32 = 1024;

/// The kernel's `bpf_attr.batch`.
#[derive(Default)]
#[repr(C)]
struct Request {
    in_batch: u64,
    out_batch: u64,
    keys: u64,
    values: u64,
    count: u32,
    map_fd: u32,
    elem_flags: u64,
    flags: u64,
}

/// A map whose keys and values have been checked to be the size of `K` and `V`.
pub(crate) struct BatchMap<K, V> {
    map: MapData,
    types: PhantomData<(K, V)>,
}

impl<K: FromBytes + IntoBytes + Clone, V: FromBytes + IntoBytes + Immutable + Clone> BatchMap<K, V> {
    pub(crate) fn new(map: MapData) -> io::Result<Self> {
        let info = map.info().map_err(io::Error::other)?;
        if (info.key_size() as usize, info.value_size() as usize) != (size_of::<K>(), size_of::<V>()) {
            return Err(io::Error::other("its layout is not the one that the loader expects"));
        }
        Ok(Self { map, types: PhantomData })
    }

    /// Visits and deletes every element of a hash that nothing else is writing to.
    pub(crate) fn drain_hash(&self, mut each: impl FnMut(&V)) -> io::Result<()> {
        let (mut keys, mut values) = (zeroed::<K>(CHUNK), zeroed::<V>(CHUNK));
        let mut position = None;
        loop {
            let (count, next) = self.call(LOOKUP_AND_DELETE_BATCH, position, &mut keys, &mut values)?;
            values.iter().take(count).for_each(&mut each);
            position = next;
            if position.is_none() {
                return Ok(());
            }
        }
    }

    /// Returns how many elements were handled, and the position to go on from unless that was all.
    /// Arrays and plain hashes both keep their position in a `u32`.
    #[expect(unsafe_code, reason = "the system call has no safe wrapper")]
    fn call(
        &self,
        command: libc::c_int,
        position: Option<u32>,
        keys: &mut [K],
        values: &mut [V],
    ) -> io::Result<(usize, Option<u32>)> {
        let mut next = 0_u32;
        let mut request = Request {
            in_batch: position.as_ref().map_or(0, |position| std::ptr::from_ref(position) as u64),
            out_batch: (&raw mut next) as u64,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            count: u32::try_from(keys.len().min(values.len())).unwrap_or(u32::MAX),
            map_fd: self.map.fd().as_fd().as_raw_fd().cast_unsigned(),
            ..Request::default()
        };
        // SAFETY: the kernel touches at most `count` keys and values, whose sizes `new` has checked and
        // for which any bytes are valid, and the two positions. All of them outlive the call.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut request, size_of::<Request>()) };
        match (result, io::Error::last_os_error()) {
            (0, _) => Ok((request.count as usize, Some(next))),
            (_, error) if error.raw_os_error() == Some(libc::ENOENT) => Ok((request.count as usize, None)),
            (_, error) => Err(error),
        }
    }
}

impl<V: FromBytes + IntoBytes + Immutable + Clone> BatchMap<u32, V> {
    /// Visits and zeroes `count` elements of an array from `first` on.
    pub(crate) fn drain_array(&self, first: u32, count: u32, mut each: impl FnMut(&V)) -> io::Result<()> {
        let end = first + count;
        let (mut keys, mut values) = (zeroed::<u32>(count.min(CHUNK)), zeroed::<V>(count.min(CHUNK)));
        for start in (first..end).step_by(CHUNK as usize) {
            keys.truncate((end - start) as usize);
            // A position is the index that was read last.
            let (read, _) = self.call(LOOKUP_BATCH, start.checked_sub(1), &mut keys, &mut values)?;
            values.iter().take(read).for_each(&mut each);
            values.as_mut_slice().zero();
            self.call(UPDATE_BATCH, None, &mut keys, &mut values)?;
        }
        Ok(())
    }
}

fn zeroed<T: FromZeros + Clone>(count: u32) -> Vec<T> {
    vec![T::new_zeroed(); count as usize]
}
