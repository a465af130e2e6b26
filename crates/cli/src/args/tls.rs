//! The flags of TLS and of DNS over HTTPS.

use std::path::{Path, PathBuf};

use clap::Args;
use shortwire_base::Result;
use shortwire_protocols::Secret;
use shortwire_protocols::session::{Https, Identity, Tls, Trust};

use super::refuse;
use crate::files::input;

const MAX_PEM: u64 = 16 << 20;

#[derive(Debug, Args)]
#[command(next_help_heading = "TLS")]
pub struct TlsArgs {
    /// Use TLS over TCP. With dns that is DNS over TLS, on port 853 by default
    #[arg(long)]
    tls: bool,
    /// dns: use DNS over HTTPS (HTTP/2), on port 443 by default
    #[arg(long)]
    https: bool,
    /// Trust only these certificates, in PEM [default: this host's authorities]
    #[arg(long, value_name = "FILE", conflicts_with = "insecure")]
    ca_file: Option<PathBuf>,
    /// The name to ask for, and to find in the certificate [default: the TARGET's]
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// Accept any certificate
    #[arg(long)]
    insecure: bool,
    /// Our own certificate in PEM, for a server that asks for one
    #[arg(long, value_name = "FILE")]
    cert_file: Option<PathBuf>,
    /// Its private key [default: the one in --cert-file]
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// Make every handshake a full one
    #[arg(long)]
    no_resume: bool,
    /// The path of the URL [default: /dns-query]
    #[arg(long, value_name = "PATH")]
    https_path: Option<String>,
    /// Send GET instead of POST, which an HTTP cache may answer
    #[arg(long)]
    https_get: bool,
}

fn read_pem(flag: &str, path: &Path) -> Result<String> {
    input::text_of(input::open_again(flag, path, MAX_PEM)?, path, MAX_PEM)
}

impl TlsArgs {
    pub fn is_on(&self) -> bool {
        self.tls || self.https
    }

    fn trust(&self) -> Result<Trust> {
        Ok(match &self.ca_file {
            Some(path) => Trust::only(&read_pem("--ca-file", path)?)?,
            None if self.insecure => Trust::Any,
            None => Trust::System,
        })
    }

    fn identity(&self) -> Result<Option<Identity>> {
        let Some(path) = &self.cert_file else {
            return Ok(None);
        };
        let certificates = read_pem("--cert-file", path)?;
        let key = match &self.key_file {
            Some(path) => read_pem("--key-file", path)?,
            None => certificates.clone(),
        };
        Ok(Some(Identity {
            certificates: Secret(certificates.into()),
            key: Secret(key.into()),
        }))
    }

    /// Reads the files that the flags name.
    pub fn load(&self) -> Result<Option<Tls>> {
        let has_files = self.ca_file.is_some() || self.cert_file.is_some();
        let shapes_tls = has_files || self.server_name.is_some() || self.insecure || self.no_resume;
        refuse(&[
            (
                shapes_tls && !self.is_on(),
                "--ca-file, --server-name, --insecure, --cert-file and --no-resume need --tls or \
                 --https.",
            ),
            (
                (self.https_path.is_some() || self.https_get) && !self.https,
                "--https-path and --https-get need --https.",
            ),
        ])?;
        if !self.is_on() {
            return Ok(None);
        }
        Ok(Some(Tls {
            server_name: self.server_name.clone(),
            trust: self.trust()?,
            identity: self.identity()?,
            resumes: !self.no_resume,
            https: self.https.then(|| Https {
                path: self
                    .https_path
                    .clone()
                    .unwrap_or(Https::DEFAULT_PATH.into()),
                uses_get: self.https_get,
            }),
        }))
    }
}
