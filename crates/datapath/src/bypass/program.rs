//! Attaching one of our XDP programs in the right mode.

use std::io;
use std::time::Duration;

use shortwire_base::parameter::XDP_MODE;
use shortwire_base::{Error, Result};
use shortwire_sys::capability::Capability;
use shortwire_sys::xdp::Program;

use super::attach_guard::AttachGuard;
use super::nic::Nic;
use crate::{XdpMode, release};

/// The helper of an `accelerate` detaches its program a moment after that has ended.
const DETACH_PATIENCE: Duration = Duration::from_secs(1);

pub struct Attached {
    /// First, so that it is detached before anything else is closed.
    _attachment: AttachGuard,
    pub program: Program,
    /// Never `Auto`.
    pub mode: XdpMode,
}

fn load_error(cause: &io::Error) -> Error {
    let fix = match cause.raw_os_error() {
        Some(libc::EPERM) => {
            "It needs CAP_BPF and CAP_NET_ADMIN on the host itself: root in a user namespace or a \
             container is not enough."
        }
        _ if !Capability::Perfmon.is_held() => {
            "Where the kernel guards against Spectre, xdp needs CAP_PERFMON too. It also needs \
             Linux 5.18."
        }
        _ => "af-xdp needs Linux 5.11, xdp 5.18, and accelerate 6.4.",
    };
    Error::cannot("load the XDP program", cause, fix)
}

fn is_taken(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EBUSY | libc::EEXIST))
}

fn attach_error(nic: &Nic, mode: XdpMode, cause: &io::Error) -> Error {
    if is_taken(cause) {
        return Error::failed(format!(
            "cannot attach XDP to {nic}: it has a program already, which shortwire never \
             replaces. `ip link show {nic}` names it."
        ));
    }
    let fix = match (mode, cause.raw_os_error()) {
        (XdpMode::Native, Some(libc::EOPNOTSUPP)) => format!(
            "Its driver has no native mode, or none with its present settings: pass {XDP_MODE} \
             generic."
        ),
        (XdpMode::Native, _) => format!(
            "Its driver refuses native mode at MTU {} with {} queues. Lower the MTU or the queue \
             count, or pass {XDP_MODE} generic.",
            nic.link.mtu,
            nic.queues()
        ),
        _ => String::new(),
    };
    Error::cannot(
        format_args!("attach XDP to {nic} in {} mode", mode.name()),
        cause,
        &fix,
    )
}

impl Attached {
    pub fn new(
        loaded: io::Result<Program>,
        nic: &Nic,
        wanted: XdpMode,
        is_loading_client: bool,
    ) -> Result<Self> {
        let program = loaded.map_err(|cause| load_error(&cause))?;
        // On veth, generic mode has the shorter round trip, and native mode drops an xdp server's
        // replies unless the peer was prepared. Only a client that takes replies in batches
        // gains from native mode there.
        let mut mode = match wanted {
            XdpMode::Auto if nic.is_veth() && !is_loading_client => XdpMode::Generic,
            XdpMode::Auto => XdpMode::Native,
            chosen => chosen,
        };
        let attach = |is_native| {
            AttachGuard::attach(&nic.link, || {
                release::wait_for(libc::EBUSY, DETACH_PATIENCE, || {
                    program.attach(nic.link.index, is_native)
                })
            })
        };
        let mut attached = attach(mode == XdpMode::Native);
        if wanted == XdpMode::Auto
            && mode == XdpMode::Native
            && attached.as_ref().is_err_and(|cause| !is_taken(cause))
        {
            mode = XdpMode::Generic;
            attached = attach(false);
        }
        let attachment = attached.map_err(|cause| attach_error(nic, mode, &cause))?;
        if !attachment.is_link_back {
            return Err(Error::failed(format!(
                "the link of {nic} went down when XDP was attached, and did not come back. Pass \
                 {XDP_MODE} generic."
            )));
        }
        Ok(Self {
            _attachment: attachment,
            program,
            mode,
        })
    }

    pub fn detach(self) -> Program {
        self.program
    }
}
