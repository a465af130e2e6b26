//! The `af-xdp` wire: a socket on each of a worker's queues, fed by our redirecting program.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use shortwire_base::parameter::IO;
use shortwire_base::{Context, Error, Result};
use shortwire_sys::poll::PollList;
use shortwire_sys::xsk::{self, Binding, FRAME_SIZES, HEADROOM, TX_FRAMES, XskReceiver, XskSender};
use shortwire_sys::{clock, sockopt, stop::Stop};

use super::nic::Nic;
use super::port::Ports;
use super::program::Attached;
use super::wire::{Failures, Outlet, Wire};
use crate::seam::Wait;
use crate::udp::send_failure;
use crate::{Io, Options, Report, XdpMode, release, sockets};
use shortwire_frame::{Frame, MAX_LINK_HEADER};

/// The receive frames of a worker, over all its queues, and the fewest that one queue gets.
const RX_FRAMES: u32 = 2048;
const MIN_FRAMES: u32 = 512;
/// The kernel frees a closed socket's queue in the background, so a run that follows another has to
/// wait for it.
const QUEUE_PATIENCE: Duration = Duration::from_secs(5);
/// How soon to try again when the kernel has not taken all our frames, and when it takes none, as
/// on a link that is down.
const RETRY_NS: u64 = 20_000;
const REFUSED_RETRY_NS: u64 = 1_000_000;

pub struct XskOutlet {
    sender: XskSender,
    /// Set while the kernel refuses to send. A frame can't be taken back out of the ring, so no
    /// more are put in.
    refusal: Option<&'static str>,
}

/// A device that has our program.
pub struct Redirected {
    pub nic: Nic,
    pub attached: Attached,
    /// Those that it had before. virtio adds more for a program, and a socket on one of them sends
    /// nothing (`virtnet_xdp_set`).
    pub transmit_queues: u32,
}

/// What all workers' wires have in common. The programs stay attached until the last of them is
/// closed.
pub struct Shared {
    /// The interface, or the members of a bond.
    pub devices: Vec<Redirected>,
    pub ports: Ports,
}

#[derive(Clone, Copy, PartialEq)]
pub struct QueueId {
    device: usize,
    queue: u32,
}

impl Shared {
    /// The queues that can transmit, with those of the devices that may send first.
    pub fn queues(&self) -> Vec<QueueId> {
        let mut ids = Vec::new();
        for (device, redirected) in self.devices.iter().enumerate() {
            for queue in 0..redirected.transmit_queues {
                ids.push(QueueId { device, queue });
            }
        }
        ids
    }

    /// How many of them are on a device that may send.
    pub fn sending_queues(&self) -> usize {
        let sending = self.devices.iter().filter(|device| device.nic.can_send());
        sending
            .map(|device| device.transmit_queues as usize)
            .sum::<usize>()
            .max(1)
    }

    /// The queues that only receive, and whose replies leave by `id`.
    fn dependants(&self, id: QueueId) -> impl Iterator<Item = QueueId> {
        let device = &self.devices[id.device];
        let queues = (id.queue..device.nic.queues()).step_by(device.transmit_queues as usize);
        queues.skip(1).map(move |queue| QueueId { queue, ..id })
    }
}

pub struct XdpWire {
    /// Each with the outlet for its replies.
    queues: Vec<(XskReceiver, usize)>,
    outlets: Vec<XskOutlet>,
    /// How many of them, from the first, a client may send on.
    sending_queues: usize,
    /// The queue that the current batch came from.
    current: usize,
    /// The queues, then the request to stop, and what else ends a sleep.
    list: PollList,
    _stop: Stop,
    busy_poll_ns: Option<u64>,
    mtu: usize,
    is_virtual: bool,
    /// One wire reports what all share.
    is_first: bool,
    shared: Arc<Shared>,
}

