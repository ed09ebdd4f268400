//! The binary's client commands, against the real server with a scripted backend.
#![cfg(test)]

mod agent;
mod complaints;
mod errors;
mod flows;
mod folder;
mod history;
mod many;
mod page;
mod pinned;
mod replies;
mod terminal;
