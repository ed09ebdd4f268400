//! Internal to podwire: the eBPF programs and their loader.
