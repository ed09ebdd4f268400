//! Imitations of data planes that cannot be had. `docs/platforms.md` says what each does and leaves out.

mod cilium;

pub use cilium::{Attach, Cilium, CiliumBuilder, SnatMaps, SocketBalancer};
