//! What the disk is given by connections that stay open, each with a heartbeat every 10 s.

use std::time::Duration;

use podwire_model::Change;

use crate::{HOUR, Result, Run};

const ROUND: Duration = Duration::from_millis(500);
const ROUNDS_BETWEEN_BEATS: usize = 20;
/// Long enough for a slice to be packed.
const SECONDS: u64 = HOUR + 600;

pub(crate) fn measure() -> Result<()> {
    for count in [10_000, 30_000] {
        let dir = tempfile::tempdir()?;
        let mut run = Run::new(dir.path())?;
        let open: Vec<_> = (0..count).map(|_| run.traffic.lasting(run.now)).collect();
        let before = bytes_written()?;
        for beating in open.chunks(count / ROUNDS_BETWEEN_BEATS).cycle().take(2 * SECONDS as usize) {
            run.now = run.now + ROUND;
            let beats: Vec<_> =
                beating.iter().map(|it| Change { last_seen: run.now, ..it.clone() }).collect();
            run.writer.write(&beats, &[], run.now)?;
            run.compact()?;
        }
        let rate = (bytes_written()? - before) as f64 / SECONDS as f64 / 1e6;
        println!("{count} open connections with a heartbeat every 10 s: {rate:.3} MB written a second");
    }
    Ok(())
}

/// The kernel's count of the bytes that were written or of the pages that they dirtied, whichever is more.
fn bytes_written() -> Result<u64> {
    let counters = std::fs::read_to_string("/proc/thread-self/io")?;
    let ours = counters
        .lines()
        .filter_map(|line| line.strip_prefix("wchar: ").or(line.strip_prefix("write_bytes: ")));
    Ok(ours.filter_map(|number| number.parse().ok()).max().ok_or("/proc/thread-self/io has no counters")?)
}
