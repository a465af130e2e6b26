//! Plans the driver's offloads, pause frames, hashing and coalescing.

use shortwire_model::names::Goal;
use shortwire_model::setting::Knob;
use shortwire_model::snapshot::Values;

use super::{Planner, Why};
use crate::drivers;
use crate::tune::values::switch;

fn field(values: &Option<Values>, name: &str) -> Option<u64> {
    values.as_ref()?.get(name).copied()
}

fn switch_field(values: &Option<Values>, name: &str) -> Option<String> {
    Some(switch(field(values, name)? == 1))
}

impl Planner<'_> {
    /// What may reset the link, and so comes before the queues.
    pub(super) fn link(&mut self) {
        let why = Why {
            reason: "LRO holds packets back to join them.",
            risk: "Bulk TCP costs more CPU.",
        };
        self.offload(Knob::Lro, "rx-lro", false, why);
        if self.request.goal == Goal::Latency {
            self.no_pause_frames();
        }
    }

    pub(super) fn driver(&mut self, queues: usize) {
        let why = Why {
            reason: "Small requests from many clients can't be joined.",
            risk: "Bulk TCP, virtual machines and UDP_GRO get much slower.",
        };
        self.offload(Knob::Gro, "rx-gro", false, why);
        if queues > 1 {
            self.hashing();
        }
        if self.request.goal == Goal::Latency {
            self.no_coalescing();
        }
    }

    /// An offload that is fixed at the other value counts as not offered.
    fn offload(&mut self, knob: Knob, name: &str, on: bool, why: Why) {
        let offloads = self.nic.offloads.as_ref();
        let old = match offloads.and_then(|offloads| offloads.get(name)) {
            Some(offload) if !offload.is_fixed || offload.is_on == on => {
                Some(switch(offload.is_on))
            }
            _ => None,
        };
        self.want(knob.key(), old, switch(on), why);
    }

    fn no_pause_frames(&mut self) {
        let why = Why {
            reason: "A pause frame stops every flow on the link.",
            risk: "Resets the link. A burst is dropped, and RDMA needs pause frames.",
        };
        let old = |name| switch_field(&self.nic.pause, name);
        if !drivers::of(self.nic).has_fixed_pause_autoneg {
            self.want(Knob::PauseAutoneg.key(), old("autoneg"), "off", why);
        }
        self.want(Knob::PauseRx.key(), old("rx"), "off", why);
        self.want(Knob::PauseTx.key(), old("tx"), "off", why);
    }

    fn hashing(&mut self) {
        let why = Why {
            reason: "The NIC's hash spares the kernel its own.",
            risk: "None.",
        };
        self.offload(Knob::Rxhash, "rx-hashing", true, why);

        let why = Why {
            reason: "Clients that share an address are spread over the queues too.",
            risk: "Fragments may be reordered against whole datagrams.",
        };
        for (knob, flow) in [(Knob::HashUdp4, "udp4"), (Knob::HashUdp6, "udp6")] {
            let letters = self.nic.hash_fields.as_ref().and_then(|all| all.get(flow));
            let old = letters.filter(|letters| !letters.is_empty()).cloned();
            self.want(knob.key(), old, "sdfn", why);
        }
    }

    fn no_coalescing(&mut self) {
        let why = Why {
            reason: "A packet's interrupt comes at once.",
            risk: "More interrupts: less throughput, and a flood does more harm.",
        };
        let adapts = switch_field(&self.nic.coalescing, "adaptive_rx");
        self.want(Knob::AdaptiveRx.key(), adapts, "off", why);
        let usecs = field(&self.nic.coalescing, "rx_usecs").map(|usecs| usecs.to_string());
        self.want(Knob::RxUsecs.key(), usecs, 0, why);
    }
}
