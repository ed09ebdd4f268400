//! Internal to podwire: conntrack, sockets and namespaces.
