//! Bulk traffic beside the requests: native messages that want no reply.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use shortwire_base::{Context, Result};
use shortwire_datapath::Bulk;
use shortwire_model::run::Background;
use shortwire_sys::{clock, cpu};

use super::plan::Plan;
use crate::protocol::native;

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
        Ok(Self { socket: Bulk::connect(target, &plan.options)?, target })
    }

    /// Sends until `is_done` is set.
    pub fn run(self, plan: &Plan, bits_per_s: Option<f64>, is_done: &AtomicBool) -> Result<Background> {
        let mut elsewhere = cpu::allowed().doing("read the CPU affinity")?;
        elsewhere.retain(|&cpu| !plan.cpus.contains(&Some(cpu)));
        // With no CPU to spare it shares the workers'.
        let _ = cpu::confine_thread(0, elsewhere);
        let message = native::one_way(if plan.is_tcp() { STREAM_BYTES } else { DATAGRAM_BYTES });
        let (began, mut bytes) = (clock::now_ns(), 0);
        let seconds = || (clock::now_ns() - began) as f64 / 1e9;
        while !is_done.load(Ordering::Relaxed) {
            match bits_per_s.map(|rate| 8.0 * bytes as f64 / rate - seconds()) {
                Some(ahead) if ahead > 0.0 => {
                    std::thread::sleep(Duration::from_secs_f64(ahead).min(LONGEST_SLEEP))
                }
                _ => {
                    bytes += self
                        .socket
                        .send(&message[bytes % message.len()..])
                        .doing(format_args!("send bulk traffic to {}", self.target))?
                }
            }
        }
        Ok(Background { target: self.target.to_string(), bits_per_s: 8.0 * bytes as f64 / seconds() })
    }
}
