//! However a lab's owner ends, nothing stays. The owner here is this binary, run again.

use std::path::{Path, PathBuf};
use std::process::Command;

use podwire_lab::{CgroupView, Lab, Process, Signal, patience, wait_until};

const ENDING: &str = "LAB_OWNER_ENDING";

#[test]
#[ignore = "not a test: the other tests run it as the owner of a lab"]
fn owner() {
    let Ok(ending) = std::env::var(ENDING) else { return };
    let Some(lab) = Lab::start() else { return };
    let node = lab.node().cgroups(CgroupView::Hybrid).start();
    let stray = node.in_cgroup("a/b").sh("setsid sleep 600 >/dev/null 2>&1 & echo $!");
    println!("\nmade {} {} {} all", stray.trim(), lab.watchdog_pid(), lab.cgroup_dir().display());
    match ending.as_str() {
        "panic" => panic!("on purpose"),
        "wait" => std::thread::sleep(patience()),
        _ => {}
    }
}

struct Made {
    stray: String,
    watchdog: String,
    cgroup: PathBuf,
}

impl Made {
    fn by(owner: &mut Process) -> Self {
        owner.wait_for_output(" all\n");
        let output = owner.stdout();
        let words: Vec<_> = output.split_whitespace().skip_while(|word| *word != "made").collect();
        Self { stray: words[1].into(), watchdog: words[2].into(), cgroup: words[3].into() }
    }

    fn is_gone(&self) -> bool {
        let name = self.cgroup.to_string_lossy();
        let record =
            Path::new("/run/podwire-lab").join(name.rsplit("podwire-lab-").next().unwrap_or_default());
        // A zombie has no namespaces.
        let stray = Path::new("/proc").join(&self.stray).join("ns/net");
        !self.cgroup.exists() && !record.exists() && !stray.exists()
    }
}

fn owner_command(ending: &str) -> Command {
    let mut command = Command::new(format!("/proc/{}/exe", std::process::id()));
    command.args(["--exact", "owner", "--ignored"]).env(ENDING, ending);
    command
}

fn start_owner(ending: &str) -> Process {
    Process::spawn("the owner", owner_command(ending).arg("--nocapture"))
}

#[test]
fn a_panic_leaves_nothing() {
    let Some(_usable) = Lab::start() else { return };
    let mut owner = start_owner("panic");
    let made = Made::by(&mut owner);
    assert!(owner.finish().stderr.contains("on purpose"));
    assert!(made.is_gone());
}

#[test]
fn the_watchdog_removes_a_killed_owners_lab() {
    let Some(_usable) = Lab::start() else { return };
    let mut owner = start_owner("wait");
    let made = Made::by(&mut owner);
    assert!(!made.is_gone());
    owner.signal(Signal::KILL);
    wait_until("the lab to go", || made.is_gone());
}

#[test]
fn the_next_run_removes_an_abandoned_lab_and_no_other() {
    let Some(living) = Lab::start() else { return };
    let mut owner = start_owner("wait");
    let made = Made::by(&mut owner);
    // The watchdog leads a process group.
    living.outside().sh(&format!("kill -KILL -{}", made.watchdog));
    owner.signal(Signal::KILL);
    owner.wait();

    assert!(start_owner("return").wait().success());
    wait_until("the lab to go", || made.is_gone());
    assert_eq!(living.outside().sh("echo alive"), "alive\n");
}

#[test]
fn a_missing_privilege_is_a_visible_skip_and_in_ci_a_failure() {
    let Some(_usable) = Lab::start() else { return };
    let run = |ci: &str| {
        let owner = owner_command("return");
        let mut command = Command::new("setpriv");
        command.arg("--bounding-set=-net_admin").arg(std::env::current_exe().unwrap()).args(owner.get_args());
        Process::spawn("the owner", command.env(ENDING, "return").env("CI", ci)).finish()
    };
    let by_hand = run("");
    assert!(
        by_hand.status.success() && by_hand.stderr.contains("SKIPPED owner: it needs root"),
        "{by_hand:?}"
    );
    let in_ci = run("true");
    assert!(!in_ci.status.success() && in_ci.stdout.contains("it needs root"), "{in_ci:?}");
}
