//! The flags that say what a request holds.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use shortwire_measure::client::Content;
use shortwire_measure::{Edns, Error, Login, Oid, Payload, Queries, Result, Secret};
use shortwire_model::names::Protocol;
use shortwire_model::units::parse_bytes;

use crate::input;

const MAX_SECRET: usize = 1024;
const MAX_PAYLOAD: usize = 1 << 20;

#[derive(Debug, Args)]
#[command(next_help_heading = "Requests")]
pub struct ContentArgs {
    /// The UDP or TCP payload of a request [default: 32]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    pub size: Option<usize>,
    /// The payload of a reply, for native, and for payload over TCP [default: as --size]
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    reply_size: Option<usize>,
    /// dns: a name and a type on each line, as dnsperf reads them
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
    /// radius, snmp: the shared secret or the community [default: $SHORTWIRE_SECRET, or `public` for snmp]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// radius: send Access-Request for this user [default: send Status-Server]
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
fn read_secret(file: Option<&Path>, variable: &str) -> Result<Option<Secret>> {
    let (bytes, place) = match (file, std::env::var_os(variable)) {
        (Some(path), _) => (input::bytes(path, MAX_SECRET)?, format!("{path:?}")),
        (None, Some(value)) => (value.into_vec(), variable.into()),
        (None, None) => return Ok(None),
    };
    let (is_too_long, text) = (bytes.len() > MAX_SECRET, shortwire_model::encoding::as_utf8(bytes));
    match text.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty()).collect::<Vec<_>>()[..] {
        [line] if !is_too_long => Ok(Some(Secret(line.into()))),
        _ => Err(Error::invalid(format!(
            "{place} must hold the secret alone: one line of 1 to {MAX_SECRET} bytes."
        ))),
    }
}

impl ContentArgs {
    pub fn files(&self) -> [(&str, &Option<PathBuf>); 4] {
        [
            ("--queries", &self.queries),
            ("--secret-file", &self.secret_file),
            ("--password-file", &self.password_file),
            ("--payload", &self.payload),
        ]
    }

    pub fn load(&self, protocol: Protocol) -> Result<Content> {
        let login = |user: &String| {
            let missing = || {
                Error::invalid("--user needs a password, in --password-file FILE or in SHORTWIRE_PASSWORD.")
            };
            Ok(Login {
                user: user.clone(),
                password: read_secret(self.password_file.as_deref(), "SHORTWIRE_PASSWORD")?
                    .ok_or_else(missing)?,
            })
        };
        let payload = |(path, id_offset)| {
            let (id_size, reply_id_offset) =
                (self.id_size.unwrap_or(4), self.reply_id_offset.unwrap_or(id_offset));
            Ok(Payload { bytes: input::bytes(path, MAX_PAYLOAD)?, id_offset, id_size, reply_id_offset })
        };
        let wants_secret =
            self.secret_file.is_some() || matches!(protocol, Protocol::Radius | Protocol::Snmp);
        let edns =
            Edns { udp_size: self.edns_size.unwrap_or(Edns::DEFAULT_UDP_SIZE), wants_dnssec: self.dnssec };
        Ok(Content {
            size: self.size,
            reply_size: self.reply_size,
            queries: self.queries.as_deref().map(Queries::load).transpose()?.map(Arc::new),
            edns: (self.edns || self.dnssec || self.edns_size.is_some()).then_some(edns),
            secret: if wants_secret {
                read_secret(self.secret_file.as_deref(), "SHORTWIRE_SECRET")?
            } else {
                None
            },
            login: self.user.as_ref().map(login).transpose()?,
            oids: self.oid.clone(),
            payload: self.payload.as_deref().zip(self.id_offset).map(payload).transpose()?,
        })
    }
}
