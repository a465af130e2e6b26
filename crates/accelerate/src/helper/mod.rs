//! The privileged process beside the program. It is one loop, off the path of the packets.

mod log;
mod reconcile;
mod requests;
mod socket;
mod watch;

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::{Instant, SystemTime};

use shortwire_base::{Context, Error, Result};
use shortwire_datapath::XdpMode;
use shortwire_measure::{nanos, this_host, timestamp};
use shortwire_model::accelerate::Acceleration;
use shortwire_model::{DOCUMENT_VERSION, names};
use shortwire_preload::map_shared;
use shortwire_preload::protocol::Refusal;
use shortwire_preload::shared::Shared;
use shortwire_sys::divert::{Key, Target};
use shortwire_sys::netlink::Netlink;
use shortwire_sys::poll::wait_readable;
use shortwire_sys::stop::Stop;
use shortwire_sys::{handover, limits, namespace};

use crate::Options;
use crate::device::Device;
use crate::firewall::Firewall;
use crate::lanes::{Lanes, os_error};
use crate::routes::Routes;
use crate::tables::Listed;
use log::Log;
use socket::Socket;
use watch::Watch;

pub struct Helper {
    options: Options,
    /// Why the library may not get into the program.
    obstacle: Option<&'static str>,
    channel: OwnedFd,
    memory: OwnedFd,
    shared: &'static Shared,
    device: Device,
    lanes: Lanes,
    netlink: Netlink,
    namespace: u64,
    watch: Watch,
    log: Log,

    was_loaded: bool,
    /// By slot.
    sockets: BTreeMap<usize, Socket>,
    /// For sockets that have no slot yet, by cookie.
    refusals: BTreeMap<u64, Refusal>,
    /// Processes that wait at their exit, in case they are the last.
    leaving: Vec<OwnedFd>,

    is_link_usable: bool,
    routes: Routes,
    firewall: Firewall,
    groups: Vec<IpAddr>,
    /// The sockets of others that are on our sockets' ports.
    foreign: Vec<Listed>,
    /// What the XDP program has now.
    targets: BTreeMap<Key, Target>,
}

pub struct Finished {
    pub acceleration: Acceleration,
    /// The program's last process ends only when this is dropped, so its report comes first.
    _leaving: Vec<OwnedFd>,
}

impl Helper {
    /// It does all that can fail at the start, so that the program is not run then.
    pub fn new(
        options: &Options,
        channel: OwnedFd,
        obstacle: Option<&'static str>,
    ) -> Result<Self> {
        if !shortwire_preload::IS_SUPPORTED {
            return Err(Error::failed(
                "accelerate runs only on x86-64 and 64-bit ARM.",
            ));
        }
        let memory = handover::memory(c"shortwire-shared", size_of::<Shared>())
            .doing("make shared memory")?;
        let shared = map_shared(memory.as_raw_fd())
            .map_err(os_error)
            .doing("map shared memory")?;
        let device = Device::open(options, shared)?;
        let link = &device.nic.link;
        shared.header.spins.set(options.spin);
        shared.header.link_index.set(link.index);
        shared
            .header
            .takes_unfinished_checksums
            .set(device.nic.may_get_unfinished_checksums());

        // First, so that no change is missed.
        let watch = Watch::start().doing("watch the routes and the firewall")?;
        let netlink = Netlink::open().doing("open a netlink socket")?;
        let routes = Routes::read(&netlink, link).doing("read the routes")?;
        let lanes = Lanes::new(&device, shared).doing("open the sockets of the helper")?;
        routes.publish(&shared.routing);
        routes.publish(lanes.own_routing());
        Ok(Self {
            options: options.clone(),
            obstacle,
            channel,
            memory,
            shared,
            lanes,
            namespace: namespace::network_cookie().doing("identify the network namespace")?,
            watch,
            log: Log::default(),
            was_loaded: false,
            sockets: BTreeMap::new(),
            refusals: BTreeMap::new(),
            leaving: Vec::new(),
            is_link_usable: true,
            routes,
            firewall: Firewall::read(&netlink, link),
            groups: Vec::new(),
            foreign: Vec::new(),
            targets: BTreeMap::new(),
            netlink,
            device,
        })
    }

    /// Takes out those that have closed their end of the channel.
    fn take_leavers(&mut self) -> Vec<OwnedFd> {
        let has_closed = |asker: &mut OwnedFd| {
            !handover::receive(asker.as_fd(), &mut [0])
                .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        };
        self.leaving.extract_if(.., has_closed).collect()
    }

    /// Until the program has ended, or we are told to.
    fn serve(&mut self, stop: &Stop) -> io::Result<()> {
        while !stop.is_raised() {
            let [routing, nftables, traffic_control] = self.watch.monitors();
            let leaver = self.leaving.first().map(AsFd::as_fd);
            let sources = [
                Some(self.channel.as_fd()),
                Some(stop.as_fd()),
                leaver,
                routing,
                nftables,
                traffic_control,
            ];
            let [has_requests, _, _, news @ ..] =
                wait_readable(sources, Some(nanos(self.time_to_next_look())))?;
            self.look(news);
            let leavers = self.take_leavers();
            if (has_requests || !leavers.is_empty()) && !self.answer_requests() {
                self.leaving.extend(leavers);
                break;
            }
        }
        Ok(())
    }

    fn note_on_absent_sockets(&self) -> String {
        let program = self.options.program.to_string_lossy();
        match self.obstacle {
            Some(obstacle) => format!("{program} ran as it always does: {obstacle}."),
            None if self.was_loaded => {
                format!("{program} bound or read no UDP socket through the C library.")
            }
            None => format!(
                "The library was not loaded into {program}. A file with capabilities ignores \
                 LD_PRELOAD."
            ),
        }
    }

    pub fn run(mut self, say: fn(&str)) -> Result<Finished> {
        let (started_at, started) = (SystemTime::now(), Instant::now());
        limits::raise_descriptor_limit();
        let stop = Stop::new()
            .and_then(|stop| stop.raise_on_signals().map(|()| stop))
            .doing("handle signals")?;
        self.log.start(say);
        if let Some(obstacle) = self.obstacle {
            self.log.notice(format!(
                "{} goes through the kernel: {obstacle}.",
                self.options.program.to_string_lossy()
            ));
        }
        let served = self.serve(&stop);
        let slots: Vec<usize> = self.sockets.keys().copied().collect();
        self.close(&slots);
        self.shared.header.lease_ns.set(0);
        served.doing("wait for the program")?;

        let absent = self.note_on_absent_sockets();
        let Self {
            options,
            device,
            log,
            leaving,
            ..
        } = self;
        let xdp_mode = if device.attached.mode == XdpMode::Native {
            names::XdpMode::Native
        } else {
            names::XdpMode::Generic
        };
        let queues = device.queues.len() as u32;
        drop(device);
        let (sockets, left_out) = log.finish();
        let notes = [
            sockets.is_empty().then_some(absent),
            (left_out > 0).then(|| format!("{left_out} sockets with less traffic are not listed.")),
        ];
        let acceleration = Acceleration {
            version: DOCUMENT_VERSION,
            started_at: timestamp(started_at),
            duration_ns: nanos(started.elapsed()),
            program: options.program.to_string_lossy().into(),
            interface: options.interface,
            xdp_mode,
            zero_copy: options.zero_copy,
            queues,
            spin: options.spin,
            sockets,
            host: this_host(),
            notes: notes.into_iter().flatten().collect(),
        };
        Ok(Finished {
            acceleration,
            _leaving: leaving,
        })
    }
}
