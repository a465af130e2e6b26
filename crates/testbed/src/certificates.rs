//! Certificates, made by OpenSSL.

use tempfile::TempDir;

use crate::{Process, SERVER_IP, command};

/// A folder with an authority's `ca.pem`, and `NAME.pem` with `NAME.key` for each of `server`,
/// `client` and `self`. The first two are signed by the authority.
pub struct Certificates(TempDir);

impl Certificates {
    /// The name in the server's certificate, beside its address.
    pub const NAME: &str = "dns.example.test";

    pub fn make() -> Self {
        let certificates = Self(tempfile::tempdir().unwrap());
        let names = format!("-addext subjectAltName=DNS:{},IP:{SERVER_IP}", Self::NAME);
        let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
        for (name, options) in [
            ("ca", ""),
            ("server", &format!("{signed} {names}")),
            ("client", signed),
            ("self", &names),
        ] {
            let line = format!(
                "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
                 -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
            );
            let made = command(&line)
                .current_dir(certificates.0.path())
                .output()
                .unwrap();
            assert!(made.status.success(), "{made:?}");
        }
        certificates
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    /// Makes `self.pem` one whose last day was yesterday.
    pub fn expire_self_signed(&self) {
        let [pem, key] = ["self.pem", "self.key"].map(|file| self.path(file));
        let line = format!("openssl x509 -in {pem} -signkey {key} -days -1 -out {pem}");
        Process::spawn(&line).finish().expect_status(0);
    }
}
