//! The flags that say what a request holds.

use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use shortwire_base::parameter::{PASSWORD_FILE, SECRET_FILE};
use shortwire_base::{Error, Result};
use shortwire_model::names::Transport;
use shortwire_model::units::{
    parse_byte_range, parse_bytes, parse_count, parse_duration, parse_share,
};
use shortwire_protocols::cache::Wishes;
use shortwire_protocols::dns::{self, Edns, Queries};
use shortwire_protocols::payload::Payload;
use shortwire_protocols::snmp::Oid;
use shortwire_protocols::{Inputs, Protocol, Secret};

use crate::files::input;

const MAGIC_BYTES: u64 = 4;
const MAX_SECRET: usize = 1024;
const MAX_SECRET_FILE: u64 = 1 << 16;
const MAX_PAYLOAD: u64 = 1 << 20;

#[derive(Debug, Args)]
#[command(next_help_heading = "Requests")]
pub struct ContentArgs {
    /// The UDP or TCP payload of a request [default: 32]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    pub size: Option<usize>,
    /// The payload of a reply, for native, and for payload over TCP [default: as --size]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    pub reply_size: Option<usize>,
    /// dns: a name and a type on each line, as dnsperf reads them, or a pcap or pcapng capture. It
    /// may be compressed (- for stdin)
    #[arg(long, value_name = "FILE")]
    queries: Option<PathBuf>,
    /// dns: add an EDNS record
    #[arg(long)]
    edns: bool,
    /// dns: the largest UDP answer to ask for. It implies --edns [default: 1232]
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u16).range(512..))]
    edns_size: Option<u16>,
    /// dns: set the DO bit. It implies --edns
    #[arg(long)]
    dnssec: bool,
    /// redis, memcached: the share of the requests that write [default: 10%, and 0 for ping]
    #[arg(long, value_name = "PERCENT", value_parser = parse_share)]
    writes: Option<f64>,
    /// redis, memcached: the number of keys, which are picked at random [default: 10k]
    #[arg(long, value_name = "N", value_parser = parse_count)]
    keys: Option<u64>,
    /// redis, memcached: what comes before a key's number [default: shortwire:]
    #[arg(long, value_name = "TEXT")]
    key_prefix: Option<String>,
    /// redis, memcached: the size of a written value, or a range such as 100-4KiB [default: 32]
    #[arg(long, value_name = "BYTES", value_parser = parse_byte_range)]
    value_size: Option<RangeInclusive<usize>>,
    /// redis, memcached: how long a written key lives [default: 60s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    expiry: Option<Duration>,
    /// radius, snmp, redis, memcached: the shared secret, the community or the password [default:
    /// $SHORTWIRE_SECRET, or `public` for snmp]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// radius: send Access-Request for this user, and not Status-Server. redis, memcached: log in
    /// as this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// radius: that user's password [default: $SHORTWIRE_PASSWORD]
    #[arg(long, value_name = "FILE", requires = "user")]
    password_file: Option<PathBuf>,
    /// snmp: what each GET asks for [default: 1.3.6.1.2.1.1.3.0, which is sysUpTime]
    #[arg(long, value_name = "LIST", value_delimiter = ',', action = clap::ArgAction::Set)]
    oid: Vec<Oid>,
    /// payload: the bytes of a request
    #[arg(long, value_name = "FILE", requires = "id_offset")]
    payload: Option<PathBuf>,
    /// payload: where to write each request's id, which the reply must repeat
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, requires = "payload")]
    id_offset: Option<usize>,
    /// payload: the id's length: 1, 2, 4 or 8 [default: 4]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, requires = "payload")]
    id_size: Option<usize>,
    /// payload: where the id is in a reply [default: as --id-offset]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes, requires = "payload")]
    reply_id_offset: Option<usize>,
}

