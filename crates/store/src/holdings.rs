//! The node's own addresses and its public ones, with their lifetimes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use podwire_model::{PublicAddress, Tenure, Timestamp, Window};
use rusqlite::{Connection as Db, Result, Row};

use crate::error::malformed;

/// An address, and for a public one the node's own that it leads to.
pub(crate) type Holding = (IpAddr, Option<IpAddr>);

/// An address of the node, from one time to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Held {
    pub address: IpAddr,
    /// For a public address, the node's own that it leads to.
    pub inside: Option<IpAddr>,
    pub since: Timestamp,
    pub until: Option<Timestamp>,
}

/// What the node holds at one time, and since when.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Holdings(BTreeMap<Holding, Timestamp>);

/// A mapping counts only while the node has the address that it leads to: every node may be given the same list.
pub(crate) fn listed(own: &[IpAddr], public: &[PublicAddress]) -> BTreeSet<Holding> {
    let public = public.iter().map(|pair| (pair.outside.to_canonical(), Some(pair.inside.to_canonical())));
    let own: BTreeSet<Holding> = own.iter().map(|ip| (ip.to_canonical(), None)).collect();
    let public = public.filter(|(_, inside)| inside.is_some_and(|inside| own.contains(&(inside, None))));
    own.iter().copied().chain(public).collect()
}

impl Holdings {
    /// Those that a slice has not seen given up.
    pub(crate) fn load(db: &Db) -> Result<Self> {
        let mut select = db.prepare("SELECT address, inside, since FROM holdings WHERE until IS NULL")?;
        let rows = select.query_map([], |row| Ok((holding(row)?, Timestamp::from_millis(row.get(2)?))))?;
        rows.collect::<Result<_>>().map(Self)
    }

    /// What is held at `now`, if that differs. A clock stepped back takes the beginnings with it.
    pub(crate) fn changed(&self, wanted: Option<&BTreeSet<Holding>>, now: Timestamp) -> Option<Self> {
        let held = |holding: &Holding| (*holding, self.0.get(holding).map_or(now, |since| now.min(*since)));
        match wanted {
            Some(wanted) => Some(Self(wanted.iter().map(held).collect())).filter(|next| next != self),
            None => {
                self.0.values().any(|since| *since > now).then(|| Self(self.0.keys().map(held).collect()))
            }
        }
    }

    /// Makes these the slice's current ones.
    pub(crate) fn store(&self, db: &Db, now: Timestamp) -> Result<()> {
        let texts = |(address, inside): &Holding| (address.to_string(), inside.map(|ip| ip.to_string()));
        let before = Self::load(db)?;
        let mut update = db.prepare(
            "UPDATE holdings SET since = ?3, until = ?4 WHERE address = ?1 AND inside IS ?2 AND until IS NULL",
        )?;
        for (holding, since) in before.0.iter().filter(|(holding, since)| self.0.get(holding) != Some(since))
        {
            let ((address, inside), still) = (texts(holding), self.0.get(holding));
            let until = still.is_none().then_some(now.millis());
            update.execute((address, inside, still.unwrap_or(since).millis(), until))?;
        }
        let mut insert = db.prepare("INSERT INTO holdings VALUES (?, ?, ?, NULL)")?;
        for (holding, since) in self.0.iter().filter(|(holding, _)| !before.0.contains_key(holding)) {
            let (address, inside) = texts(holding);
            insert.execute((address, inside, since.millis()))?;
        }
        Ok(())
    }
}

/// When a slice says that `address` was held, and what it led to. `end` is the slice's own.
pub(crate) fn tenures(db: &Db, address: IpAddr, end: Timestamp) -> Result<Vec<Tenure>> {
    let mut select =
        db.prepare("SELECT address, inside, since, ifnull(until, ?) FROM holdings WHERE address = ?")?;
    let rows = select.query_map((end.millis(), address.to_string()), |row| {
        let [since, until] = [row.get(2)?, row.get(3)?].map(Timestamp::from_millis);
        Ok(Tenure { window: Window::through(since.min(until), since.max(until)), inside: holding(row)?.1 })
    })?;
    rows.collect()
}

/// Every address of a slice, with its lifetime.
pub(crate) fn all(db: &Db) -> Result<Vec<Held>> {
    let mut select = db.prepare("SELECT address, inside, since, until FROM holdings")?;
    let rows = select.query_map([], |row| {
        let ((address, inside), until) = (holding(row)?, row.get::<_, Option<i64>>(3)?);
        let (since, until) = (Timestamp::from_millis(row.get(2)?), until.map(Timestamp::from_millis));
        Ok(Held { address, inside, since, until })
    })?;
    rows.collect()
}

fn holding(row: &Row) -> Result<Holding> {
    let ip = |text: String| text.parse().map_err(|_| malformed("address of the node"));
    Ok((ip(row.get(0)?)?, row.get::<_, Option<String>>(1)?.map(ip).transpose()?))
}
