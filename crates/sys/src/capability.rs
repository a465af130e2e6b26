//! The privileges that this process lacks.

use rustix::thread::{CapabilitySet, capabilities};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capability {
    NetRaw,
    NetAdmin,
    Bpf,
    Perfmon,
}

impl Capability {
    pub fn name(self) -> &'static str {
        match self {
            Self::NetRaw => "CAP_NET_RAW",
            Self::NetAdmin => "CAP_NET_ADMIN",
            Self::Bpf => "CAP_BPF",
            Self::Perfmon => "CAP_PERFMON",
        }
    }

    /// Whether this thread has it in its own user namespace. BPF needs it in the initial one.
    pub fn is_held(self) -> bool {
        let any_of = match self {
            Self::NetRaw => CapabilitySet::NET_RAW,
            Self::NetAdmin => CapabilitySet::NET_ADMIN,
            Self::Bpf => CapabilitySet::BPF | CapabilitySet::SYS_ADMIN,
            Self::Perfmon => CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN,
        };
        capabilities(None).is_ok_and(|held| held.effective.intersects(any_of))
    }
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
