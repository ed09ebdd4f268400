//! Test hosts for podwire: namespaces, cgroups and containerd. Never shipped.
