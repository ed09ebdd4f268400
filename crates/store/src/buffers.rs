//! Lets a query use one row group's buffers again for the next.
//!
//! The allocator gives blocks of their size back to the kernel, and faulting them in again took a third of a scan.

use std::cell::RefCell;

/// Smaller ones come back from the allocator at no cost.
const SMALLEST: usize = 8192;
/// Of each type. A row group has fewer columns.
const MAX_KEPT: usize = 32;

#[derive(Default)]
pub(crate) struct Spares(Vec<Vec<i64>>, Vec<Vec<u32>>, Vec<Vec<i16>>);

thread_local!(static SPARES: RefCell<Option<Spares>> = const { RefCell::new(None) });

/// While this lives, its thread keeps the buffers that are given back.
pub(crate) struct Reuse(());

impl Reuse {
    pub(crate) fn begin() -> Self {
        SPARES.set(Some(Spares::default()));
        Self(())
    }
}

impl Drop for Reuse {
    fn drop(&mut self) {
        SPARES.set(None);
    }
}

pub(crate) trait Item: Sized {
    fn of(spares: &mut Spares) -> &mut Vec<Vec<Self>>;
}

macro_rules! items {
    ($($type:ty: $field:tt),+) => {$(
        impl Item for $type {
            fn of(spares: &mut Spares) -> &mut Vec<Vec<Self>> {
                &mut spares.$field
            }
        }
    )+};
}

items!(i64: 0, u32: 1, i16: 2);

/// An empty one.
pub(crate) fn take<T: Item>(room: usize) -> Vec<T> {
    let spare = SPARES.with_borrow_mut(|spares| T::of(spares.as_mut().filter(|_| room >= SMALLEST)?).pop());
    let mut buffer = spare.unwrap_or_default();
    buffer.reserve_exact(room);
    buffer
}

pub(crate) fn give_back<T: Item>(mut buffer: Vec<T>) {
    buffer.clear();
    // Nothing is kept by a thread that is ending.
    let _ = SPARES.try_with(|spares| {
        let mut spares = spares.borrow_mut();
        let kept =
            spares.as_mut().map(T::of).filter(|kept| kept.len() < MAX_KEPT && buffer.capacity() >= SMALLEST);
        kept.into_iter().for_each(|kept| kept.push(std::mem::take(&mut buffer)));
    });
}
