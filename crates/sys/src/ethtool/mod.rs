//! The ethtool ioctl. Layouts and numbers follow include/uapi/linux/ethtool.h.

mod features;
mod flows;

use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

pub use features::Feature;
pub use flows::{FLOW_TYPES, FlowRule, HASH_FIELDS, StoredRule};

use crate::check;
use crate::mapping::Mapping;
use crate::text::from_buffer as text;

const GET_DRIVER: u32 = 0x03;
const GET_STRINGS: u32 = 0x1b;
const GET_STATISTICS: u32 = 0x1d;
const PER_QUEUE: u32 = 0x4b;
/// The mask of `ethtool_per_queue_op` has a bit for each of 4,096 queues.
const QUEUE_MASK_WORDS: usize = 128;
const STATISTIC_STRINGS: u32 = 1;
const STRING_BYTES: usize = 32;
/// Some answers are as long as the driver likes, whatever room we say that we have. This holds two
/// million names, which is more than the kernel would allocate, and only the pages that it writes
/// take memory.
const LONGEST_ANSWER: usize = 64 << 20;

/// A structure that is only 32-bit fields after its command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    get: u32,
    /// Private, since their number sizes the buffer that the kernel writes.
    fields: &'static [&'static str],
}

/// As `ethtool -N IF rx-flow-hash` writes them.
pub fn hash_letters(bits: u32) -> String {
    HASH_FIELDS
        .iter()
        .filter(|(_, bit)| bits & bit != 0)
        .map(|(letter, _)| letter)
        .collect()
}

pub const CHANNELS: Block = Block {
    get: 0x3c,
    fields: &[
        "max_rx",
        "max_tx",
        "max_other",
        "max_combined",
        "rx",
        "tx",
        "other",
        "combined",
    ],
};
pub const RINGS: Block = Block {
    get: 0x10,
    fields: &[
        "max_rx",
        "max_rx_mini",
        "max_rx_jumbo",
        "max_tx",
        "rx",
        "rx_mini",
        "rx_jumbo",
        "tx",
    ],
};
pub const PAUSE: Block = Block {
    get: 0x12,
    fields: &["autoneg", "rx", "tx"],
};
pub const COALESCING: Block = Block {
    get: 0x0e,
    fields: &[
        "rx_usecs",
        "rx_frames",
        "rx_usecs_irq",
        "rx_frames_irq",
        "tx_usecs",
        "tx_frames",
        "tx_usecs_irq",
        "tx_frames_irq",
        "stats_block_usecs",
        "adaptive_rx",
        "adaptive_tx",
        "pkt_rate_low",
        "rx_usecs_low",
        "rx_frames_low",
        "tx_usecs_low",
        "tx_frames_low",
        "pkt_rate_high",
        "rx_usecs_high",
        "rx_frames_high",
        "tx_usecs_high",
        "tx_frames_high",
        "sample_interval",
    ],
};

impl Block {
    /// The names that `ethtool` gives the fields, in order.
    pub fn fields(self) -> &'static [&'static str] {
        self.fields
    }

    pub fn position(self, field: &str) -> usize {
        self.fields
            .iter()
            .position(|name| *name == field)
            .expect("callers name its fields")
    }
}

/// A network interface, for ethtool requests.
pub struct Device {
    socket: Socket,
    name: String,
}

impl Device {
    pub fn open(name: &str) -> io::Result<Self> {
        if name.len() >= libc::IFNAMSIZ {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        Ok(Self {
            socket: Socket::new(Domain::IPV4, Type::DGRAM, None)?,
            name: name.to_owned(),
        })
    }

    /// # Safety
    /// `words` must be as long as the kernel's structure for the command in `words[0]`, trailing
    /// array included.
    unsafe fn request(&self, words: &mut [u32]) -> io::Result<()> {
        // SAFETY: all zeros is a valid ifreq.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (to, from) in request.ifr_name.iter_mut().zip(self.name.bytes()) {
            *to = from as libc::c_char;
        }
        request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: `request` and `words` outlive the call, and the caller vouches for the length of
        // `words`.
        check(unsafe {
            libc::ioctl(
                self.socket.as_raw_fd(),
                libc::SIOCETHTOOL as _,
                &mut request,
            )
        })
        .map(drop)
    }

