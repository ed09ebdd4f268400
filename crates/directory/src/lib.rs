//! Internal to podwire: who held an address or a cgroup at a time.
