//! A real Redis and a real memcached, on the server's address.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::{Certificates, Host, PATIENCE, Process, SERVER_IP, named_number};

pub struct Redis {
    _process: Process,
    folder: tempfile::TempDir,
}

impl Redis {
    pub const TLS_PORT: u16 = 6380;

    /// `launcher` goes before the command, and `options` after it.
    pub fn start(host: &Host, launcher: &str, options: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        let mut process = host.spawn(&format!(
            "{launcher} redis-server --bind {SERVER_IP} --protected-mode no --save '' --dir \
             {path} --unixsocket {path}/socket {options}"
        ));
        process.wait_for_output("eady to accept connections");
        Self {
            _process: process,
            folder,
        }
    }

    /// The options for TLS on [`Self::TLS_PORT`], where it asks for a client's certificate.
    pub fn tls_options(certificates: &Certificates) -> String {
        let [pem, key, ca] =
            ["server.pem", "server.key", "ca.pem"].map(|file| certificates.path(file));
        format!(
            "--tls-port {} --tls-cert-file {pem} --tls-key-file {key} --tls-ca-cert-file {ca}",
            Self::TLS_PORT
        )
    }

    /// Runs `redis-cli` with these arguments.
    pub fn ask(&self, arguments: &str) -> String {
        let line = format!(
            "redis-cli -s {}/socket {arguments}",
            self.folder.path().display()
        );
        Process::spawn(&line).finish().expect_status(0).stdout
    }

    /// A number of `INFO`. For a command, that is how often it was called.
    pub fn counter(&self, name: &str) -> u64 {
        let info = self.ask("info all").replace("calls=", "").replace(',', " ");
        named_number(&info, name, ":").unwrap_or(0)
    }
}

pub struct Memcached {
    _process: Process,
}

impl Memcached {
    pub const PORT: u16 = 11211;
    pub const TLS_PORT: u16 = 11212;

    /// With `certificates`, it has TLS on [`Self::TLS_PORT`] too.
    pub fn start(host: &Host, certificates: Option<&Certificates>, options: &str) -> Self {
        let listen = match certificates {
            Some(certificates) => format!(
                "-Z -o ssl_chain_cert={},ssl_key={} -l notls:{SERVER_IP}:{},{SERVER_IP}:{}",
                certificates.path("server.pem"),
                certificates.path("server.key"),
                Self::PORT,
                Self::TLS_PORT
            ),
            None => format!("-l {SERVER_IP}"),
        };
        let process = host.spawn(&format!("memcached -u root -t 2 {listen} {options}"));
        host.wait_for_port(if certificates.is_some() {
            Self::TLS_PORT
        } else {
            Self::PORT
        });
        Self { _process: process }
    }

    pub fn ask(&self, host: &Host, commands: &str) -> String {
        let mut stream = host.enter(|| TcpStream::connect((SERVER_IP, Self::PORT)).unwrap());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        write!(stream, "{commands}\r\nquit\r\n").unwrap();
        let mut replies = String::new();
        stream.read_to_string(&mut replies).unwrap();
        replies
    }

    pub fn counters<const N: usize>(&self, host: &Host, names: [&str; N]) -> [u64; N] {
        let stats = self.ask(host, "stats");
        names.map(|name| named_number(&stats, &format!("STAT {name} "), "").expect(name))
    }
}
