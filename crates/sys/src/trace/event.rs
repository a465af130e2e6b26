//! What a probe reports: `struct event` of bpf/trace.h.

/// A point on a message's path, in path order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Point {
    /// The transport layer has handed the packet to IP.
    #[default]
    LocalOut,
    /// It is about to enter the device's queue.
    Queue,
    /// The driver is given it.
    Transmit,
    /// The driver has returned.
    Transmitted,
    /// The receiving driver passes it on.
    Interrupt,
    /// The kernel's receive path starts on it.
    Arrive,
    /// IP hands it to the transport layer.
    LocalIn,
    /// It is in the socket.
    Enqueue,
    /// A thread that uses a watched socket gets a CPU.
    Run,
    /// It has been copied to the application.
    Read,
    /// The call that read it returns.
    Return,
    Drop,
    /// A task gives up the CPU that it has held since `since_ns`. From here on, events flow also
    /// while paused.
    Held,
    /// A watched thread ends an activity that began at `since_ns`.
    Span,
    /// A thread deals with what has waited for it since `since_ns`.
    Stall,
}

/// What a thread does: `enum activity` of bpf/stalls.h.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activity {
    #[default]
    Running,
    Sleeping,
    /// By a signal, a debugger or the cgroup freezer.
    Stopped,
    /// Ready to run, and without a CPU.
    Preempted,
    Throttled,
}

impl Activity {
    pub const ALL: [Self; 5] = [
        Self::Running,
        Self::Sleeping,
        Self::Stopped,
        Self::Preempted,
        Self::Throttled,
    ];

    pub(super) fn from_code(code: u32) -> Self {
        Self::ALL.get(code as usize).copied().unwrap_or_default()
    }
}

/// A field that says nothing at an event's point is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Event {
    pub point: Point,
    /// On `CLOCK_MONOTONIC`.
    pub ns: u64,
    pub cpu: u16,
    /// For a drop: whether it was a request.
    pub at_server: bool,
    pub thread: u32,
    /// The packet's address in the kernel. At `Enqueue` it is the last one in a UDP socket, and at
    /// `Read` the first one left there.
    pub buffer: u64,
    pub device: u32,
    /// A UDP socket's inode.
    pub socket: u64,
    /// Hashes of the client's address, of the bytes where an id may be, and of the payload's bytes
    /// 3 to 64. The last two are 0 where the payload can't be read. Over TCP, `id` is the
    /// sequence number of the first byte. At a `Stall` of `watch`, `flow` is the port's place in
    /// its list.
    pub flow: u32,
    pub id: u32,
    pub digest: u32,
    /// The payload's first two bytes.
    pub serial: u16,
    /// Whether the payload is of a protocol whose id we know.
    pub has_known_id: bool,
    /// The datagrams in a UDP train.
    pub datagrams: u16,
    /// The bytes of a TCP segment or read.
    pub length: u32,
    /// At a TCP `Read`: whether the connection has had exactly one segment more than it has sent.
    pub is_balanced: bool,
    /// At `Queue`: when the thread last entered a call that sends. At `Run`: since when it has
    /// waited for a CPU.
    pub since_ns: u64,
    /// How often the thread has gone to sleep so far.
    pub sleeps: u32,
    pub peeked: bool,
    /// At `Read` it is the reader, and at `Run` the one that had the CPU.
    pub task: Task,
    pub wake: Wake,
    /// At `Drop`: the kernel's code for the reason, and the address of the code that dropped it.
    pub cause: (u32, u64),
    /// At `Span`, with the CPU that the thread last left.
    pub activity: Activity,
    pub left_cpu: u16,
    /// At `Stall`: whether the request had been read already, and since when the thread has been
    /// running.
    pub was_in_hand: bool,
    pub running_since_ns: u64,
}

/// Process 0 is an idle CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Task {
    pub process: u32,
    pub name: [u8; 16],
}

impl Task {
    pub fn name(&self) -> String {
        crate::text::from_buffer(&self.name)
    }
}

/// The rest of a `Run`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wake {
    /// If not, it was preempted.
    pub slept: bool,
    /// When it was last put on a run queue.
    pub woken_ns: u64,
    /// The thread that had the CPU, and since when.
    pub holder: u32,
    pub held_since_ns: u64,
}

pub(super) const WORDS: usize = 10;

/// By their numbers in an event.
const POINTS: [Point; 15] = {
    use Point::*;
    [
        LocalOut,
        Queue,
        Transmit,
        Transmitted,
        Interrupt,
        Arrive,
        LocalIn,
        Enqueue,
        Run,
        Read,
        Return,
        Drop,
        Held,
        Span,
        Stall,
    ]
};

// The bits of an event's flags.
const AT_SERVER: u8 = 1;
const PEEKED: u8 = 2;
const SLEPT: u8 = 4;
const KNOWN_ID: u8 = 8;
const BALANCED: u8 = 16;
const IN_HAND: u8 = 32;

impl Event {
    pub(super) fn parse(words: [u64; WORDS]) -> Option<Self> {
        use Point::*;
        let [ns, buffer, socket, since_ns, ..] = words;
        let bytes = words.map(u64::to_ne_bytes);
        let record = bytes.as_flattened();
        let [thread, process, flow, id, digest, number, sleeps] =
            std::array::from_fn(|index| super::u32_at(record, 32 + 4 * index));
        let point = *POINTS.get(usize::from(record[62]))?;
        let flags = record[63];
        let event = Self {
            point,
            ns,
            cpu: u16::from_ne_bytes([record[60], record[61]]),
            at_server: flags & AT_SERVER != 0,
            thread,
            flow,
            id,
            digest,
            since_ns,
            sleeps,
            peeked: flags & PEEKED != 0,
            task: Task {
                process,
                name: *record.last_chunk()?,
            },
            ..Self::default()
        };
        Some(match point {
            Run => Self {
                wake: Wake {
                    slept: flags & SLEPT != 0,
                    woken_ns: buffer,
                    holder: number,
                    held_since_ns: socket,
                },
                ..event
            },
            Drop => Self {
                buffer,
                cause: (number, socket),
                ..event
            },
            Span => Self {
                activity: Activity::from_code(number),
                left_cpu: id as u16,
                ..event
            },
            Stall => Self {
                was_in_hand: flags & IN_HAND != 0,
                running_since_ns: buffer,
                ..event
            },
            Read => Self {
                buffer,
                socket,
                length: digest,
                is_balanced: flags & BALANCED != 0,
                ..event
            },
            // A packet belongs to no process, so that field has its size and its first bytes.
            Arrive | Queue => Self {
                buffer,
                socket,
                device: number,
                serial: process as u16,
                datagrams: (process >> 16) as u16,
                length: process,
                has_known_id: flags & KNOWN_ID != 0,
                task: Task::default(),
                ..event
            },
            _ => Self {
                buffer,
                socket,
                device: number,
                ..event
            },
        })
    }
}
