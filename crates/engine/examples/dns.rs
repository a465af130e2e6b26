//! A static DNS responder: `cargo run --release --example dns -- 127.0.0.1:5353 auto hosts.txt
//! [spin]`.
//!
//! It answers A and AAAA queries from a file in the format of /etc/hosts, and calls every other
//! name nonexistent. It has no zones, no other record types, no EDNS, no TCP and no rate limit, so
//! keep it off the open Internet.

use std::collections::HashMap;
use std::error::Error;
use std::net::IpAddr;

use shortwire_engine::{Handler, Request, Server, Verdict};

const HEADER: usize = 12;
const MAX_NAME: usize = 255;
/// The longest message without EDNS.
const MAX_REPLY: usize = 512;
const TTL: u32 = 60;

// The third byte of the header.
const RESPONSE: u8 = 0x80;
const OPCODE: u8 = 0x78;
const AUTHORITATIVE: u8 = 0x04;
const TRUNCATED: u8 = 0x02;
const RECURSION_DESIRED: u8 = 0x01;
const NXDOMAIN: u8 = 3;

/// One answer, ready to be copied.
#[derive(Clone)]
struct Record {
    type_and_class: [u8; 4],
    wire: Vec<u8>,
}

/// The records of each name, which is in wire format and lower case. Every worker has its own copy.
#[derive(Clone, Default)]
struct Hosts(HashMap<Vec<u8>, Vec<Record>>);

impl Hosts {
    fn parse(text: &str) -> Result<Self, String> {
        let mut hosts = Self::default();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let mut fields = line
                .split('#')
                .next()
                .unwrap_or_default()
                .split_whitespace();
            let Some(address) = fields.next() else {
                continue;
            };
            let (type_and_class, data) = match address.parse() {
                Ok(IpAddr::V4(ip)) => ([0, 1, 0, 1], ip.octets().to_vec()),
                Ok(IpAddr::V6(ip)) => ([0, 28, 0, 1], ip.octets().to_vec()),
                Err(_) => return Err(format!("line {number}: {address:?} is not an IP address")),
            };
            // The owner's name is a pointer to the question's.
            let wire = [
                &[0xc0, HEADER as u8][..],
                &type_and_class,
                &TTL.to_be_bytes(),
                &[0, data.len() as u8],
                &data,
            ]
            .concat();
            for name in fields {
                let name = encode(name)
                    .ok_or_else(|| format!("line {number}: {name:?} is not a DNS name"))?;
                hosts.0.entry(name).or_default().push(Record {
                    type_and_class,
                    wire: wire.clone(),
                });
            }
        }
        Ok(hosts)
    }
}

fn encode(name: &str) -> Option<Vec<u8>> {
    let mut wire = Vec::new();
    for label in name.trim_end_matches('.').split('.') {
        wire.push(
            u8::try_from(label.len())
                .ok()
                .filter(|len| (1..64).contains(len))?,
        );
        wire.extend(label.to_ascii_lowercase().bytes());
    }
    wire.push(0);
    (wire.len() <= MAX_NAME).then_some(wire)
}

/// The name in a query's one question, and the type and class that follow it.
fn question(query: &[u8]) -> Option<(&[u8], [u8; 4])> {
    let (header, body) = query.split_first_chunk::<HEADER>()?;
    (header[2] & (RESPONSE | OPCODE) == 0 && header[4..6] == [0, 1]).then_some(())?;
    let mut end = 0;
    while let label @ 1.. = *body.get(end).filter(|&&len| len < 64)? {
        end += 1 + usize::from(label);
    }
    (end < MAX_NAME).then_some((&body[..=end], *body[end + 1..].first_chunk()?))
}

impl Handler for Hosts {
    fn handle(&mut self, request: &Request<'_>, reply: &mut [u8]) -> Verdict {
        let query = request.payload();
        let Some((name, type_and_class)) = question(query) else {
            return Verdict::Drop("not_a_query");
        };
        let key = &mut [0; MAX_NAME][..name.len()];
        key.copy_from_slice(name);
        key.make_ascii_lowercase();
        let records = self.0.get(key);

        let mut len = HEADER + name.len() + type_and_class.len();
        reply[..len].copy_from_slice(&query[..len]);
        reply[2] = RESPONSE | AUTHORITATIVE | (query[2] & RECURSION_DESIRED);
        reply[3] = if records.is_some() { 0 } else { NXDOMAIN };
        reply[6..HEADER].fill(0);
        for record in records
            .into_iter()
            .flatten()
            .filter(|record| record.type_and_class == type_and_class)
        {
            let end = len + record.wire.len();
            if end > MAX_REPLY.min(reply.len()) {
                reply[2] |= TRUNCATED;
                break;
            }
            reply[len..end].copy_from_slice(&record.wire);
            reply[7] += 1;
            len = end;
        }
        Verdict::Reply(len)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (address, io, path, spin) = match &args[..] {
        [address, io, path] => (address, io, path, false),
        [address, io, path, spin] if spin == "spin" => (address, io, path, true),
        _ => return Err("usage: dns ADDRESS:PORT DATAPATH HOSTS-FILE [spin]".into()),
    };
    let hosts = Hosts::parse(
        &std::fs::read_to_string(path).map_err(|cause| format!("cannot read {path}: {cause}"))?,
    )?;
    let server = Server::builder(address.parse()?)
        .io(io.parse()?)
        .spin(spin)
        .max_reply(MAX_REPLY)
        .start(|_worker| hosts.clone())?;
    println!("listening on {}", server.local_addr());
    server.wait()?;
    Ok(())
}
