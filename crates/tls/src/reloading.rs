//! A value that follows its files.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Error, Pem};

/// Contents are compared, since a mounted Secret changes by a swap of links, which keeps no times.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What `N` files hold. While they are unusable, as in the middle of a rotation, the last good value stays.
pub struct Reloading<T, const N: usize> {
    paths: [PathBuf; N],
    parse: fn(&[Pem; N]) -> Result<T, Error>,
    state: Mutex<State<T, N>>,
}

struct State<T, const N: usize> {
    value: Arc<T>,
    seen: Result<[Pem; N], Error>,
    checked: Instant,
}

impl<T, const N: usize> Reloading<T, N> {
    pub fn new(paths: [PathBuf; N], parse: fn(&[Pem; N]) -> Result<T, Error>) -> Result<Self, Error> {
        let seen = read(&paths)?;
        let state = State { value: Arc::new(parse(&seen)?), seen: Ok(seen), checked: Instant::now() };
        Ok(Self { paths, parse, state: Mutex::new(state) })
    }

    pub fn get(&self) -> Arc<T> {
        let mut state = self.state.lock();
        if state.checked.elapsed() >= CHECK_INTERVAL {
            let found = read(&self.paths);
            if found != state.seen {
                match found.as_ref().map_err(Clone::clone).and_then(self.parse) {
                    Ok(value) => {
                        tracing::info!(files = ?self.paths, "reloaded");
                        state.value = Arc::new(value);
                    }
                    Err(error) => tracing::warn!("{error}; the earlier one stays in use"),
                }
            }
            (state.seen, state.checked) = (found, Instant::now());
        }
        state.value.clone()
    }
}

impl<T, const N: usize> fmt::Debug for Reloading<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reloading").field(&self.paths).finish()
    }
}

fn read<const N: usize>(paths: &[PathBuf; N]) -> Result<[Pem; N], Error> {
    let mut all = std::array::from_fn(|_| Pem::new("", &[]));
    for (pem, path) in all.iter_mut().zip(paths) {
        *pem = Pem::read(path)?;
    }
    Ok(all)
}
