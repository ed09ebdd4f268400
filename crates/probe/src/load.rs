//! Loads the programs, and attaches one to a cgroup.

use std::fs::File;
use std::path::Path;

use aya::programs::{CgroupAttachMode, CgroupSkbAttachType, Program, ProgramError};
use aya::{Ebpf, EbpfLoader};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::Error;

/// Beside the rows that are shared out, so that a cgroup with no share left still has its summaries.
const SUMMARY_ROWS: u32 = 1024;

/// A program's hold on a cgroup, which ends when this is dropped.
pub(crate) type Link = Box<dyn Send>;

pub(crate) fn create_maps(table_rows: u32) -> Result<Ebpf, Error> {
    // Before Linux 5.11 maps count as locked memory. Later kernels do not need this to succeed.
    let memlock_is_low = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None }).is_err();
    // Each link is a descriptor.
    for resource in [Resource::Memlock, Resource::Nofile] {
        let maximum = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    EbpfLoader::new()
        // The programs refer to no kernel type, and parsing the kernel's BTF takes megabytes.
        .btf(None)
        .override_global("rows_per_half", &table_rows, true)
        .map_max_entries("page", table_rows.saturating_mul(2))
        .map_max_entries("shared_even", table_rows + SUMMARY_ROWS)
        .map_max_entries("shared_odd", table_rows + SUMMARY_ROWS)
        .load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probe.o")))
        .map_err(|error| Error::new("create the eBPF maps", &error).with_low_memlock(memlock_is_low))
}

/// Has the kernel verify a program.
pub(crate) fn load(programs: &mut Ebpf, name: &str) -> Result<(), Error> {
    match programs.program_mut(name) {
        Some(Program::CgroupSkb(program)) => program.load(),
        Some(Program::CgroupSock(program)) => program.load(),
        Some(Program::CgroupSockAddr(program)) => program.load(),
        Some(Program::SocketFilter(program)) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
    .map_err(|error| Error::new(format!("load the eBPF program {name}"), &error))
}

pub(crate) fn attach(programs: &mut Ebpf, name: &str, cgroup: &Path) -> Result<Link, Error> {
    fn boxed(link: impl Send + 'static) -> Link {
        Box::new(link)
    }
    let step = || format!("attach the eBPF program {name} to {}", cgroup.display());
    let folder = File::open(cgroup).map_err(|error| Error::new(step(), &error))?;
    // A link always lives beside other tools' programs; the kernel refuses the flag that says so.
    let mode = CgroupAttachMode::Single;
    match programs.program_mut(name) {
        Some(Program::CgroupSkb(program)) => {
            let way =
                if name == "pw_ingress" { CgroupSkbAttachType::Ingress } else { CgroupSkbAttachType::Egress };
            program.attach(&folder, way, mode).and_then(|id| program.take_link(id)).map(boxed)
        }
        Some(Program::CgroupSock(program)) => {
            program.attach(&folder, mode).and_then(|id| program.take_link(id)).map(boxed)
        }
        Some(Program::CgroupSockAddr(program)) => {
            program.attach(&folder, mode).and_then(|id| program.take_link(id)).map(boxed)
        }
        _ => Err(ProgramError::UnexpectedProgramType),
    }
    .map_err(|error| Error::new(step(), &error))
}
