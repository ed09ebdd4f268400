//! A history in object storage.
