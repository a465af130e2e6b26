//! The ethtool ioctl. Layouts and numbers follow include/uapi/linux/ethtool.h.

use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

use crate::check;

const GET_STRINGS: u32 = 0x1b;
const GET_STRING_SET_INFO: u32 = 0x37;
const GET_FEATURES: u32 = 0x3a;
const SET_FEATURES: u32 = 0x3b;
const GET_CHANNELS: u32 = 0x3c;
const FEATURE_STRINGS: u32 = 4;
const STRING_WORDS: usize = 8;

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
        Ok(Self { socket: Socket::new(Domain::IPV4, Type::DGRAM, None)?, name: name.to_owned() })
    }

    /// # Safety
    /// `words` must be as long as the kernel's structure for the command in `words[0]`, trailing array included.
    unsafe fn request(&self, words: &mut [u32]) -> io::Result<()> {
        // SAFETY: all zeros is a valid ifreq.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (to, from) in request.ifr_name.iter_mut().zip(self.name.bytes()) {
            *to = from as libc::c_char;
        }
        request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: `request` and `words` outlive the call, and the caller vouches for the length of `words`.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) }).map(drop)
    }

    /// The number of receive queues in use, if the driver says.
    pub fn receive_queues(&self) -> io::Result<u32> {
        let mut channels = [GET_CHANNELS, 0, 0, 0, 0, 0, 0, 0, 0];
        // SAFETY: ethtool_channels: the command, four maxima, then the rx, tx, other and combined counts.
        unsafe { self.request(&mut channels) }?;
        Ok(channels[5] + channels[8])
    }

    /// The bit number of a feature, and the number of 32-bit blocks that hold all features.
    fn find_feature(&self, name: &str) -> io::Result<(usize, usize)> {
        let mask = (1u64 << FEATURE_STRINGS).to_ne_bytes();
        let half = |at: usize| u32::from_ne_bytes([mask[at], mask[at + 1], mask[at + 2], mask[at + 3]]);
        let mut info = [GET_STRING_SET_INFO, 0, half(0), half(4), 0];
        // SAFETY: ethtool_sset_info, with one count for the one set asked for.
        unsafe { self.request(&mut info) }?;
        let count = info[4] as usize;
        let mut strings = vec![0; 3 + count * STRING_WORDS];
        strings[..3].copy_from_slice(&[GET_STRINGS, FEATURE_STRINGS, count as u32]);
        // SAFETY: ethtool_gstrings, with room for every feature. Their number is fixed when the kernel is built.
        unsafe { self.request(&mut strings) }?;
        let spells_name = |words: &[u32]| {
            words.iter().flat_map(|word| word.to_ne_bytes()).take_while(|&byte| byte != 0).eq(name.bytes())
        };
        let bit =
            strings[3..].chunks(STRING_WORDS).position(spells_name).ok_or(io::ErrorKind::Unsupported)?;
        Ok((bit, count.div_ceil(32)))
    }

    /// Whether a feature, by its kernel name such as `tx-udp-segmentation`, is on.
    pub fn feature(&self, name: &str) -> io::Result<bool> {
        let (bit, blocks) = self.find_feature(name)?;
        let mut words = vec![0; 2 + blocks * 4];
        words[..2].copy_from_slice(&[GET_FEATURES, blocks as u32]);
        // SAFETY: ethtool_gfeatures, with as many four-word blocks as its size field says.
        unsafe { self.request(&mut words) }?;
        let active = words[2 + bit / 32 * 4 + 2];
        Ok(active >> (bit % 32) & 1 == 1)
    }

    /// Turns a feature on or off, and fails if the driver did not follow.
    pub fn set_feature(&self, name: &str, on: bool) -> io::Result<()> {
        let (bit, blocks) = self.find_feature(name)?;
        let mut words = vec![0; 2 + blocks * 2];
        words[..2].copy_from_slice(&[SET_FEATURES, blocks as u32]);
        words[2 + bit / 32 * 2] = 1 << (bit % 32);
        words[3 + bit / 32 * 2] = u32::from(on) << (bit % 32);
        // SAFETY: ethtool_sfeatures, with as many two-word blocks as its size field says.
        unsafe { self.request(&mut words) }?;
        if self.feature(name)? == on { Ok(()) } else { Err(io::ErrorKind::Unsupported.into()) }
    }
}
