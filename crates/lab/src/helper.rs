//! Test code as a process of its own on a host, so that its sockets have that process and cgroup as owner.
//!
//! The process is the running test binary, started again with a variable that names a function.

use std::io::{BufRead, BufReader, Write};
use std::ops::{Deref, DerefMut};
use std::process::ChildStdin;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};

use serde::{Deserialize, Serialize};

use crate::planes::ambient::proxy;
use crate::wait::SLOWDOWN;
use crate::{Host, Must, Process, patience, traffic};

const CALL: &str = "PODWIRE_LAB_HELPER";
/// Ends whatever libtest prints before the function starts.
const READY: &str = "-- the helper is ready --";
/// Unread lines beyond these hold the helper up.
const QUEUED_LINES: usize = 1024;

/// A helper's code. It gets its arguments, and talks to the test by lines on standard input and output.
pub type HelperFn = fn(&[String]);

/// Lets a test binary use [`Host::traffic`], and [`Host::helper`] with the [`HelperFn`]s that are listed.
/// Write it once in each test binary. A benchmark or an example calls [`helper_main`] instead.
#[macro_export]
macro_rules! helpers {
    ($($function:ident),* $(,)?) => {
        #[test]
        #[ignore = "not a test: the lab's helper processes start here"]
        fn podwire_lab_helper() {
            $crate::helper_main(&[$((stringify!($function), $function)),*]);
        }
    };
}

/// If this process is a helper, runs its function and exits. Call it first in a `main` of your own.
pub fn helper_main(functions: &[(&str, HelperFn)]) {
    let Ok(call) = std::env::var(CALL) else { return };
    let call: Call = serde_json::from_str(&call).must("read the helper's arguments");
    // The kernel names each thread, and libtest may have left the main one.
    for comm in ["/proc/self/comm", "/proc/thread-self/comm"] {
        std::fs::write(comm, &call.process_name).must("name the helper");
    }
    let built_in: [(&str, HelperFn); 2] =
        [(traffic::FUNCTION, traffic::main), (proxy::FUNCTION, proxy::main)];
    let Some((_, function)) = functions.iter().chain(&built_in).find(|(name, _)| *name == call.function)
    else {
        panic!("no helper is called {}: list it in podwire_lab::helpers!", call.function);
    };
    println!("\n{READY}");
    function(&call.args);
    std::process::exit(0);
}

/// A running helper. It dereferences to its [`Process`], and is killed when dropped.
pub struct Helper {
    name: String,
    process: Process,
    input: Option<ChildStdin>,
    lines: Receiver<String>,
}

#[derive(Serialize, Deserialize)]
struct Call {
    process_name: String,
    function: String,
    args: Vec<String>,
}

impl Helper {
    /// Sends one line.
    #[track_caller]
    pub fn say(&mut self, line: &str) {
        let input = self.input.as_mut().expect("the helper's input is closed");
        input.write_all(format!("{line}\n").as_bytes()).must(format_args!("write to {}", self.name));
    }

    /// Waits for the next line.
    #[track_caller]
    pub fn hear(&mut self) -> String {
        match self.next_line() {
            Some(line) => line,
            None => panic!("{} ended without an answer", self.name),
        }
    }

    #[track_caller]
    pub fn ask(&mut self, line: &str) -> String {
        self.say(line);
        self.hear()
    }

    /// Closes the helper's input, and waits for it to end well.
    #[track_caller]
    pub fn close(&mut self) {
        self.input = None;
        let status = self.process.wait();
        assert!(status.success(), "{} failed ({status})", self.name);
    }

    #[track_caller]
    pub(crate) fn start(host: &Host, process_name: &str, function: &str, args: &[&str]) -> Self {
        assert!(std::env::var_os(CALL).is_none(), "call podwire_lab::helper_main first in `main`");
        let call = Call {
            process_name: process_name.into(),
            function: function.into(),
            args: args.iter().map(|arg| arg.to_string()).collect(),
        };
        // This path holds in every mount namespace, and after a build has replaced the file.
        let mut command = host.command(format!("/proc/{}/exe", std::process::id()));
        command.args(["podwire_lab_helper", "--ignored", "--nocapture", "--test-threads=1"]);
        command.env(CALL, serde_json::to_string(&call).must("write the helper's arguments"));
        command.envs(std::env::var_os(SLOWDOWN).map(|factor| (SLOWDOWN, factor)));

        let name = format!("{process_name:?} on {}", host.name);
        let (process, input, output) = Process::piped(&name, &mut command);
        let (sender, lines) = mpsc::sync_channel(QUEUED_LINES);
        std::thread::spawn(move || {
            BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });

        let mut helper = Self { name, process, input: Some(input), lines };
        let ready = std::iter::from_fn(|| helper.next_line()).any(|line| line == READY);
        assert!(ready, "{} did not start: does this binary have `podwire_lab::helpers!();`?", helper.name);
        helper
    }

    #[track_caller]
    fn next_line(&mut self) -> Option<String> {
        // Longer than the helper's own waits, whose errors say more.
        match self.lines.recv_timeout(patience() * 2) {
            Ok(line) => Some(line),
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("{} said nothing for {:?}", self.name, patience() * 2),
        }
    }
}

impl Deref for Helper {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Helper {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
