//! The most memory that a client holds, its mapped code included.

use shortwire_testbed::{Bed, Nsd, Process, SERVER_IP};

use crate::contestant::SHORTWIRE;
use crate::summary::Summary;

const DNS: &str = "load --protocol dns --rate 100k --flows 256";
const SHORT: &str = "1500ms";
/// Past the horizon, from which on as many ids are freed as are taken.
const LONG: &str = "6s";

fn print_row(bed: &Bed, client: &str, hidden_flags: &str, duration: &str, rounds: usize) {
    let line = format!("{SHORTWIRE} {client} {SERVER_IP} {hidden_flags} --duration {duration}");
    let mut peaks = Vec::new();
    for _ in 0..rounds {
        let (finished, peak_kib) = bed.client.spawn(&line).finish_with_peak_memory();
        finished.expect_status(0);
        peaks.push(peak_kib as f64 * 1024.0 / 1e6);
    }
    let Summary { median, low, high } = Summary::of(&peaks).expect("there was a round");
    println!("| `{client}` | {duration} | {median:.1} MB | {low:.1}-{high:.1} |");
}

/// The page cache holds a file that was just written in large pieces, and a fault maps a whole
/// piece. That adds 2 MB to a process, until the binary is next read from the disk.
fn evict_binary() {
    for line in [
        format!("sync {SHORTWIRE}"),
        format!("dd if={SHORTWIRE} iflag=nocache count=0"),
    ] {
        Process::spawn(&line).finish().expect_status(0);
    }
}

pub fn run(rounds: usize) {
    evict_binary();
    let bed = Bed::new().expect("the benchmark needs root");
    bed.server.must("ethtool -K eth0 tx off");
    let mut echo = bed
        .server
        .spawn(&format!("{SHORTWIRE} serve --listen {SERVER_IP}"));
    echo.wait_for_output("listening on");
    let nsd = Nsd::start_on(&bed.server, "taskset -c 1", 53, "host A 192.0.2.1\n");
    let queries = nsd.file("queries", &"host.example.test A\n".repeat(1000));
    let queries = format!("--queries {}", queries.display());

    println!("| Client | Run | Peak | Range |\n|---|--:|--:|--:|");
    for client in [
        "ping",
        "load --flows 256",
        "load --io io-uring",
        "load --io af-xdp --flows 256",
        "load --io af-xdp --rate 100k",
    ] {
        print_row(&bed, client, "", SHORT, rounds);
    }
    let dns_on_af_xdp = format!("{DNS} --io af-xdp");
    print_row(&bed, DNS, &queries, SHORT, rounds);
    print_row(&bed, &dns_on_af_xdp, &queries, SHORT, rounds);
    print_row(&bed, &dns_on_af_xdp, &queries, LONG, rounds);
}