    /// Sends `header`, whose last word the kernel sets to the number of items that follow it.
    fn list(&self, header: &[u32], item_bytes: usize) -> io::Result<Vec<u8>> {
        let room = Mapping::anonymous(LONGEST_ANSWER)?;
        // SAFETY: the mapping is aligned, filled with zeros, and ours alone until this function
        // returns.
        let words = unsafe {
            std::slice::from_raw_parts_mut(room.at::<u32>(0, LONGEST_ANSWER), LONGEST_ANSWER / 4)
        };
        words[..header.len()].copy_from_slice(header);
        // SAFETY: no answer is longer.
        unsafe { self.request(words) }?;
        let items = words[header.len()..]
            .iter()
            .take(words[header.len() - 1] as usize * item_bytes / 4);
        Ok(items.flat_map(|word| word.to_ne_bytes()).collect())
    }

    fn strings(&self, set: u32) -> io::Result<Vec<String>> {
        Ok(self
            .list(&[GET_STRINGS, set, 0], STRING_BYTES)?
            .chunks(STRING_BYTES)
            .map(text)
            .collect())
    }

    pub fn get(&self, block: Block) -> io::Result<Vec<u32>> {
        let mut words = vec![0; 1 + block.fields.len()];
        words[0] = block.get;
        // SAFETY: each block lists every field of its structure.
        unsafe { self.request(&mut words) }?;
        Ok(words.split_off(1))
    }

    pub fn set(&self, block: Block, values: &[u32]) -> io::Result<()> {
        assert_eq!(values.len(), block.fields.len());
        // SAFETY: the command that sets a block follows the one that gets it, and takes the same
        // structure.
        unsafe { self.request(&mut [&[block.get + 1], values].concat()) }
    }

    /// The fields of [`COALESCING`] for one queue.
    pub fn queue_coalescing(&self, queue: u32) -> io::Result<Vec<u32>> {
        let mut mask = [0; QUEUE_MASK_WORDS];
        let word = mask
            .get_mut(queue as usize / 32)
            .ok_or(io::ErrorKind::InvalidInput)?;
        *word = 1 << (queue % 32);
        let answer = vec![0; 1 + COALESCING.fields.len()];
        let mut words = [&[PER_QUEUE, COALESCING.get][..], &mask, &answer].concat();
        // SAFETY: ethtool_per_queue_op, followed by one ethtool_coalesce for the one queue in its
        // mask.
        unsafe { self.request(&mut words) }?;
        Ok(words.split_off(words.len() - COALESCING.fields.len()))
    }

    /// The numbers of receive and transmit queues in use, if the driver says.
    pub fn queues(&self) -> io::Result<[u32; 2]> {
        let channels = self.get(CHANNELS)?;
        let count = |field| channels[CHANNELS.position(field)];
        let combined = count("combined");
        Ok([count("rx") + combined, count("tx") + combined])
    }

    /// The driver's name and version, the firmware's version, and the device's address on its bus.
    fn describe(&self) -> io::Result<[String; 4]> {
        let mut words = [0; 49];
        words[0] = GET_DRIVER;
        // SAFETY: ethtool_drvinfo has 196 bytes.
        unsafe { self.request(&mut words) }?;
        let bytes = words.map(u32::to_ne_bytes);
        let string =
            |index: usize| text(&bytes.as_flattened()[4 + index * STRING_BYTES..][..STRING_BYTES]);
        Ok(std::array::from_fn(string))
    }

    /// The driver's name, and the device's address on its bus.
    pub fn driver(&self) -> io::Result<(String, String)> {
        self.describe().map(|[name, _, _, bus]| (name, bus))
    }

    pub fn firmware(&self) -> io::Result<String> {
        self.describe().map(|[_, _, firmware, _]| firmware)
    }

    /// The driver's own counters.
    pub fn statistics(&self) -> io::Result<Vec<(String, u64)>> {
        let names = self.strings(STATISTIC_STRINGS)?;
        let values = self.list(&[GET_STATISTICS, 0], 8)?;
        if names.len() * 8 != values.len() {
            return Err(io::Error::other(
                "the driver's counters changed while they were read",
            ));
        }
        let (values, _) = values.as_chunks();
        let values = values.iter().copied().map(u64::from_ne_bytes);
        Ok(names.into_iter().zip(values).collect())
    }
}
