//! `budget --measure`: what one core answers on each datapath, in the lab.

use std::time::Duration;

use shortwire_base::{Error, Result};
use shortwire_measure::{Common, client, serve, this_host};
use shortwire_model::budget::{Budget, Datapath};
use shortwire_model::names::Io;
use shortwire_protocols::{ProtocolSpec, Sizes, native};
use shortwire_sys::{cpu, stop::Stop};
use shortwire_trace::budget::{self, UDP_FRAME_OVERHEAD};

use crate::statistics::median;
use crate::topology::{RunSpec, Topology};

/// The bypass datapaths come last, since they change the lab's offloads.
const DATAPATHS: [Io; 6] = [
    Io::Socket,
    Io::Mmsg,
    Io::IoUring,
    Io::AfPacket,
    Io::AfXdp,
    Io::Xdp,
];
const ROUND_COUNT: usize = 3;
/// With many flows, as on a real server, no train of datagrams can be joined.
const FLOW_COUNT: usize = 256;
/// The most that fits the lab's MTU over IPv6.
const LARGEST_PAYLOAD: usize = 1452;

fn short_load(io: Io, size: usize) -> RunSpec {
    // `xdp` is only a server, and has no worker that could spin.
    let client_io = if io == Io::Xdp { Io::AfXdp } else { io };
    let server = Common {
        io,
        spin: io != Io::Xdp,
        ..Common::default()
    };
    RunSpec {
        client: client::Config {
            common: Common {
                io: client_io,
                spin: true,
                ..Common::default()
            },
            protocol: ProtocolSpec::Native(native::Spec(Sizes {
                request: size,
                reply: size,
            })),
            flows: Some(FLOW_COUNT),
            duration: Some(Duration::from_millis(300)),
            warmup: Duration::from_millis(50),
            timeout: Duration::from_secs(1),
            ..client::Config::default()
        },
        server: Some(serve::Config {
            common: server,
            ..serve::Config::default()
        }),
        ..RunSpec::default()
    }
}

fn transactions_per_s(lab: &mut Topology, spec: &RunSpec, stop: &Stop) -> Result<f64> {
    if cpu::allowed().is_ok_and(|cpus| cpus.len() < 2) {
        return Err(Error::failed("it needs a CPU for each end."));
    }
    let mut rates = Vec::new();
    while rates.len() < ROUND_COUNT && !stop.is_interrupted() {
        let run = lab.run(spec, stop)?.run;
        if let Some(error) = run.error {
            return Err(Error::failed(format!(
                "a load in the lab gave no result: {error}"
            )));
        }
        rates.push(run.figures.transactions_per_s.unwrap_or(0.0));
    }
    Ok(median(&rates).unwrap_or(f64::NAN))
}

/// Adds this host's costs and datapaths to `budget`.
pub fn measure(
    budget: &mut Budget,
    lab: &mut Topology,
    stop: &Stop,
    progress: impl Fn(&str),
) -> Result<()> {
    progress("timing this host's costs ...");
    budget.costs = Some(budget::measure(budget.ns_per_packet)?);
    let payload = budget
        .payload_bytes
        .unwrap_or(budget.frame_bytes - UDP_FRAME_OVERHEAD);
    let size = payload.clamp(native::HEADER, LARGEST_PAYLOAD);

    let mut datapaths = Vec::new();
    for io in DATAPATHS {
        progress(&format!("running {io} in the lab ..."));
        let (per_s, skipped) = match transactions_per_s(lab, &short_load(io, size), stop) {
            _ if stop.is_interrupted() => {
                return Err(Error::interrupted("the measurement was interrupted."));
            }
            // The lab itself has failed, so the next datapath would too.
            Err(error) if stop.is_raised() => return Err(Error::failed(error.to_string())),
            Err(error) => (None, Some(error.to_string())),
            Ok(per_s) => (Some(per_s), None),
        };
        let cores = per_s.map(|per_s| budget.packets_per_s / per_s);
        datapaths.push(Datapath {
            io,
            transactions_per_s: per_s,
            cores,
            skipped,
        });
    }
    budget.datapaths = Some(datapaths);
    budget.host = Some(this_host());
    budget.notes.extend(lab.fallback_note());
    budget.notes.push(format!(
        "The datapaths ran over a virtual link, with {FLOW_COUNT} flows of {size} bytes. The \
         cores assume that they scale perfectly, and a NIC's driver costs differently."
    ));
    Ok(())
}