/// Waits for a queue that an earlier run still holds, and explains a failure.
pub fn bind_queue<T>(queue: u32, nic: &Nic, bind: impl FnMut() -> io::Result<T>) -> Result<T> {
    release::wait_for(libc::EBUSY, QUEUE_PATIENCE, bind).map_err(|cause| {
        let fix = match cause.raw_os_error() {
            Some(libc::EBUSY) => "Another program has an AF_XDP socket on it: `ss --xdp` names it.",
            Some(libc::ENOBUFS | libc::ENOMEM) => {
                "Its frames are locked in memory: raise `ulimit -l`, or grant CAP_IPC_LOCK."
            }
            Some(libc::EAFNOSUPPORT) => {
                &format!("This kernel was built without CONFIG_XDP_SOCKETS: use {IO} af-packet.")
            }
            _ => "",
        };
        Error::cannot(
            format_args!("open an AF_XDP socket on queue {queue} of {nic}"),
            &cause,
            fix,
        )
    })
}

fn payload_room(frame_size: usize) -> usize {
    frame_size - HEADROOM - MAX_LINK_HEADER
}

/// Opens a queue with zero-copy if that is wanted
/// and can be had.
fn open_queue(
    device: &Redirected,
    queue: u32,
    frames: Frames,
    options: &Options,
) -> Result<(XskReceiver, XskSender)> {
    let Redirected { nic, attached, .. } = device;
    nic.require_transmit_queues()?;
    let [small_frame, large_frame] = FRAME_SIZES;
    let frame_size = if nic.link.mtu > payload_room(small_frame) {
        large_frame
    } else {
        small_frame
    };
    let copying = Binding {
        link_index: nic.link.index,
        queue,
        frame_size,
        rx_frames: frames.rx,
        tx_frames: frames.tx,
        zero_copy: false,
    };
    if options.zero_copy && attached.mode == XdpMode::Native && !nic.is_veth() {
        // The NIC's ring is filled from ours. An 82599 rounds a buffer down to whole KiB, so it
        // would drop frames above 1,024 bytes that fit in the smaller size
        // (`ixgbe_configure_srrctl`).
        let rx_frames = (frames.rx + nic.ring_size()).next_power_of_two();
        let direct = Binding {
            frame_size: large_frame,
            rx_frames,
            tx_frames: TX_FRAMES,
            zero_copy: true,
            ..copying
        };
        if let Ok(socket) = bind_queue(queue, nic, || xsk::bind(direct)) {
            return Ok(socket);
        }
    }
    bind_queue(queue, nic, || xsk::bind(copying))
}

fn prefer_busy_polling(receiver: &XskReceiver, duration: Duration, batch: usize) -> io::Result<()> {
    let fd = receiver.as_fd();
    sockopt::PREFER_BUSY_POLL.set(fd, 1)?;
    sockopt::BUSY_POLL.set(fd, duration.as_micros() as i32)?;
    sockopt::BUSY_POLL_BUDGET.set(fd, batch as i32)
}

/// Opens a queue's socket, and has the program send the queue's packets to it.
fn serve_queue(
    shared: &Shared,
    id: QueueId,
    frames: Frames,
    options: &Options,
) -> Result<(XskReceiver, XskSender)> {
    let device = &shared.devices[id.device];
    let (receiver, sender) = open_queue(device, id.queue, frames, options)?;
    sockets::enlarge_send_buffer(receiver.socket()).doing("set a socket's options")?;
    if let Some(duration) = options.busy_poll {
        prefer_busy_polling(&receiver, duration, options.batch)
            .doing("turn on preferred busy polling")?;
    }
    let program = &device.attached.program;
    program
        .set_socket(id.queue, receiver.as_fd())
        .doing(format_args!("send queue {} to its socket", id.queue))?;
    Ok((receiver, sender))
}

/// How many frames a queue has in each direction.
#[derive(Clone, Copy)]
struct Frames {
    rx: u32,
    tx: u32,
}

