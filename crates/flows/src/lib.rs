//! Internal to podwire: counts, NAT and owners joined into records.
