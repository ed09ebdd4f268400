//! Internal to podwire: flow records on disk, and the queries over them.