impl Frames {
    /// `most_in_flight` is set for a client.
    fn for_each_of(queues: usize, most_in_flight: Option<usize>, batch: usize) -> Self {
        let share = (RX_FRAMES / (queues as u32).next_power_of_two()).max(MIN_FRAMES);
        let room_for = |frames: usize, most: u32| {
            (frames.min(most as usize) as u32)
                .next_power_of_two()
                .max(MIN_FRAMES)
        };
        match most_in_flight {
            // Twice the window leaves room for replies that come after their request was given up.
            Some(most) => Self {
                rx: room_for(2 * most, share),
                tx: room_for(most.max(4 * batch), TX_FRAMES),
            },
            None => Self {
                rx: share,
                tx: TX_FRAMES,
            },
        }
    }
}

impl XdpWire {
    /// A sleep also ends when `bell` is readable. It must stay open as long as the wire.
    pub(super) fn open(
        shared: &Arc<Shared>,
        queue_ids: &[QueueId],
        most_in_flight: Option<usize>,
        bell: Option<BorrowedFd<'_>>,
        options: &Options,
        stop: &Stop,
    ) -> Result<Self> {
        let frames = Frames::for_each_of(queue_ids.len(), most_in_flight, options.batch);
        let mut queues = Vec::new();
        let mut outlets = Vec::new();
        for (outlet, &id) in queue_ids.iter().enumerate() {
            let (receiver, sender) = serve_queue(shared, id, frames, options)?;
            queues.push((receiver, outlet));
            outlets.push(XskOutlet {
                sender,
                refusal: None,
            });
            for dependant in shared.dependants(id) {
                let (receiver, _) = serve_queue(shared, dependant, frames, options)?;
                queues.push((receiver, outlet));
            }
        }
        let nic = &shared.devices[0].nic;
        let fds = queues.iter().map(|(receiver, _)| receiver.as_fd());
        let can_send = |id: &&QueueId| shared.devices[id.device].nic.can_send();
        Ok(Self {
            list: PollList::new(fds.chain([stop.as_fd()]).chain(bell)),
            _stop: stop.clone(),
            queues,
            outlets,
            sending_queues: queue_ids.iter().filter(can_send).count().max(1),
            current: 0,
            busy_poll_ns: options.busy_poll.map(|duration| duration.as_nanos() as u64),
            mtu: nic.link.mtu.min(payload_room(FRAME_SIZES[1])),
            is_virtual: shared
                .devices
                .iter()
                .any(|device| device.nic.may_get_unfinished_checksums()),
            is_first: queue_ids.iter().any(|id| (id.device, id.queue) == (0, 0)),
            shared: Arc::clone(shared),
        })
    }

    /// The place, among those that it was opened with, of the queue that answers for the batch.
    pub(super) fn current_outlet(&self) -> usize {
        self.queues[self.current].1
    }

    #[inline]
    fn has_unsent(&self) -> bool {
        self.outlets.iter().any(|outlet| outlet.sender.has_unsent())
    }

    /// Looks at each queue once, starting after the last that had frames.
    #[inline]
    fn poll_queues(&mut self, most: usize) -> bool {
        for _ in 0..self.queues.len() {
            self.current = if self.current + 1 == self.queues.len() {
                0
            } else {
                self.current + 1
            };
            let receiver = &mut self.queues[self.current].0;
            if receiver.fetch(most) > 0 {
                return true;
            }
            if self.busy_poll_ns.is_some() || receiver.needs_wakeup() {
                receiver.wake_driver();
            }
        }
        false
    }

    fn sleep(&mut self, most: usize, mut timeout_ns: Option<u64>) -> io::Result<bool> {
        if let Some(busy_poll_ns) = self.busy_poll_ns {
            let ns = busy_poll_ns.min(timeout_ns.unwrap_or(u64::MAX));
            let end = clock::now_ns() + ns;
            while clock::now_ns() < end {
                if self.poll_queues(most) {
                    return Ok(true);
                }
            }
            timeout_ns = timeout_ns.map(|timeout| timeout - ns);
        }
        self.list.wait(timeout_ns)?;
        if self.list.take_ready(self.queues.len()) {
            self.list.remove(self.queues.len());
        }
        Ok(self.poll_queues(most))
    }
}

