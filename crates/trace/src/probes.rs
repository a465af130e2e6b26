//! Loading a set of probes, with what this kernel lacks left out, and switching it on and off.

use std::io;
use std::os::fd::OwnedFd;

use shortwire_base::{Context, Result};
use shortwire_sys::namespace::Network;
use shortwire_sys::trace::{Filter, LOCAL_IN, LOCAL_OUT, Probe, Tracer};

pub const DEFAULT: [&str; 8] = [
    "sys_enter",
    "net_dev_queue",
    "net_dev_start_xmit",
    "netif_receive_skb",
    "sk_data_ready",
    "sched_waking",
    "sched_switch",
    "sock_recv_length",
];
pub const DETAIL: [&str; 7] = [
    LOCAL_OUT,
    "net_dev_xmit",
    "netif_rx",
    "napi_gro_receive_entry",
    LOCAL_IN,
    "sched_wakeup",
    "sys_exit",
];
const DROPS: &str = "kfree_skb";
/// Without these there is no message to follow.
const ESSENTIAL: [&str; 2] = ["net_dev_queue", "netif_receive_skb"];

pub struct Probes {
    pub tracer: Tracer,
    networks: Vec<Network>,
    loaded: Vec<Probe>,
    links: Vec<OwnedFd>,
    /// It costs nothing until a packet is dropped, so it stays on.
    drop_link: Option<OwnedFd>,
    pub notes: Vec<String>,
}

/// Says why BPF can't be used, to follow "because".
pub fn refusal(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "BPF tracing needs root, or CAP_BPF and CAP_PERFMON".into()
        }
        _ => format!("BPF tracing failed: {error}"),
    }
}

impl Probes {
    /// `networks` are those that `filter` names.
    pub fn load(
        filter: &Filter,
        networks: Vec<Network>,
        names: &[&'static str],
    ) -> io::Result<Self> {
        let tracer = Tracer::new(filter)?;
        let mut probes = Self {
            tracer,
            networks,
            loaded: Vec::new(),
            links: Vec::new(),
            drop_link: None,
            notes: Vec::new(),
        };
        let mut missing = probes.load_each(filter, names)?;
        missing.extend(probes.remove_refused_hooks());
        if !missing.is_empty() {
            probes.notes.push(format!(
                "Some stages are merged, because this kernel offers no probe at {}.",
                missing.join(", ")
            ));
        }
        if !shortwire_sys::namespace::has_host_pids() {
            let note = "Process ids are those of the outer host, since this is a PID namespace of \
                        its own.";
            probes.notes.push(note.into());
        }
        match probes.tracer.load(DROPS).and_then(|probe| probe.attach()) {
            Ok(link) => probes.drop_link = Some(link),
            Err(_) => probes
                .notes
                .push("This kernel gives no reasons for drops: that needs Linux 5.17.".into()),
        }
        Ok(probes)
    }

    /// Loads the probes that this kernel has, and returns the names of the others.
    fn load_each(&mut self, filter: &Filter, names: &[&'static str]) -> io::Result<Vec<String>> {
        // Our own threads sleep only on their socket, so their wait begins when the message is
        // queued. Where a probe sees that, `sched_waking` adds nothing.
        let sees_queueing = self.tracer.has_tracepoint("sk_data_ready");
        let skips_waking = sees_queueing && filter.target.is_some() && names == DEFAULT;
        let mut missing = Vec::new();
        for &name in names {
            if name == "sched_waking" && skips_waking {
                continue;
            }
            match self.tracer.load(name) {
                Ok(probe) => self.loaded.push(probe),
                Err(error) if ESSENTIAL.contains(&name) => return Err(error),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    missing.push(name.to_owned())
                }
                Err(error) => missing.push(format!("{name} ({error})")),
            }
        }
        Ok(missing)
    }

    /// A netfilter program may load and still be refused its hook. Returns the names of those.
    fn remove_refused_hooks(&mut self) -> Vec<String> {
        let mut refused = Vec::new();
        for probe in std::mem::take(&mut self.loaded) {
            if is_hook(&probe)
                && let Err(error) = self.link(&probe)
            {
                refused.push(format!("{} ({error})", probe.name));
            } else {
                self.loaded.push(probe);
            }
        }
        refused
    }

    fn link(&self, probe: &Probe) -> io::Result<Vec<OwnedFd>> {
        if !is_hook(probe) {
            return Ok(vec![probe.attach()?]);
        }

        self.networks
            .iter()
            .map(|network| network.visit(|| probe.attach())?)
            .collect()
    }

    pub fn attach(&mut self) -> Result<()> {
        for probe in &self.loaded {
            let links = self
                .link(probe)
                .doing(format_args!("attach the probe at {}", probe.name))?;
            self.links.extend(links);
        }
        Ok(())
    }

    pub fn detach(&mut self) {
        self.links.clear();
    }

    pub fn has(&self, name: &str) -> bool {
        self.loaded.iter().any(|probe| probe.name == name)
    }

    pub fn sees_drops(&self) -> bool {
        self.drop_link.is_some()
    }

    pub fn names(&self) -> Vec<String> {
        let mut names: Vec<String> = self.loaded.iter().map(|probe| probe.name.into()).collect();
        if self.sees_drops() {
            names.push(DROPS.into());
        }
        names
    }
}

fn is_hook(probe: &Probe) -> bool {
    [LOCAL_OUT, LOCAL_IN].contains(&probe.name)
}
