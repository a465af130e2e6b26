//! The lines of `serve`.

use shortwire_model::names::Io;
use shortwire_model::serve::{Serve, Served};
use shortwire_model::units::{show_count, show_duration};

use super::{breakdown, datapath, fact, headings, table_with_remarks, workers};

/// How the server moved packets.
pub fn engine(serve: &Serve) -> String {
    let setup = &serve.setup;
    let cpus: Option<Vec<usize>> = serve.workers.iter().map(|worker| worker.cpu).collect();
    let steer = if serve.workers.len() > 1 {
        format!(", steer {}", setup.steer)
    } else {
        String::new()
    };
    let work = if setup.work_ns > 0 {
        format!(
            "; {} of work per request",
            show_duration(setup.work_ns as f64)
        )
    } else {
        String::new()
    };
    let path = datapath(serve.io, &setup.datapath);
    if serve.io == Io::Xdp {
        return format!("{path}; inside the kernel");
    }
    format!(
        "{path}; {}{steer}{work}",
        workers(serve.workers.len(), cpus.as_deref())
    )
}

fn row(name: String, cpu: Option<usize>, served: &Served) -> Vec<String> {
    let absent = || "-".to_owned();
    vec![
        name,
        cpu.map_or_else(absent, |cpu| cpu.to_string()),
        served.requests.map_or_else(absent, show_count),
        served.replies.map_or_else(absent, show_count),
        show_count(served.dropped),
        show_count(served.request_bytes),
        served
            .cpu_ns
            .map_or_else(absent, |ns| show_duration(ns as f64)),
    ]
}

pub fn lines(serve: &Serve) -> Vec<String> {
    let transport = serve.transport.to_string().to_uppercase();
    let total = &serve.total;
    let mut lines = vec![
        fact(
            "Served",
            format!(
                "{}, {} over {transport}, for {}",
                serve.listen,
                serve.protocol,
                show_duration(serve.duration_ns as f64)
            ),
        ),
        fact("Server", engine(serve)),
    ];
    if let Some(connections @ 1..) = total.connections
        && let Some(closed) = &total.connections_closed
    {
        let text = format!("{}; ended: {}", show_count(connections), breakdown(closed));
        lines.push(fact("Connections", text));
    }
    if !total.icmp_errors.is_empty() {
        lines.push(fact("ICMP", breakdown(&total.icmp_errors)));
    }
    let mut rows = vec![headings(&[
        "Worker", "CPU", "requests", "replies", "dropped", "bytes in", "CPU time",
    ])];
    let mut reasons = vec![String::new()];
    for (index, worker) in serve.workers.iter().enumerate() {
        rows.push(row(index.to_string(), worker.cpu, &worker.served));
        reasons.push(breakdown(&worker.served.drops));
    }
    if serve.workers.len() != 1 || serve.workers[0].served != *total {
        rows.push(row("all".into(), None, total));
        reasons.push(breakdown(&total.drops));
    }
    lines.push(String::new());
    lines.extend(table_with_remarks(&rows, &reasons));
    lines
}