impl Outlet for XskOutlet {
    #[inline]
    fn space(&mut self) -> std::result::Result<&mut [u8], &'static str> {
        match self.refusal {
            Some(reason) => Err(reason),
            None => self.sender.space().ok_or("tx_ring_full"),
        }
    }

    #[inline]
    fn commit(&mut self, len: usize, token: u64) {
        self.sender.commit(len, token);
    }
}

impl Wire for XdpWire {
    type Outlet = XskOutlet;

    #[inline]
    fn fetch(&mut self, most: usize, wait: Wait, failures: &mut Failures) -> io::Result<bool> {
        self.queues[self.current].0.release();
        let timeout_ns = wait.timeout_ns();
        if self.has_unsent() {
            self.flush(failures);
        }
        if self.poll_queues(most) {
            return Ok(true);
        }
        if self.has_unsent() {
            // A poll would send the rest too, but would not report a drop (`xsk_poll`).
            let is_refused = self.outlets.iter().any(|outlet| outlet.refusal.is_some());
            let pause_ns = if is_refused {
                REFUSED_RETRY_NS
            } else {
                RETRY_NS
            };
            thread::sleep(Duration::from_nanos(
                timeout_ns.unwrap_or(pause_ns).min(pause_ns),
            ));
            return Ok(false);
        }
        Ok(timeout_ns != Some(0) && self.sleep(most, timeout_ns)?)
    }

    #[inline]
    fn visit(&mut self, mut visit: impl FnMut(Frame<'_>, &mut XskOutlet)) {
        let (receiver, outlet) = &mut self.queues[self.current];
        let outlet = &mut self.outlets[*outlet];
        for bytes in receiver.frames() {
            let frame = Frame {
                may_be_unfinished: self.is_virtual,
                ..Frame::new(bytes)
            };
            visit(frame, outlet);
        }
    }

    #[inline]
    fn outlet(&mut self, flow: usize) -> &mut XskOutlet {
        let queue = if self.sending_queues == 1 {
            0
        } else {
            flow % self.sending_queues
        };
        &mut self.outlets[queue]
    }

    #[inline]
    fn flush(&mut self, failures: &mut Failures) {
        for outlet in &mut self.outlets {
            if !outlet.sender.has_unsent() {
                continue;
            }
            let flushed = outlet
                .sender
                .flush(|token| failures.add(token, "queue_drop"));
            outlet.refusal = flushed.err().map(|error| send_failure(&error));
        }
    }

    #[inline]
    fn mtu(&self) -> usize {
        self.mtu
    }

    fn describe(&mut self, report: &mut Report) {
        let statistics: Vec<_> = self
            .queues
            .iter()
            .filter_map(|(receiver, _)| receiver.statistics().ok())
            .collect();
        let sum = |field: fn(&libc::xdp_statistics) -> u64| statistics.iter().map(field).sum();
        report.rings = vec![
            ("rx_dropped", sum(|counts| counts.rx_dropped)),
            ("rx_ring_full", sum(|counts| counts.rx_ring_full)),
            (
                "rx_fill_ring_empty",
                sum(|counts| counts.rx_fill_ring_empty_descs),
            ),
            ("rx_invalid", sum(|counts| counts.rx_invalid_descs)),
            ("tx_invalid", sum(|counts| counts.tx_invalid_descs)),
        ];
        // The kernel's rx_dropped is packets that found no free frame, or didn't fit in one.
        report.receive_drops.add(
            "rx_ring_full",
            sum(|counts| counts.rx_dropped + counts.rx_ring_full),
        );
        if self.is_first {
            report
                .receive_drops
                .add("reached_kernel", self.shared.ports.reached_kernel());
        }
        report.io = Io::AfXdp;
        report.xdp_mode = Some(self.shared.devices[0].attached.mode);
        report.zero_copy = Some(
            self.outlets
                .iter()
                .all(|outlet| outlet.sender.is_zero_copy()),
        );
        report.queues = Some(self.queues.len());
        report.can_busy_poll = self
            .queues
            .iter()
            .any(|(receiver, _)| sockets::has_napi(receiver.socket()));
    }
}
