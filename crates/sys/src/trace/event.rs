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
    /// The packet's address in the kernel. At `Enqueue` it is the last one in a UDP socket, and at `Read` the
    /// first one left there.
    pub buffer: u64,
    pub device: u32,
    /// A UDP socket's inode.
    pub socket: u64,
    /// Hashes of the client's address, of the bytes where an id may be, and of the start of the payload.
    /// Over TCP, `id` is the sequence number.
    pub flow: u32,
    pub id: u32,
    pub digest: u32,
    /// At `Queue`: when the thread last entered a call that sends. At `Run`: since when it has waited for a CPU.
    pub since_ns: u64,
    /// How often the thread has gone to sleep so far.
    pub sleeps: u32,
    pub peeked: bool,
    /// At `Read` it is the reader, and at `Run` the one that had the CPU.
    pub task: Task,
    pub wake: Wake,
    /// At `Drop`: the kernel's code for the reason, and the address of the code that dropped it.
    pub cause: (u32, u64),
}

/// Process 0 is an idle CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Task {
    pub process: u32,
    pub name: [u8; 16],
}

impl Task {
    pub fn name(&self) -> String {
        String::from_utf8_lossy(self.name.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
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

impl Event {
    pub(super) fn parse(words: [u64; WORDS]) -> Option<Self> {
        use Point::*;
        const POINTS: [Point; 12] = [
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
        ];
        let ([ns, buffer, socket, since_ns, ..], bytes) = (words, words.map(u64::to_ne_bytes));
        let record = bytes.as_flattened();
        let [thread, process, flow, id, digest, number, sleeps] =
            std::array::from_fn(|index| u32::from_ne_bytes(record.as_chunks().0[8 + index]));
        let (point, flags) = (*POINTS.get(usize::from(record[62]))?, record[63]);
        let event = Self {
            point,
            ns,
            cpu: u16::from_ne_bytes([record[60], record[61]]),
            at_server: flags & 1 != 0,
            thread,
            flow,
            id,
            digest,
            since_ns,
            sleeps,
            peeked: flags & 2 != 0,
            task: Task { process, name: *record.last_chunk()? },
            ..Self::default()
        };
        Some(match point {
            Run => Self {
                wake: Wake { slept: flags & 4 != 0, woken_ns: buffer, holder: number, held_since_ns: socket },
                ..event
            },
            Drop => Self { buffer, cause: (number, socket), ..event },
            _ => Self { buffer, socket, device: number, ..event },
        })
    }
}
