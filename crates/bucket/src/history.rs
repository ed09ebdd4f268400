//! One history in a bucket, opened for the store's own queries.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::try_join_all;
use podwire_export::{Failure, now};
use podwire_model::Window;
use podwire_store::{CopiedFile, Error, Files, Inventory, Reader};
use tokio::runtime::Handle;
use tokio::sync::Mutex;

use crate::blocks::SMALL;
use crate::{Bucket, Listed, manifest};

/// An agent that still runs may replace a file between our reading of its manifest and of that file.
const TRIES: usize = 3;

/// For one query. It touches nothing until it is asked.
pub struct History {
    bucket: Arc<Bucket>,
    listed: Listed,
    opened: Mutex<Option<(Reader, bool)>>,
}

struct Objects {
    bucket: Arc<Bucket>,
    listed: Listed,
    runtime: Handle,
    /// The files that may be gone by the time that the query gets to them.
    held: HashMap<String, Vec<u8>>,
}

impl History {
    pub fn new(bucket: Arc<Bucket>, listed: Listed) -> Self {
        Self { bucket, listed, opened: Mutex::default() }
    }

    /// With the `rows` of a window, or for its gaps alone. The reader blocks, and so must not be asked on the runtime's
    /// own threads. Later calls give the same one, which knows the damage that it has met.
    pub async fn reader(&self, rows: Option<Window>) -> Result<Reader, Failure> {
        let mut opened = self.opened.lock().await;
        if let Some((reader, _)) = opened.as_ref().filter(|(_, has_rows)| *has_rows || rows.is_none()) {
            return Ok(reader.clone());
        }
        let (name, mut tries) = (&self.listed.name, 1);
        let (inventory, held, is_at_rest) = loop {
            let inventory = self.inventory().await?;
            let passing = |window| inventory.passing_files(window).filter(|file| file.size <= SMALL);
            let fetch = |file: &CopiedFile| {
                let (key, size, file) = (name.file(file), file.size, file.name.clone());
                async move {
                    Ok::<_, Failure>(self.bucket.read(&key, size, 0..size).await?.map(|bytes| (file, bytes)))
                }
            };
            let fetches = Vec::from_iter(rows.into_iter().flat_map(passing).map(fetch));
            let held = try_join_all(fetches).await?;
            if held.iter().all(Option::is_some) || tries == TRIES {
                let is_at_rest = passing(Window::EVER).next().is_none();
                break (inventory, held.into_iter().flatten().collect(), is_at_rest);
            }
            tries += 1;
        };
        let objects = Objects {
            bucket: self.bucket.clone(),
            listed: self.listed.clone(),
            runtime: Handle::current(),
            held,
        };
        let reader = Reader::of_copy(self.bucket.name_of(&name.manifest()), inventory, Arc::new(objects));
        Ok(opened.insert((reader, rows.is_some() || is_at_rest)).0.clone())
    }

    async fn inventory(&self) -> Result<Inventory, Failure> {
        let Listed { name, until, .. } = &self.listed;
        let (key, fix) = (name.manifest(), "upgrade podwire if it is newer, or else put it back from a copy");
        let unreadable = |cause: &dyn std::fmt::Display| {
            Failure::new(format!("cannot read {}: {cause}", self.bucket.name_of(&key)), fix)
        };
        let bytes = self.bucket.get(&key).await?.ok_or_else(|| unreadable(&"it is gone"))?;
        let mut inventory: Inventory = manifest::decode(&bytes).map_err(|error| unreadable(&error))?;
        inventory.trim(Window { since: now() - name.retention, until: *until });
        Ok(inventory)
    }
}

impl Files for Objects {
    fn path(&self, file: &CopiedFile) -> PathBuf {
        self.bucket.name_of(&self.listed.name.file(file)).into()
    }

    fn read(&self, file: &CopiedFile, range: Range<u64>) -> Result<Vec<u8>, Error> {
        if let Some(bytes) =
            self.held.get(&file.name).and_then(|bytes| bytes.get(range.start as usize..range.end as usize))
        {
            return Ok(bytes.to_vec());
        }
        match self.runtime.block_on(self.bucket.read(&self.listed.name.file(file), file.size, range)) {
            Ok(Some(bytes)) => Ok(bytes),
            Ok(None) => {
                Err(Error::Damaged { path: self.path(file), cause: "it is missing or cut short".to_owned() })
            }
            Err(failure) => Err(Error::Elsewhere(failure.to_string())),
        }
    }
}
