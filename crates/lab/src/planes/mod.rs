//! Imitations of data planes that cannot be had. `docs/platforms.md` says what each does and leaves out.

pub(crate) mod ambient;
mod aws;
mod cilium;

pub use ambient::AmbientMesh;
pub use aws::{Eni, Vpc};
pub use cilium::{Attach, Cilium, CiliumBuilder, SnatMaps, SocketBalancer};
