//! Which certificates of a server are accepted.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, DigitallySignedStruct, RootCertStore, SignatureScheme};
use serde::{Deserialize, Serialize};
use shortwire_base::parameter::CA_FILE;
use shortwire_base::{Error, Result, require};

/// Whose certificates to accept.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Trust {
    /// Those of the authorities that the client's host knows.
    #[default]
    System,
    /// These, in DER, and those that they have signed.
    Only(Vec<Vec<u8>>),
    Any,
}

impl Trust {
    /// Takes only the certificates from PEM text, which may hold a private key too.
    pub fn only(pem: &str) -> Result<Self> {
        let found = certificates(pem.as_bytes(), CA_FILE)?;
        Ok(Self::Only(
            found
                .iter()
                .map(|certificate| certificate.to_vec())
                .collect(),
        ))
    }
}

pub fn certificates(
    pem: &[u8],
    role: impl std::fmt::Display,
) -> Result<Vec<CertificateDer<'static>>> {
    let found: std::result::Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let found = found.map_err(|cause| Error::invalid(format!("{role} is damaged: {cause}.")))?;
    require!(
        !found.is_empty(),
        "{role} holds no certificate. It needs PEM text, which starts with -----BEGIN \
         CERTIFICATE-----. Convert DER with `openssl x509 -inform der -in FILE`."
    );
    Ok(found)
}

/// The usual checks, with two exceptions that the user can ask for.
#[derive(Debug)]
pub struct Verifier {
    /// `None` accepts every certificate.
    roots: Option<RootCertStore>,
    /// The user's own. `openssl req -x509` marks a server's certificate as an authority, which
    /// webpki refuses even if it is the very one that is trusted.
    named: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(trust: &Trust, algorithms: WebPkiSupportedAlgorithms) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        let mut named = Vec::new();
        match trust {
            Trust::Any => {}
            Trust::System => {
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            }
            Trust::Only(certificates) => {
                named = certificates
                    .iter()
                    .cloned()
                    .map(CertificateDer::from)
                    .collect();
                roots.add_parsable_certificates(named.iter().cloned());
                require!(
                    !roots.is_empty(),
                    "no certificate in {CA_FILE} can be read as X.509."
                );
            }
        }
        let roots = (!matches!(trust, Trust::Any)).then_some(roots);
        Ok(Self {
            roots,
            named,
            algorithms,
        })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> std::result::Result<ServerCertVerified, rustls::Error> {
        let Some(roots) = &self.roots else {
            return Ok(ServerCertVerified::assertion());
        };
        let parsed = rustls::server::ParsedCertificate::try_from(end_entity)?;
        let chain = rustls::client::verify_server_cert_signed_by_trust_anchor(
            &parsed,
            roots,
            intermediates,
            now,
            self.algorithms.all,
        );
        match chain {
            // webpki checks the dates before it gets to either of these.
            Err(rustls::Error::InvalidCertificate(
                CertificateError::Other(_) | CertificateError::UnknownIssuer,
            )) if self.named.contains(end_entity) => {}
            other => other?,
        }
        rustls::client::verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> std::result::Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
