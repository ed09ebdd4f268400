//! SIGKILL at each system call by which `attach` and `detach` change anything.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use podwire_lab::{Process, full, has_programs, wait_until};
use serde_json::json;

use crate::rig::{Driver, Rig, with_both_drivers};
use crate::support::PODWIRE;

with_both_drivers!(a_kill_at_each_step_ends_attached_or_with_nothing, kills_at_random_leave_nothing);

/// A kill before a `poll` leaves a plugin running. Some of these do not exist on every architecture.
const CALLS: &str = "write,sendto,mount,umount2,ftruncate,fdatasync,fsync,ppoll,?poll,?rename,?renameat,?mkdir,mkdirat,?unlink,unlinkat,?rmdir";
const ATTACH: &str = "attach web --network apps -p 8080:80";
const DETACH: &str = "detach web";

/// A command, a system call, and which call of that kind it is.
type Step = (&'static str, String, usize);

fn traced(rig: &Rig, command: &str, options: &[&str]) -> podwire_lab::Output {
    let mut strace = rig.node.command("strace");
    strace.args(["-qq", "-e", "signal=none"]).args(options).arg(PODWIRE).args(rig.arguments(command));
    Process::spawn(command, &mut strace).finish()
}

/// Returns the node's snapshot, and the steps.
fn prepare(rig: &Rig) -> (String, Vec<Step>) {
    if rig.driver == Driver::Reference {
        // With duplicate address detection each cycle would take seconds.
        rig.ipv4_only("10.77.1.0/24");
    }
    let (baseline, mut steps) = (rig.baseline(), Vec::new());
    for command in [ATTACH, DETACH] {
        let mut counts = HashMap::new();
        for line in traced(rig, command, &["-e", &format!("trace={CALLS}")]).stderr.lines() {
            let call = line.split('(').next().unwrap().to_owned();
            steps.push((
                command,
                call.clone(),
                *counts.entry(call).and_modify(|count| *count += 1).or_insert(1),
            ));
        }
    }
    (baseline, steps)
}

/// Returns whether the kill came before the end.
fn kill_at(rig: &Rig, (command, call, nth): &Step) -> bool {
    if *command == DETACH {
        rig.net(ATTACH);
    }
    let options = [
        "-o",
        "/dev/null",
        "-e",
        &format!("trace={call}"),
        "-e",
        &format!("inject={call}:signal=KILL:when={nth}"),
    ];
    !traced(rig, command, &options).status.success()
}

/// Recovers by `gc`, by another command, or by the same one again.
fn recover(rig: &Rig, baseline: &str, way: usize, context: &str) {
    rig.net(["gc", ATTACH, "gc", DETACH][way % 4]);
    let listed = rig.net("list");
    if !listed.is_empty() {
        assert_eq!(listed[0]["state"], json!("attached"), "{context}");
        rig.net("check web");
        rig.net(DETACH);
    }
    rig.assert_as_before(baseline, context);
}

fn a_kill_at_each_step_ends_attached_or_with_nothing(rig: &Rig) {
    if !has_programs(&["strace"]) {
        return;
    }
    let (baseline, steps) = prepare(rig);
    let stride = if full() { 1 } else { steps.len() / if rig.driver == Driver::BuiltIn { 30 } else { 8 } };
    let (mut tried, mut killed) = (0, 0);
    for (index, step) in steps.iter().step_by(stride).enumerate() {
        (tried, killed) = (tried + 1, killed + usize::from(kill_at(rig, step)));
        recover(rig, &baseline, index, &format!("after a kill at {step:?}"));
    }
    // How often a command polls varies from run to run.
    assert!(killed * 10 >= tried * 7, "only {killed} of {tried} were killed");
    println!("{:?}: killed at {killed} of {tried} steps", rig.driver);
}

/// Half of the kills take the plugins and their iptables too, as when a service is stopped.
fn kills_at_random_leave_nothing(rig: &Rig) {
    if !has_programs(&["strace"]) {
        return;
    }
    let (baseline, steps) = prepare(rig);
    let lengths = [ATTACH, DETACH].map(|command| {
        let began = Instant::now();
        rig.net(command);
        began.elapsed()
    });
    let cycles = match (full(), rig.driver) {
        (true, Driver::BuiltIn) => 1000,
        (true, Driver::Reference) => 250,
        (false, Driver::BuiltIn) => 20,
        (false, Driver::Reference) => 6,
    };
    let (mut random, mut killed) = (fastrand::Rng::with_seed(6), 0);
    for cycle in 0..cycles {
        let context = if cycle % 2 == 0 {
            let step = random.choice(&steps).unwrap();
            killed += usize::from(kill_at(rig, step));
            format!("{step:?}")
        } else {
            let which = random.usize(..2);
            let (command, delay) = ([ATTACH, DETACH][which], lengths[which].mul_f64(random.f64()));
            killed += usize::from(kill_all_after(rig, command, delay));
            format!("{delay:?} into {command}")
        };
        recover(rig, &baseline, random.usize(..4), &format!("in cycle {cycle}, after a kill at {context}"));
    }
    assert!(killed > 0);
    println!("{:?}: {killed} of {cycles} cycles were cut short", rig.driver);
}

fn kill_all_after(rig: &Rig, command: &str, delay: Duration) -> bool {
    if command == DETACH {
        rig.net(ATTACH);
    }
    let service = rig.node.in_cgroup("victim.service");
    let file = |name| service.cgroup_dir().join(name);
    let mut process = Process::spawn(command, service.command(PODWIRE).args(rig.arguments(command)));
    // The delay is the input here, and not a wait for something.
    std::thread::sleep(delay);
    wait_until("the service to stop", || {
        std::fs::write(file("cgroup.kill"), "1").unwrap();
        !process.is_running()
            && std::fs::read_to_string(file("cgroup.events")).unwrap().contains("populated 0")
    });
    !process.wait().success()
}
