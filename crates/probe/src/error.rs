//! Why the programs could not be loaded or read.

use std::error::Error as StdError;
use std::io;

/// A step that the kernel refused.
#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {cause}")]
pub struct Error {
    step: String,
    cause: String,
    not_permitted: bool,
    memlock_is_low: bool,
}

impl Error {
    pub(crate) fn new(step: impl Into<String>, error: &(dyn StdError + 'static)) -> Self {
        // The outer errors carry whole verifier logs; the innermost one has the kernel's own word.
        let root = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
        let errno = root.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
        let cause = match verifier_verdict(&error.to_string()) {
            Some(verdict) => format!("{root}: {verdict}"),
            None => root.to_string(),
        };
        Self { step: step.into(), cause, not_permitted: errno == Some(libc::EPERM), memlock_is_low: false }
    }

    /// Linux 5.10 refuses maps past the limit on locked memory with the error for a missing privilege.
    pub(crate) fn with_low_memlock(self, memlock_is_low: bool) -> Self {
        Self { memlock_is_low, ..self }
    }

    /// What an operator can do about it.
    pub fn cure(&self) -> &'static str {
        if self.not_permitted && self.memlock_is_low {
            "run the agent as root, or with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN and a seccomp profile that allows bpf(); \
             on Linux 5.10 also give it CAP_SYS_RESOURCE or LimitMEMLOCK=infinity"
        } else if self.not_permitted {
            "run the agent as root, or with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN and a seccomp profile that allows bpf()"
        } else {
            "use Linux 5.10 or later, built with CONFIG_BPF_SYSCALL and CONFIG_CGROUP_BPF"
        }
    }
}

/// The line of a verifier log that says what is wrong: the last before the closing statistics.
fn verifier_verdict(log: &str) -> Option<&str> {
    let is_statistic =
        |line: &&str| ["verification time", "stack depth", "processed "].iter().any(|s| line.starts_with(s));
    log.split_once("Verifier output:")?
        .1
        .lines()
        .map(str::trim)
        .rfind(|line| !line.is_empty() && !is_statistic(line))
}
