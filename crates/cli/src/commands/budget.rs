//! `shortwire budget`.

use shortwire_base::{Error, Result};
use shortwire_experiment::statistics::median;
use shortwire_experiment::topology::Topology;
use shortwire_measure::{Family, this_host};
use shortwire_model::Document;
use shortwire_model::budget::{Budget, Datapath};
use shortwire_model::names::Io;
use shortwire_sys::{cpu, stop::Stop};
use shortwire_trace::budget::{self, UDP_FRAME_OVERHEAD};

use crate::Status;
use crate::args::BudgetArgs;
use crate::output::Output;

/// The bypass datapaths come last, since they change the lab's offloads.
const DATAPATHS: [Io; 6] = [Io::Socket, Io::Mmsg, Io::IoUring, Io::AfPacket, Io::AfXdp, Io::Xdp];
const ROUNDS: usize = 3;
/// The native protocol's header, and the most that fits the lab's MTU over IPv6.
const PAYLOADS: std::ops::RangeInclusive<usize> = 24..=1452;

/// What one core answers. With many flows, as on a real server, no train of datagrams can be joined.
fn capacity(lab: &mut Topology, io: Io, size: usize, stop: &Stop) -> Result<f64> {
    if cpu::allowed().is_ok_and(|cpus| cpus.len() < 2) {
        return Err(Error::failed("it needs a CPU for each end."));
    }
    let (client, server) = if io == Io::Xdp { (Io::AfXdp, "") } else { (io, "--spin") };
    let command = format!(
        "shortwire load --lab --flows 256 --size {size} --spin --io {client} --server-args '--io {io} {server}'"
    );
    let rates: Vec<f64> = (0..ROUNDS)
        .map(|_| super::trial::run(lab, &command, "transactions_per_s", stop))
        .collect::<Result<_>>()?;
    Ok(median(&rates).unwrap_or(f64::NAN))
}

fn measure(budget: &mut Budget, is_ipv6: bool, output: &Output) -> Result<()> {
    let mut lab = Topology::lab(if is_ipv6 { Family::V6 } else { Family::Any })?;
    let stop = crate::stop_on_signals()?;
    output.progress("timing this host's costs ...");
    budget.costs = Some(budget::measure(budget.ns_per_packet)?);
    let wanted = budget.payload_bytes.unwrap_or(budget.frame_bytes - UDP_FRAME_OVERHEAD);
    let size = wanted.clamp(*PAYLOADS.start(), *PAYLOADS.end());
    let mut datapaths = Vec::new();
    for io in DATAPATHS {
        output.progress(&format!("running {io} in the lab ..."));
        let per_s = capacity(&mut lab, io, size, &stop).map_err(|error| error.to_string());
        if stop.is_interrupted() {
            return Err(Error::interrupted("the measurement was interrupted."));
        }
        if let Err(error) = &per_s
            && stop.is_raised()
        {
            return Err(Error::failed(error));
        }
        let transactions_per_s = per_s.as_ref().ok().copied();
        let cores = transactions_per_s.map(|per_s| budget.packets_per_s / per_s);
        datapaths.push(Datapath { io, transactions_per_s, cores, skipped: per_s.err() });
    }
    (budget.datapaths, budget.host) = (Some(datapaths), Some(this_host()));
    budget.notes.extend(lab.fallback_note());
    budget.notes.push(format!(
        "The datapaths ran over a virtual link, with 256 flows of {size} bytes. The cores assume that they scale \
         perfectly, and a NIC's driver costs differently."
    ));
    Ok(())
}

pub fn run(args: &BudgetArgs) -> Result<Status> {
    let mut budget = budget::calculate(args.link, args.size())?;
    let output = Output::prepare(&args.output)?;
    if args.measure {
        measure(&mut budget, args.ipv6, &output)?;
    }
    let notes = budget.notes.clone();
    output.deliver(&Document::Budget(Box::new(budget)), &notes).map(|()| Status::Done)
}
