//! Bulk traffic beside the requests: native messages that want no reply.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use shortwire_base::{Context, Result};
use shortwire_datapath::Bulk;
use shortwire_model::run::Background;
use shortwire_protocols::native;
use shortwire_sys::{clock, cpu};

use super::plan::Plan;

/// Large, and within Ethernet's MTU over IPv6 too.
const DATAGRAM_BYTES: usize = 1400;
const STREAM_BYTES: usize = 64 * 1024;
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

pub struct Sender {
    socket: Bulk,
    target: SocketAddr,
}

impl Sender {
    pub fn connect(plan: &Plan, target: SocketAddr) -> Result<Self> {
        Ok(Self {
            socket: Bulk::connect(target, &plan.options)?,
            target,
        })
    }

    /// Sends until `is_done` is set.
    pub fn run(self, plan: &Plan, is_done: &AtomicBool) -> Result<Background> {
        let mut elsewhere = cpu::allowed().doing("read the CPU affinity")?;
        elsewhere.retain(|&cpu| !plan.cpus.contains(&Some(cpu)));
        // With no CPU to spare it shares the workers'.
        let _ = cpu::confine_thread(0, elsewhere);
        let message = native::one_way(if plan.is_tcp() {
            STREAM_BYTES
        } else {
            DATAGRAM_BYTES
        });
        let bits_per_s = plan.config.background.and_then(|wanted| wanted.bits_per_s);
        let began = clock::now_ns();
        let seconds = || (clock::now_ns() - began) as f64 / 1e9;
        let mut bytes = 0;
        while !is_done.load(Ordering::Relaxed) {
            let ahead_s = bits_per_s.map_or(0.0, |rate| 8.0 * bytes as f64 / rate - seconds());
            if ahead_s > 0.0 {
                std::thread::sleep(Duration::from_secs_f64(ahead_s).min(LONGEST_SLEEP));
                continue;
            }
            // A stream may have taken only a part of the last message.
            let sent = self.socket.send(&message[bytes % message.len()..]);
            bytes += sent.doing(format_args!("send bulk traffic to {}", self.target))?;
        }
        Ok(Background {
            target: self.target.to_string(),
            bits_per_s: 8.0 * bytes as f64 / seconds(),
        })
    }
}