/// Spaces may be part of a secret, so only what an editor adds around it is taken off.
fn read_secret(flag: &str, file: Option<&Path>, variable: &str) -> Result<Option<Secret>> {
    let (text, place) = match (file, std::env::var_os(variable)) {
        (Some(path), _) => {
            let reader = input::decoded(input::open_again(flag, path, MAX_SECRET_FILE)?);
            (
                input::read_up_to(reader, path, MAX_SECRET_FILE)?,
                format!("{path:?}"),
            )
        }
        (None, Some(value)) => (value.into_vec(), variable.into()),
        (None, None) => return Ok(None),
    };
    let lines = text.split(|byte| b"\r\n".contains(byte));
    let lines: Vec<&[u8]> = lines.filter(|line| !line.trim_ascii().is_empty()).collect();
    match lines[..] {
        [line] if line.len() <= MAX_SECRET => Ok(Some(Secret(line.into()))),
        _ => Err(Error::invalid(format!(
            "{place} must hold the secret alone: one line of 1 to {MAX_SECRET} bytes."
        ))),
    }
}

fn read_queries(path: &Path) -> Result<Arc<Queries>> {
    let file = input::open_again("--queries", path, Queries::MAX_FILE_BYTES)?;
    let queries = match input::peek(input::uncompressed(file, path)?, MAGIC_BYTES) {
        Ok((start, file)) if dns::is_capture(&start) => Queries::from_capture(file),
        Ok((_, file)) => Queries::parse(input::decoded(file)),
        Err(cause) => Err(cause.to_string()),
    };
    let in_context =
        |cause| Error::invalid(format!("cannot read the queries in {path:?}: {cause}."));
    queries.map(Arc::new).map_err(in_context)
}

impl ContentArgs {
    fn password(&self, protocol: Protocol) -> Result<Option<Secret>> {
        let is_wanted = self.user.is_some() && protocol.facts().takes.contains(&PASSWORD_FILE);
        if self.password_file.is_none() && !is_wanted {
            return Ok(None);
        }
        read_secret(
            "--password-file",
            self.password_file.as_deref(),
            "SHORTWIRE_PASSWORD",
        )
    }

    fn secret(&self, protocol: Protocol) -> Result<Option<Secret>> {
        // A variable that is set for another protocol is no mistake.
        if self.secret_file.is_none() && !protocol.facts().takes.contains(&SECRET_FILE) {
            return Ok(None);
        }
        read_secret(
            "--secret-file",
            self.secret_file.as_deref(),
            "SHORTWIRE_SECRET",
        )
    }

    fn payload(&self) -> Result<Option<Payload>> {
        let (Some(path), Some(id_offset)) = (&self.payload, self.id_offset) else {
            return Ok(None);
        };
        let file = input::open_again("--payload", path, MAX_PAYLOAD)?;
        Ok(Some(Payload {
            bytes: input::read_up_to(file, path, MAX_PAYLOAD)?,
            id_offset,
            id_size: self.id_size.unwrap_or(4),
            reply_id_offset: self.reply_id_offset.unwrap_or(id_offset),
        }))
    }

    fn edns(&self) -> Option<Edns> {
        let is_wanted = self.edns || self.dnssec || self.edns_size.is_some();
        let udp_size = self.edns_size.unwrap_or(Edns::DEFAULT_UDP_SIZE);
        is_wanted.then_some(Edns {
            udp_size,
            wants_dnssec: self.dnssec,
        })
    }

    /// Reads the files that the flags name.
    pub fn load(&self, protocol: Protocol, transport: Transport) -> Result<Inputs> {
        Ok(Inputs {
            transport,
            size: self.size,
            reply_size: self.reply_size,
            queries: self.queries.as_deref().map(read_queries).transpose()?,
            edns: self.edns(),
            secret: self.secret(protocol)?,
            user: self.user.clone(),
            password: self.password(protocol)?,
            cache: Wishes {
                writes: self.writes,
                keys: self.keys,
                key_prefix: self.key_prefix.clone(),
                value_sizes: self.value_size.clone(),
                expiry: self.expiry,
            },
            oids: self.oid.clone(),
            payload: self.payload()?,
        })
    }
}
