//! A real nginx with HTTP/2, on port 443 of the server's address.

use std::fs;

use tempfile::TempDir;

use crate::{Certificates, Host, Process, SERVER_IP};

pub struct Nginx {
    _process: Process,
    folder: TempDir,
}

impl Nginx {
    /// `settings` go into its `server` block, and `limit_req zone=all` there allows 1 request a
    /// minute.
    pub fn start(host: &Host, certificates: &Certificates, settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        let [pem, key] = ["server.pem", "server.key"].map(|file| certificates.path(file));
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path {path};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; user root; pid {path}/pid; events {{}}
http {{
 {temporary}
 log_format status $status;
 access_log {path}/statuses status;
 limit_req_zone $server_port zone=all:1m rate=1r/m;
 server {{
  listen {SERVER_IP}:443 ssl http2;
  ssl_certificate {pem};
  ssl_certificate_key {key};
  {settings}
 }}
}}
"
        );
        fs::write(folder.path().join("nginx.conf"), config).unwrap();
        let process = host.spawn(&format!("nginx -e stderr -c {path}/nginx.conf"));
        host.wait_for_port(443);
        Self {
            _process: process,
            folder,
        }
    }

    /// How many requests its log has with this status.
    pub fn answered_with(&self, status: u16) -> u64 {
        let log = fs::read_to_string(self.folder.path().join("statuses")).unwrap();
        log.lines()
            .filter(|line| line.parse() == Ok(status))
            .count() as u64
    }
}
