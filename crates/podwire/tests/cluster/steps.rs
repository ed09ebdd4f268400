//! Named steps that share a cluster.

use std::thread;
use std::time::Instant;

use crate::shop::Shop;

/// A step that keeps to its own ports and names, and so can run beside others.
pub(crate) type Step = (&'static str, fn(&Shop));
/// A step that stops or replaces a part that all share.
pub(crate) type Outage = (&'static str, fn(&mut Shop));

/// Lists functions with their names.
macro_rules! steps {
    ($($function:ident),* $(,)?) => { &[$((stringify!($function), $function)),*] };
}
pub(crate) use steps;

/// Steps mostly wait for the agents' next round, so they wait together. Panics at the end if any failed.
pub(crate) fn run_together(shop: &Shop, steps: &[Step]) {
    let failed: Vec<_> = thread::scope(|scope| {
        let start = |&(name, step): &Step| {
            let thread = thread::Builder::new().name(name.into());
            (name, thread.spawn_scoped(scope, move || timed(name, || step(shop))).unwrap())
        };
        let running: Vec<_> = steps.iter().filter(|(name, _)| is_chosen(name)).map(start).collect();
        running.into_iter().filter_map(|(name, thread)| thread.join().err().map(|_| name)).collect()
    });
    assert!(failed.is_empty(), "these steps failed: {failed:#?}");
}

pub(crate) fn run_in_turn(shop: &mut Shop, steps: &[Outage]) {
    for (name, step) in steps.iter().filter(|(name, _)| is_chosen(name)) {
        println!("step {name} ...");
        timed(name, || step(shop));
    }
}

fn timed(name: &str, step: impl FnOnce()) {
    let start = Instant::now();
    step();
    println!("step {name} ... ok in {:.1?}", start.elapsed());
}

fn is_chosen(name: &str) -> bool {
    std::env::var("PODWIRE_STEP").map_or(true, |word| name.contains(&word))
}
