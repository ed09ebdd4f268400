//! A copy of a history, here in memory.

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use podwire_model::{Change, Counts, FlowId, Gap, Record, Timestamp};
use podwire_store::{CopiedFile, Error, Files, Inventory, Reader};

use crate::fixture::*;

#[derive(Clone, Default)]
pub(crate) struct Copy {
    inventory: Inventory,
    files: HashMap<String, Vec<u8>>,
}

impl Copy {
    /// False if it is of another history.
    pub(crate) fn update(&mut self, reader: &Reader, is_last: bool) -> bool {
        loop {
            let Some(update) = reader.update_copy(&self.inventory, Timestamp::MIN, is_last).unwrap() else {
                return false;
            };
            self.files.extend(update.files.into_iter().map(|(file, bytes)| (file.name, bytes.into())));
            self.inventory = serde_json::from_slice(&serde_json::to_vec(&update.inventory).unwrap()).unwrap();
            self.files.retain(|name, _| self.inventory.files().any(|file| file.name == *name));
            if !update.has_more {
                return true;
            }
        }
    }

    pub(crate) fn reader(&self) -> Reader {
        Reader::of_copy("the copy", self.inventory.clone(), Arc::new(self.clone()))
    }
}

impl Files for Copy {
    fn path(&self, file: &CopiedFile) -> PathBuf {
        file.name.clone().into()
    }

    fn read(&self, file: &CopiedFile, range: Range<u64>) -> Result<Vec<u8>, Error> {
        Ok(self.files[&file.name][range.start as usize..range.end as usize].to_vec())
    }
}

fn brief(second: i64) -> Change {
    let (id, counts) = (FlowId(second as u64), Some(Counts { tx_bytes: 100, ..Counts::default() }));
    Change {
        record: Record { id, start: at(second), end: Some(at(second)), counts, ..Record::blank() },
        last_seen: at(second),
        anchor: None,
    }
}

#[test]
fn small_pieces_are_merged_as_they_come_and_all_of_them_at_the_end() {
    let ((history, mut writer), mut copy) = (History::started(), Copy::default());
    for second in 1..=100 {
        writer.write(&[brief(second)], &[], at(second)).unwrap();
        copy.update(&history.reader, false);
        assert!(copy.files.len() <= 4, "{:?}", copy.files.keys());
    }
    let last = copy.reader().gaps(window(1, 200)).unwrap();
    assert!(
        matches!(&last[..], [gap] if gap.from == at(98) && gap.reason.ends_with("has not reached the bucket")),
        "{last:?}"
    );
    writer.close(at(101)).unwrap();
    copy.update(&history.reader, true);
    assert_eq!((copy.files.len(), flows(&copy.reader(), ALL_TIME).len()), (1, 100));
    assert_eq!(
        copy.reader().gaps(window(1, 200)).unwrap(),
        [Gap { from: at(101), to: at(200), reason: "agent stopped".into() }]
    );
}

#[test]
fn a_copy_outlasts_an_emptied_folder_and_refuses_another() {
    let ((history, mut writer), mut copy) = (History::started(), Copy::default());
    writer.write(&[brief(1000)], &[], at(1000)).unwrap();
    copy.update(&history.reader, false);
    std::fs::remove_dir_all(&history.dir).unwrap();
    writer.write(&[brief(1010)], &[], at(1010)).unwrap();
    assert!(copy.update(&history.reader, false));
    assert_eq!(
        (flows(&copy.reader(), ALL_TIME).len(), copy.reader().gaps(window(1, 500)).unwrap()),
        (2, vec![])
    );
    assert!(!copy.update(&History::started().0.reader, false));
}

#[test]
fn a_damaged_file_of_a_copy_is_a_gap() {
    let ((history, mut writer), mut copy) = (History::started(), Copy::default());
    writer.write(&[brief(5)], &[], at(5)).unwrap();
    copy.update(&history.reader, true);
    copy.files.values_mut().for_each(|bytes| bytes[20] ^= 1);
    let reader = copy.reader();
    assert_eq!(flows(&reader, ALL_TIME), []);
    assert!(reader.gaps(window(5, 6)).unwrap().iter().any(|gap| gap.reason == Gap::DAMAGED));
}
