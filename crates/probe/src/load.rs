//! Loads the programs and attaches them to a cgroup.

use std::fs::File;
use std::path::Path;

use aya::programs::{CgroupAttachMode, CgroupSkbAttachType, Program, ProgramError};
use aya::{Ebpf, EbpfLoader};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::Error;

/// The hooks that sign sockets come first, so that no new socket sends a packet unsigned.
const PROGRAMS: [&str; 10] = [
    "pw_release",
    "pw_create",
    "pw_connect4",
    "pw_connect6",
    "pw_getpeername4",
    "pw_getpeername6",
    "pw_sendmsg4",
    "pw_sendmsg6",
    "pw_ingress",
    "pw_egress",
];

pub(crate) fn load(table_rows: u32) -> Result<Ebpf, Error> {
    // Before Linux 5.11 maps count as locked memory. Later kernels do not need this to succeed.
    let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
    EbpfLoader::new()
        // The programs refer to no kernel type, and parsing the kernel's BTF takes megabytes.
        .btf(None)
        .override_global("rows_per_half", &table_rows, true)
        .map_max_entries("page", table_rows.saturating_mul(2))
        .map_max_entries("shared_even", table_rows)
        .map_max_entries("shared_odd", table_rows)
        .load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/probe.o")))
        .map_err(|error| Error::new("create the eBPF maps", &error))
}

pub(crate) fn attach(programs: &mut Ebpf, cgroup: &Path) -> Result<(), Error> {
    let folder =
        File::open(cgroup).map_err(|error| Error::new(format!("open {}", cgroup.display()), &error))?;
    // Verifying takes a while, so all of it is done before the first hook goes live.
    for_each(programs, "load", |_, program| match program {
        Program::CgroupSkb(program) => program.load(),
        Program::CgroupSock(program) => program.load(),
        Program::CgroupSockAddr(program) => program.load(),
        _ => Err(ProgramError::UnexpectedProgramType),
    })?;
    // A link always lives beside other tools' programs; the kernel refuses the flag that says so.
    let mode = CgroupAttachMode::Single;
    for_each(programs, "attach", |name, program| match program {
        Program::CgroupSkb(program) => {
            let way =
                if name == "pw_ingress" { CgroupSkbAttachType::Ingress } else { CgroupSkbAttachType::Egress };
            program.attach(&folder, way, mode).map(drop)
        }
        Program::CgroupSock(program) => program.attach(&folder, mode).map(drop),
        Program::CgroupSockAddr(program) => program.attach(&folder, mode).map(drop),
        _ => Err(ProgramError::UnexpectedProgramType),
    })
}

fn for_each(
    programs: &mut Ebpf,
    verb: &str,
    step: impl Fn(&str, &mut Program) -> Result<(), ProgramError>,
) -> Result<(), Error> {
    PROGRAMS.into_iter().try_for_each(|name| {
        let program = programs.program_mut(name).ok_or(ProgramError::NotLoaded);
        program
            .and_then(|program| step(name, program))
            .map_err(|error| Error::new(format!("{verb} the eBPF program {name}"), &error))
    })
}
