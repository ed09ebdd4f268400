//! A hub and scripted agents, over real TLS links on loopback.
#![cfg(test)]

mod absences;
mod agent;
mod credentials;
mod flows;
mod guards;
mod limits;
mod links;
mod pki;
mod renewal;
mod rig;
mod scope;
mod whois;
