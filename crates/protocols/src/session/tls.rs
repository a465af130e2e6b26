//! TLS 1.2 and 1.3, by rustls.

use std::io::{self, BufRead, Write};
use std::net::IpAddr;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ClientConnection, HandshakeKind,
    ProtocolVersion,
};
use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{CA_FILE, CERT_FILE, HTTPS, INSECURE, KEY_FILE, SERVER_NAME, TLS};
use shortwire_base::{Error, Result};
use shortwire_datapath::stream::session::{Buffers, Fault, Handshake, Session, Stage};

use super::Https;
use super::trust::{Trust, Verifier, certificates};
use crate::Secret;

const HTTP2: &[u8] = b"h2";
/// rustls rounds this down to whole servers, and keeps nothing if that leaves only one.
const TICKETS: usize = 32;

/// A client's own certificates and key, as PEM text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// This text may have the key in it too.
    pub certificates: Secret,
    pub key: Secret,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tls {
    /// `None` stands for the target's address.
    pub server_name: Option<String>,
    pub trust: Trust,
    pub identity: Option<Identity>,
    pub resumes: bool,
    pub https: Option<Https>,
}

impl Tls {
    pub fn name_for(&self, target: IpAddr) -> String {
        self.server_name
            .clone()
            .unwrap_or(target.to_canonical().to_string())
    }

    /// Finds what is wrong with the user's name and files, before anything is started.
    pub fn check(&self) -> Result<()> {
        if let Some(name) = &self.server_name {
            server_name(name)?;
        }
        if let Some(https) = &self.https {
            https.check()?;
        }
        // This host's own authorities are no concern of a generator.
        let trust = match &self.trust {
            Trust::System => &Trust::Any,
            other => other,
        };
        client_config(trust, self.identity.as_ref()).map(drop)
    }
}

fn server_name(name: &str) -> Result<ServerName<'static>> {
    ServerName::try_from(name.to_owned()).map_err(|_| {
        Error::invalid(format!(
            "{name:?} can't be the name in a certificate. Give {SERVER_NAME} a host's name or \
             address."
        ))
    })
}

fn client_config(trust: &Trust, identity: Option<&Identity>) -> Result<ClientConfig> {
    #[expect(
        deprecated,
        reason = "the provider with post-quantum key exchange takes minutes to build"
    )]
    let usual = crypto::ring::default_provider();
    // Real clients start with X25519. P-384 would cost the server several times as much.
    let provider = Arc::new(CryptoProvider {
        kx_groups: vec![X25519, SECP256R1, SECP384R1],
        ..usual
    });
    let verifier = Verifier::new(trust, provider.signature_verification_algorithms)?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|cause| Error::failed(format!("cannot set up TLS: {cause}.")))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let Some(identity) = identity else {
        return Ok(builder.with_no_client_auth());
    };
    let chain = certificates(&identity.certificates.0, CERT_FILE)?;
    let key = PrivateKeyDer::from_pem_slice(&identity.key.0).map_err(|_| {
        Error::invalid(format!(
            "{KEY_FILE} holds no private key. It needs PEM text, with no passphrase."
        ))
    })?;
    builder.with_client_auth_cert(chain, key).map_err(|cause| {
        Error::invalid(format!(
            "cannot use {CERT_FILE} with {KEY_FILE}: {cause}. They must belong together, and the \
             certificate must be of X.509 version 3."
        ))
    })
}

#[derive(Debug)]
pub struct Connector {
    config: ClientConfig,
    name: ServerName<'static>,
    resumes: bool,
}

impl Connector {
    pub fn new(tls: &Tls, target: IpAddr) -> Result<Self> {
        let mut config = client_config(&tls.trust, tls.identity.as_ref())?;
        if tls.https.is_some() {
            config.alpn_protocols = vec![HTTP2.to_vec()];
        }
        Ok(Self {
            config,
            name: server_name(&tls.name_for(target))?,
            resumes: tls.resumes,
        })
    }

    /// Each client keeps its own tickets, so its first handshake is a full one.
    pub fn wrap(&self, inner: Box<dyn Session>) -> Encrypted {
        let mut config = self.config.clone();
        config.resumption = if self.resumes {
            Resumption::in_memory_sessions(TICKETS)
        } else {
            Resumption::disabled()
        };
        Encrypted {
            config: Arc::new(config),
            name: self.name.clone(),
            connection: None,
            is_established: false,
            inner,
        }
    }
}

/// rustls gives a certificate's names as `DnsName("ns.test")` and `IpAddress(192.0.2.1)`.
fn list_names(presented: &[String]) -> String {
    let names: Vec<&str> = presented
        .iter()
        .map(|name| name.split_once('(').map_or(&**name, |(_, rest)| rest))
        .map(|name| name.trim_matches([')', '"']))
        .collect();
    if names.is_empty() {
        return "no name at all".into();
    }
    names.join(" and ")
}

