//! An interactive tunnel among many others.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::client::{MODES, Tunnel};
use crate::costs::{echo, hold};
use crate::destination::choose;
use crate::measure::Sample;
use crate::rig::{Maker, Rig};
use crate::subject::Subject;

fn keystrokes(tunnel: &mut Tunnel, count: usize) -> String {
    let times = Sample::of((0..count).map(|_| {
        std::thread::sleep(Duration::from_millis(1));
        echo(tunnel) / 1000.0
    }));
    format!("p50 {:.2} ms, p99 {:.2} ms", times.median(), times.quantile(0.99))
}

pub(crate) fn stalled(rig: &Rig) {
    for subject in MODES.map(|mode| Subject::tunnel(rig, Maker::Podwire, mode)) {
        let (_held, mut stalled) = (hold(&subject, 10_000), subject.open());
        choose(&mut stalled, true);
        let times = keystrokes(&mut subject.open(), 3000);
        println!(
            "  {:18} 10,000 open and one stalled: {times}; {:.0} MiB",
            subject.name(),
            subject.resident_mib()
        );
    }
}

pub(crate) fn downloads(rig: &Rig) {
    for subject in MODES.map(|mode| Subject::tunnel(rig, Maker::Podwire, mode)) {
        let (mut terminal, is_over) = (subject.open(), AtomicBool::new(false));
        let tunnels: Vec<_> = (0..200).map(|_| subject.open()).collect();
        let download = |mut tunnel: Tunnel| {
            choose(&mut tunnel, true);
            let mut buffer = vec![0; 128 << 10];
            let reads = std::iter::repeat_with(|| tunnel.read(&mut buffer).unwrap());
            reads.take_while(|_| !is_over.load(Ordering::Relaxed)).sum::<usize>() as f64
        };
        std::thread::scope(|scope| {
            let readers: Vec<_> =
                tunnels.into_iter().map(|tunnel| scope.spawn(|| download(tunnel))).collect();
            let times = keystrokes(&mut terminal, 500);
            is_over.store(true, Ordering::Relaxed);
            let shares = Sample::of(readers.into_iter().map(|reader| reader.join().unwrap()));
            let [least, most] = [0.0, 1.0].map(|end| shares.quantile(end) / shares.median());
            println!(
                "  {:18} beside 200 downloads: {times}; their shares {least:.2} to {most:.2} of the median",
                subject.name()
            );
        });
    }
}
