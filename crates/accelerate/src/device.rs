//! The interface: our XDP program on it, and the frames of each of its queues.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use shortwire_base::parameter::{INTERFACE, XDP_MODE, ZERO_COPY};
use shortwire_base::{Context, Error, Result};
use shortwire_datapath::{Attached, Nic, XdpMode, bind_queue};
use shortwire_model::names;
use shortwire_preload::lane::Queue;
use shortwire_preload::shared::{MAX_LANES, MAX_QUEUES, QueueState, Shared, TX_FRAMES};
use shortwire_sys::divert::QueueFrames;
use shortwire_sys::ethtool;
use shortwire_sys::xdp::Program;
use shortwire_sys::xsk::{Binding, FRAME_SIZES};

use crate::Options;

/// A longer packet goes through the kernel.
const LONGEST_PACKET: u32 = 1500;
/// The frames for receiving, which a queue's lanes share. Many queues each get fewer packets.
const RX_FRAMES: u32 = 4096;
const RX_FRAMES_OF_MANY_QUEUES: u32 = 2048;
const MANY_QUEUES: u32 = 8;

pub struct DeviceQueue {
    pub frames: QueueFrames,
    pub rings: Queue,
    pub can_send: bool,
}

pub struct Device {
    /// First, so that it is detached before the queues are let go.
    pub attached: Attached,
    pub nic: Nic,
    pub queues: Vec<DeviceQueue>,
    /// How many of them it has without a program.
    pub usual_queues: usize,
}

/// On the others, an AF_XDP socket would miss packets, or get some that the kernel hands elsewhere.
fn check_kind(nic: &Nic) -> Result<()> {
    if nic.link.master.is_some() {
        return Err(Error::failed(format!(
            "cannot accelerate on {nic}: it is part of a bond, a bridge or a VRF, which has its \
             addresses."
        )));
    }
    match nic.link.kind.as_deref() {
        None | Some("veth" | "vlan") => Ok(()),
        Some(kind) => Err(Error::failed(format!(
            "cannot accelerate on {nic}, whose kind is {kind}. Give {INTERFACE} a NIC, a VLAN or \
             a veth."
        ))),
    }
}

fn mode(nic: &Nic, wanted: names::XdpMode) -> Result<XdpMode> {
    nic.mode_for_sockets(match wanted {
        // In generic mode, the datagrams that a local sender passed to UDP_SEGMENT arrive as one.
        names::XdpMode::Auto if nic.is_veth() => XdpMode::Native,
        names::XdpMode::Auto => XdpMode::Auto,
        names::XdpMode::Native => XdpMode::Native,
        names::XdpMode::Generic => XdpMode::Generic,
    })
}

fn bind(binding: Binding, state: &'static QueueState) -> io::Result<(QueueFrames, Queue)> {
    state.frame_size.set(binding.frame_size as u32);
    state.rx_frames.set(binding.rx_frames);
    state.is_zero_copy.set(binding.zero_copy);
    let mut rings = None;
    let bound = QueueFrames::bind(binding, |socket: BorrowedFd<'_>, file| {
        let mapped = Queue::map(state, socket.as_raw_fd(), file.as_raw_fd())
            .map_err(crate::lanes::os_error)?;
        rings.insert(mapped).deal_frames();
        Ok(())
    });
    match (bound, rings) {
        (Ok(frames), Some(rings)) => Ok((frames, rings)),
        (bound, rings) => {
            rings.inspect(Queue::blank);
            Err(bound.err().unwrap_or(io::ErrorKind::Other.into()))
        }
    }
}

impl Device {
    pub fn open(options: &Options, shared: &'static Shared) -> Result<Self> {
        let nic = Nic::for_accelerate(&options.interface)?;
        check_kind(&nic)?;
        let count_queues = || nic.queues().min(MAX_QUEUES as u32);
        let usual_count = count_queues();
        let transmit_queues =
            ethtool::Device::open(&nic.link.name).and_then(|device| device.queues());
        let transmit_queues = transmit_queues.map_or(usual_count, |[_, transmit]| transmit);

        let attach = |count: u32| {
            let program = Program::divert(nic.mac, count, LONGEST_PACKET, MAX_LANES as u32);
            Attached::new(program, &nic, mode(&nic, options.xdp_mode)?, false)
        };
        let mut attached = attach(usual_count)?;
        // virtio adds queues for a program, and without an RSS table the hypervisor uses them too.
        let count = count_queues();
        if count != usual_count {
            drop(attached);
            attached = attach(count)?;
        }
        if options.zero_copy && attached.mode != XdpMode::Native {
            return Err(Error::failed(format!(
                "{ZERO_COPY} needs {XDP_MODE} native, which {nic} doesn't run in."
            )));
        }
        let [small_frame, large_frame] = FRAME_SIZES;
        let rx_frames = if count > MANY_QUEUES {
            RX_FRAMES_OF_MANY_QUEUES
        } else {
            RX_FRAMES
        };
        let mut queues = Vec::new();
        for (queue, state) in (0..count).zip(&shared.queues) {
            let mut binding = Binding {
                tx_frames: TX_FRAMES,
                link_index: nic.link.index,
                queue,
                frame_size: small_frame,
                rx_frames,
                zero_copy: false,
            };
            if options.zero_copy {
                // The NIC's own ring is filled from ours, with frames that must hold its MTU.
                let rx_frames = (rx_frames + nic.ring_size()).next_power_of_two();
                binding = Binding {
                    frame_size: large_frame,
                    rx_frames,
                    zero_copy: true,
                    ..binding
                };
            }
            let (frames, rings) =
                bind_queue(queue, &nic, || bind(binding, state)).map_err(|error| {
                    if options.zero_copy && error.os_error == Some(libc::EOPNOTSUPP) {
                        return Error::failed(format!(
                            "the driver of {nic} has no zero-copy mode: drop {ZERO_COPY}."
                        ));
                    }
                    error
                })?;
            // The library maps the rings of sockets that are bound already.
            let again = Queue::map(state, frames.socket.as_raw_fd(), frames.file.as_raw_fd());
            again
                .map_err(crate::lanes::os_error)
                .doing("share an AF_XDP socket, which needs Linux 6.4")?
                .blank();
            queues.push(DeviceQueue {
                frames,
                rings,
                can_send: queue < transmit_queues,
            });
        }
        Ok(Self {
            attached,
            nic,
            queues,
            usual_queues: usual_count.min(count) as usize,
        })
    }
}
