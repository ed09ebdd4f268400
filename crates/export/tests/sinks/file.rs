use std::fs;
use std::path::Path;

use podwire_export::{Delivery, JsonLines, Rotation, Sink};
use podwire_model::Interval;

use crate::{change, delivery};

const SMALL: Rotation = Rotation { max_bytes: 5000, kept: 3 };

fn ids(path: impl AsRef<Path>) -> Vec<u64> {
    let id = |line| serde_json::from_str::<Interval>(line).unwrap().record.id.0;
    fs::read_to_string(path).unwrap().lines().map(id).collect()
}

#[tokio::test]
async fn files_stay_within_their_size_and_number() {
    let folder = tempfile::tempdir().unwrap();
    let mut sink = JsonLines::to_file(&folder.path().join("out.jsonl"), SMALL).unwrap();
    sink.send(&delivery((0..100).map(change))).await.unwrap();
    let files =
        ["out.jsonl.3", "out.jsonl.2", "out.jsonl.1", "out.jsonl"].map(|name| folder.path().join(name));
    let kept: Vec<_> = files.iter().flat_map(ids).collect();
    assert_eq!(kept, Vec::from_iter(kept[0]..100));
    assert!(files[..3].iter().all(|file| (4000..=5000).contains(&file.metadata().unwrap().len())));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 4);

    // As logrotate does it.
    fs::rename(&files[3], folder.path().join("moved")).unwrap();
    sink.send(&delivery([change(100)])).await.unwrap();
    assert_eq!(ids(&files[3]), [100]);
}

#[tokio::test]
async fn a_write_that_was_cut_short_anywhere_is_completed() {
    let (folder, first) = (tempfile::tempdir().unwrap(), delivery((0..3).map(change)));
    let path = folder.path().join("out");
    JsonLines::to_file(&path, SMALL).unwrap().send(&first).await.unwrap();
    let (whole, again) = (fs::read(&path).unwrap(), Delivery { is_repeat: true, ..first });
    let line = whole.len() / 3;
    for length in [0, 3, line - 1, line, line + 40, 3 * line - 1, 3 * line] {
        fs::write(&path, &whole[..length]).unwrap();
        JsonLines::to_file(&path, SMALL).unwrap().send(&again).await.unwrap();
        assert_eq!(fs::read(&path).unwrap(), whole, "{length}");
    }
    fs::write(&path, "someone's notes").unwrap();
    JsonLines::to_file(&path, SMALL).unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), "someone's notes\n");
}
