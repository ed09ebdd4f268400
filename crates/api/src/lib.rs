//! Internal to podwire: the HTTP API and its client.