fn explain(error: rustls::Error) -> Fault {
    use AlertDescription::{
        BadCertificate, CertificateRequired, CertificateUnknown, NoApplicationProtocol, UnknownCA,
    };
    use CertificateError::{NotValidForNameContext, Other, UnknownIssuer};
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};

    let (reason, message) = match error {
        InvalidCertificate(NotValidForNameContext {
            expected,
            presented,
        }) => (
            "bad_certificate",
            format!(
                "its certificate is not for {}, but for {}. Give one of its alternative names \
                 with {SERVER_NAME}, or skip the check with {INSECURE}.",
                expected.to_str(),
                list_names(&presented)
            ),
        ),
        InvalidCertificate(UnknownIssuer | Other(_)) => (
            "bad_certificate",
            format!(
                "its certificate is not from an authority that we trust. Name the certificate or \
                 its authority with {CA_FILE}, or skip the check with {INSECURE}."
            ),
        ),
        InvalidCertificate(cause) => (
            "bad_certificate",
            format!(
                "its certificate is not valid: {cause}. Replace it, check {CA_FILE}, or skip the \
                 check with {INSECURE}."
            ),
        ),
        AlertReceived(
            alert @ (CertificateRequired | BadCertificate | CertificateUnknown | UnknownCA),
        ) => (
            "tls_alert",
            format!(
                "it wants a client certificate that it trusts (TLS alert {alert:?}). Give one \
                 with {CERT_FILE} and {KEY_FILE}."
            ),
        ),
        AlertReceived(NoApplicationProtocol) => return no_http2(),
        AlertReceived(alert) => (
            "tls_alert",
            format!("it sent the TLS alert {alert:?}. Its log may say why."),
        ),
        InvalidMessage(_) => (
            "tls_error",
            format!("what it sent is not TLS. Check the port, or drop {TLS} and {HTTPS}."),
        ),
        other => ("tls_error", format!("TLS failed: {other}.")),
    };
    Fault::Broken { reason, message }
}

fn no_http2() -> Fault {
    Fault::Broken {
        reason: "no_http2",
        message: format!(
            "it has TLS, but doesn't offer HTTP/2. Check the port, or use {TLS} for DNS over TLS."
        ),
    }
}

/// rustls reads from and writes to memory here, so these come only from its own limits.
fn overflow(error: io::Error) -> Fault {
    explain(rustls::Error::General(error.to_string()))
}

fn handshake_of(connection: &ClientConnection) -> Handshake {
    let suite = connection.negotiated_cipher_suite();
    Handshake {
        is_resumed: connection.handshake_kind() == Some(HandshakeKind::Resumed),
        version: match connection.protocol_version() {
            Some(ProtocolVersion::TLSv1_2) => "1.2",
            _ => "1.3",
        },
        cipher: suite
            .and_then(|suite| suite.suite().as_str())
            .unwrap_or("unknown"),
    }
}

/// Another session, inside TLS.
pub struct Encrypted {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
    /// `None` until the first connection.
    connection: Option<ClientConnection>,
    is_established: bool,
    inner: Box<dyn Session>,
}

impl Encrypted {
    /// Replaces what the inner session has left in `out.wire` with all that TLS has to send.
    fn seal(&mut self, out: &mut Buffers) -> std::result::Result<(), Fault> {
        let Some(connection) = &mut self.connection else {
            return Ok(());
        };
        let written = connection.writer().write_all(&out.wire);
        out.wire.clear();
        written.map_err(overflow)?;
        while connection.wants_write() {
            connection.write_tls(&mut out.wire).map_err(overflow)?;
        }
        Ok(())
    }

    fn open(&mut self, mut bytes: &[u8], out: &mut Buffers) -> std::result::Result<(), Fault> {
        let Some(connection) = &mut self.connection else {
            return Ok(());
        };
        while !bytes.is_empty() {
            connection.read_tls(&mut bytes).map_err(overflow)?;
            let processed = connection.process_new_packets();
            if !self.is_established && !connection.is_handshaking() && processed.is_ok() {
                self.is_established = true;
                out.handshake = Some(handshake_of(connection));
                if !self.config.alpn_protocols.is_empty()
                    && connection.alpn_protocol() != Some(HTTP2)
                {
                    return Err(no_http2());
                }
                self.inner.begin(out)?;
            }
            // Replies that came before an alert still count.
            let mut reader = connection.reader();
            while let Ok(plain @ [_, ..]) = reader.fill_buf() {
                let len = plain.len();
                self.inner.receive(plain, out)?;
                reader.consume(len);
            }
            if processed.map_err(explain)?.peer_has_closed() {
                return Err(Fault::Closed);
            }
        }
        Ok(())
    }
}

impl Session for Encrypted {
    fn begin(&mut self, out: &mut Buffers) -> std::result::Result<(), Fault> {
        let mut connection =
            ClientConnection::new(Arc::clone(&self.config), self.name.clone()).map_err(explain)?;
        // It is emptied after each call.
        connection.set_buffer_limit(None);
        self.connection = Some(connection);
        self.is_established = false;
        self.seal(out)
    }

    fn receive(&mut self, bytes: &[u8], out: &mut Buffers) -> std::result::Result<(), Fault> {
        let opened = self.open(bytes, out);
        opened.and(self.seal(out))
    }

    fn send(&mut self, requests: &[u8], out: &mut Buffers) -> std::result::Result<(), Fault> {
        let sent = self.inner.send(requests, out);
        sent.and(self.seal(out))
    }

    fn expire(&mut self, out: &mut Buffers) -> std::result::Result<(), Fault> {
        let expired = self.inner.expire(out);
        expired.and(self.seal(out))
    }

    /// OpenSSL forgets a session that ends without its closing alert.
    fn end(&mut self, out: &mut Buffers) {
        self.inner.end(out);
        if let Some(mut connection) = self.connection.take() {
            let _ = connection.writer().write_all(&out.wire);
            out.wire.clear();
            connection.send_close_notify();
            let _ = connection.write_tls(&mut out.wire);
        }
    }

    fn stage(&self) -> Stage {
        if self.is_established {
            self.inner.stage()
        } else {
            Stage::Starting
        }
    }
}
