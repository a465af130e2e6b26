//! The smallest server: `cargo run --example echo -- 127.0.0.1:4321 auto`.

use shortwire_engine::{Request, Server, Verdict};

fn echo(request: &Request<'_>, reply: &mut [u8]) -> Verdict {
    let payload = request.payload();
    reply[..payload.len()].copy_from_slice(payload);
    Verdict::Reply(payload.len())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, address, io] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: echo ADDRESS:PORT DATAPATH".into());
    };
    let server = Server::builder(address.parse()?)
        .io(io.parse()?)
        .start(|_worker| echo)?;
    println!("listening on {}", server.local_addr());
    server.wait()?;
    Ok(())
}
