//! A child process that cannot outlive its test or hang it.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};

use rustix::fs::MemfdFlags;
use rustix::process::{Pid, Signal};

use crate::{Must, wait_for, wait_until};

/// How much of each stream a failing test shows.
const SHOWN_LINES: usize = 40;
const SHOWN_WIDTH: usize = 1000;

/// A running program. Dropping this kills it, and shows the end of its output if the test is failing.
#[must_use = "dropping this kills the process"]
pub struct Process {
    name: String,
    child: Child,
    stdout: Log,
    stderr: Log,
}

/// What a finished program left.
#[derive(Clone, Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    /// Starts `command` with no input, and keeps its output. `name` is for messages.
    #[track_caller]
    pub fn spawn(name: &str, command: &mut Command) -> Self {
        let stdout = Log::new();
        Self::start(name, command.stdin(Stdio::null()).stdout(stdout.writer()), stdout)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        // Once it has been waited for, its pid may be another's.
        assert!(self.is_running(), "{} has already ended", self.name);
        rustix::process::kill_process(Pid::from_child(&self.child), signal)
            .must(format_args!("signal {}", self.name));
    }

    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    /// Waits for the program to end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&format!("{} to end", self.name), || self.status())
    }

    /// Sends SIGTERM and waits.
    #[track_caller]
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    /// Sends SIGSTOP, and waits until every thread has stopped.
    #[track_caller]
    pub fn freeze(&mut self) {
        self.signal(Signal::STOP);
        wait_until(&format!("{} to stop", self.name), || {
            let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid())).must("list threads");
            threads
                .filter_map(|thread| std::fs::read_to_string(thread.ok()?.path().join("status")).ok())
                .all(|status| status.contains("\nState:\tT"))
        });
    }

    #[track_caller]
    pub fn thaw(&mut self) {
        self.signal(Signal::CONT);
    }

    /// Waits for the program to end, and returns all that it printed.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        Output { status: self.wait(), stdout: self.stdout(), stderr: self.stderr() }
    }

    /// Waits until `text` is in either stream. Panics if the program ends first.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        wait_until(&format!("{} to print {text:?}", self.name), || {
            let status = self.status();
            let found = self.stdout().contains(text) || self.stderr().contains(text);
            match status {
                Some(status) if !found => panic!("{} ended ({status}) before printing {text:?}", self.name),
                _ => found,
            }
        });
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.read()
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.read()
    }

    pub(crate) fn forget_output(&self) {
        self.stdout.0.set_len(0).must("empty a log");
    }

    pub(crate) fn piped(name: &str, command: &mut Command) -> (Self, ChildStdin, ChildStdout) {
        let mut process = Self::start(name, command.stdin(Stdio::piped()).stdout(Stdio::piped()), Log::new());
        let pipes = process.child.stdin.take().zip(process.child.stdout.take());
        let (stdin, stdout) = pipes.expect("both were piped");
        (process, stdin, stdout)
    }

    /// Runs `command` to its end and returns its standard output. Panics if it fails.
    #[track_caller]
    pub(crate) fn run(name: &str, command: &mut Command) -> String {
        let Output { status, stdout, stderr } = Self::spawn(name, command).finish();
        assert!(status.success(), "{name} failed ({status}):\n{stderr}{stdout}");
        stdout
    }

    #[track_caller]
    fn start(name: &str, command: &mut Command, stdout: Log) -> Self {
        let stderr = Log::new();
        // A group of its own keeps a Ctrl-C from taking the lab apart under its owner.
        let child = command.stderr(stderr.writer()).process_group(0).spawn();
        Self { name: name.to_owned(), child: child.must(format_args!("start {name}")), stdout, stderr }
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().must(format_args!("wait for {}", self.name))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            self.stdout.show_end(&format!("output of {}", self.name));
            self.stderr.show_end(&format!("log of {}", self.name));
        }
    }
}

/// A file with no name: unlike a pipe it never blocks the writer, and it leaves nothing to remove.
struct Log(File);

impl Log {
    fn new() -> Self {
        Self(rustix::fs::memfd_create("log", MemfdFlags::CLOEXEC).must("make a log").into())
    }

    fn writer(&self) -> File {
        File::options().append(true).open(self.path()).must("open a log")
    }

    fn read(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path()).unwrap_or_default()).into_owned()
    }

    fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.0.as_raw_fd())
    }

    fn show_end(&self, title: &str) {
        let text = self.read();
        let lines: Vec<_> = text.lines().collect();
        if !lines.is_empty() {
            let end = lines[lines.len().saturating_sub(SHOWN_LINES)..].iter();
            let end: String = end.map(|line| format!("\n{line:.SHOWN_WIDTH$}")).collect();
            eprintln!("---- {title} ----{end}");
        }
    }
}
