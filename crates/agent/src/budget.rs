//! How the agent's memory is spent. Only its tables grow with traffic, so they are sized to fit.

/// For the code, the buffers, a round's rows, the DNS names and a slice that is being packed.
const FIXED: u64 = 96 << 20;
/// An open connection with its conntrack entry, their indexes, the store's copy, and its places in the queues.
const CONNECTION: u64 = 2560;

/// The most open connections that `max_memory` bytes hold.
pub fn connections_within(max_memory: u64) -> usize {
    usize::try_from(max_memory.saturating_sub(FIXED) / CONNECTION).unwrap_or(usize::MAX)
}
