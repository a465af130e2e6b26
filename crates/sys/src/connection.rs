//! Another process's TCP connection, and whether its peer still hears us.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use socket2::{Protocol, Socket};

use crate::sockopt::{self, IntOption};

/// With these the kernel sends a probe each second, and doesn't give the connection up for two
/// minutes.
const PROBING: [(IntOption, libc::c_int); 4] = [
    (sockopt::KEEPALIVE_COUNT, 127),
    (sockopt::KEEPALIVE_INTERVAL, 1),
    (sockopt::KEEPALIVE, 1),
    (sockopt::KEEPALIVE_IDLE, 1),
];

/// Some fields of `struct tcp_info`.
struct Info {
    is_established: bool,
    since_last_ack: Duration,
    bytes_acked: u64,
    /// Those that brought no data.
    bare_segments_in: u32,
}

pub struct Connection(Socket);

impl Connection {
    /// Fails unless the descriptor is an established TCP connection.
    pub fn borrow(pid: u32, descriptor: i32, inode: u64) -> io::Result<Self> {
        let connection = Self(crate::reuseport::borrow(pid, descriptor, inode)?.into());
        if connection.0.protocol()? == Some(Protocol::TCP) && connection.info()?.is_established {
            Ok(connection)
        } else {
            Err(io::ErrorKind::NotConnected.into())
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.0.local_addr().ok()?.as_socket()
    }

    fn info(&self) -> io::Result<Info> {
        const ESTABLISHED: u8 = 1;
        // SAFETY: any bytes are a valid array of integers.
        let words =
            unsafe { sockopt::get(self.0.as_fd(), libc::SOL_TCP, libc::TCP_INFO, [0u32; 40]) }?;
        Ok(Info {
            is_established: words[0].to_ne_bytes()[0] == ESTABLISHED,
            since_last_ack: Duration::from_millis(words[14].into()),
            bytes_acked: u64::from(words[30]) | u64::from(words[31]) << 32,
            bare_segments_in: words[35].wrapping_sub(words[38]),
        })
    }

    fn unacknowledged_bytes(&self) -> io::Result<u64> {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one int.
        crate::check(unsafe {
            libc::ioctl(
                std::os::fd::AsRawFd::as_raw_fd(&self.0),
                libc::TIOCOUTQ as _,
                &mut bytes,
            )
        })?;
        Ok(bytes as u64)
    }

    /// Starts to ask the peer for acknowledgements. Nothing is added to the stream.
    pub fn probe(&self) -> io::Result<Probe<'_>> {
        let waiting = self.unacknowledged_bytes()?;
        let info = self.info()?;
        let mut probe = Probe {
            connection: self,
            began: Instant::now(),
            written: info.bytes_acked + waiting,
            bare_segments_in: info.bare_segments_in,
            old_options: Vec::new(),
        };
        for (option, value) in PROBING {
            probe
                .old_options
                .push((option, option.get(self.0.as_fd())?));
            option.set(self.0.as_fd(), value)?;
        }
        Ok(probe)
    }
}

/// Dropping it gives the connection its own options back.
pub struct Probe<'a> {
    connection: &'a Connection,
    began: Instant,
    /// The bytes that had been written when it began.
    written: u64,
    bare_segments_in: u32,
    old_options: Vec<(IntOption, libc::c_int)>,
}

impl Probe<'_> {
    /// Whether the peer has acknowledged a probe, or data that was written since. Data of its own
    /// proves nothing, since a link can be cut in one direction.
    pub fn is_answered(&self) -> io::Result<bool> {
        let info = self.connection.info()?;
        let has_bare_ack = info.bare_segments_in != self.bare_segments_in
            && info.since_last_ack < self.began.elapsed();
        Ok(info.bytes_acked > self.written || has_bare_ack)
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        for &(option, value) in self.old_options.iter().rev() {
            // The same call has just worked.
            let _ = option.set(self.connection.0.as_fd(), value);
        }
    }
}
