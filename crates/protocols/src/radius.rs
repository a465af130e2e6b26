//! RADIUS: Access-Request with PAP (RFC 2865) or Status-Server (RFC 5997), each with a
//! Message-Authenticator (RFC 3579).

use hmac::{Hmac, KeyInit, Mac};
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{PASSWORD_FILE, PROTOCOL, SECRET_FILE, USER};
use shortwire_base::{Error, Result, require};
use shortwire_datapath::stream::Framing;

use crate::codec::use_echo;
use crate::spec::MANY_PORTS;
use crate::{Answer, Codec, Context, Facts, IdSpace, Inputs, Matching, Reply, Request, Secret};

const HEADER: usize = 20;
const BLOCK: usize = 16;
const ACCESS_REQUEST: u8 = 1;
const STATUS_SERVER: u8 = 12;
const USER_NAME: u8 = 1;
const USER_PASSWORD: u8 = 2;
const NAS_IDENTIFIER: u8 = 32;
const MESSAGE_AUTHENTICATOR: u8 = 80;
/// The Message-Authenticator is the first attribute, which leaves a forger no room before it.
const SIGNATURE_AT: usize = HEADER + 2;

const ANSWER_CODES: [u8; 4] = [2, 3, 11, 5];
const ANSWER_KINDS: [&str; 4] = [
    "ACCESS_ACCEPT",
    "ACCESS_REJECT",
    "ACCESS_CHALLENGE",
    "ACCOUNTING_RESPONSE",
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Login {
    pub user: String,
    pub password: Secret,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    secret: Secret,
    /// Without one, the requests are Status-Server.
    login: Option<Login>,
}

impl crate::Spec for Spec {
    const FACTS: Facts = Facts {
        port: 1812,
        takes: &[SECRET_FILE, USER, PASSWORD_FILE],
        udp_flows: Some(MANY_PORTS),
        tcp_flows: None,
        served_as: None,
    };
    type Codec = Client;

    fn new(inputs: Inputs) -> Result<Self> {
        let Some(secret) = inputs.secret else {
            return Err(Error::invalid(format!(
                "{PROTOCOL} radius needs the shared secret, in {SECRET_FILE} FILE or in \
                 SHORTWIRE_SECRET."
            )));
        };
        let login = match (inputs.user, inputs.password) {
            (Some(user), Some(password)) => Some(Login { user, password }),
            (Some(_), None) => {
                return Err(Error::invalid(format!(
                    "{USER} needs a password, in {PASSWORD_FILE} FILE or in SHORTWIRE_PASSWORD."
                )));
            }
            (None, _) => None,
        };
        if let Some(Login { user, password }) = &login {
            require!(
                (1..=253).contains(&user.len()),
                "a RADIUS user's name has 1 to 253 bytes."
            );
            require!(
                password.0.len() <= 128,
                "a RADIUS password has 128 bytes at most."
            );
        }
        Ok(Self { secret, login })
    }

    fn codec(&self, _: Context) -> Client {
        Client::new(&self.secret, self.login.as_ref())
    }
}

pub struct Client {
    secret: Secret,
    signer: Hmac<Md5>,
    /// With the password in the clear, at its end.
    request: Vec<u8>,
    password_len: usize,
    /// Each request's authenticator follows from this and its number, so that none has to be
    /// stored.
    salt: [u8; BLOCK],
}

fn push_attribute(out: &mut Vec<u8>, kind: u8, value: &[u8]) {
    out.extend([kind, 2 + value.len() as u8].iter().chain(value));
}

/// Where the value of the Message-Authenticator starts, if there is one. An error if the attributes
/// are broken.
fn find_signature(packet: &[u8]) -> std::result::Result<Option<usize>, ()> {
    let mut at = HEADER;
    let mut found = None;
    while at < packet.len() {
        let len = usize::from(*packet.get(at + 1).ok_or(())?);
        if len < 2 || at + len > packet.len() {
            return Err(());
        }
        if packet[at] == MESSAGE_AUTHENTICATOR {
            if len != 2 + BLOCK {
                return Err(());
            }
            found = Some(at + 2);
        }
        at += len;
    }
    Ok(found)
}

/// Bytes past the declared length are padding.
fn trim(message: &[u8]) -> Option<&[u8]> {
    let len = u16::from_be_bytes(*message.get(2..)?.first_chunk()?);
    message
        .get(..len.into())
        .filter(|packet| packet.len() >= HEADER)
}

impl Client {
    pub fn new(secret: &Secret, login: Option<&Login>) -> Self {
        let mut request = vec![0; HEADER];
        request[0] = if login.is_some() {
            ACCESS_REQUEST
        } else {
            STATUS_SERVER
        };
        push_attribute(&mut request, MESSAGE_AUTHENTICATOR, &[0; BLOCK]);
        push_attribute(&mut request, NAS_IDENTIFIER, b"shortwire");
        let mut password = Vec::new();
        if let Some(login) = login {
            password.clone_from(&login.password.0);
            password.resize(password.len().max(1).next_multiple_of(BLOCK), 0);
            push_attribute(&mut request, USER_NAME, login.user.as_bytes());
            push_attribute(&mut request, USER_PASSWORD, &password);
        }
        let len = request.len() as u16;
        request[2..4].copy_from_slice(&len.to_be_bytes());
        let mut salt = [0; BLOCK];
        getrandom::fill(&mut salt).expect("Linux has getrandom");
        let signer = Hmac::new_from_slice(&secret.0).expect("HMAC takes a key of any length");
        Self {
            secret: secret.clone(),
            signer,
            request,
            password_len: password.len(),
            salt,
        }
    }

    fn authenticator(&self, seq: u64) -> [u8; BLOCK] {
        Md5::new()
            .chain_update(self.salt)
            .chain_update(seq.to_be_bytes())
            .finalize()
            .into()
    }
}

impl Codec for Client {
    fn matching(&self) -> Matching {
        Matching::ById(IdSpace::Scarce(8))
    }

    fn framing(&self) -> Framing {
        Framing::Any
    }

    fn request_len(&self, _: Request) -> usize {
        self.request.len()
    }

    fn write(&self, request: Request, out: &mut [u8]) {
        let mut chained = self.authenticator(request.seq);
        out.copy_from_slice(&self.request);
        out[1] = request.id as u8;
        out[4..HEADER].copy_from_slice(&chained);
        let password = &mut out[self.request.len() - self.password_len..];
        let (blocks, _) = password.as_chunks_mut::<BLOCK>();
        for block in blocks {
            let mask = Md5::new()
                .chain_update(&self.secret.0)
                .chain_update(chained)
                .finalize();
            for (byte, mask) in block.iter_mut().zip(mask) {
                *byte ^= mask;
            }
            chained = *block;
        }
        let signature = self
            .signer
            .clone()
            .chain_update(&*out)
            .finalize()
            .into_bytes();
        out[SIGNATURE_AT..][..BLOCK].copy_from_slice(&signature);
    }

    fn read(&self, message: &[u8]) -> Reply {
        let Some(packet) = trim(message) else {
            return Reply::Invalid("truncated");
        };
        match ANSWER_CODES.iter().position(|&code| code == packet[0]) {
            Some(kind) => Reply::Answer(Answer {
                id: packet[1].into(),
                kind,
                ..Answer::default()
            }),
            None => Reply::Invalid("not_a_reply"),
        }
    }

    fn mismatch(&self, message: &[u8], Request { seq, .. }: Request) -> Option<&'static str> {
        let Some((packet, Ok(signature_at))) =
            trim(message).map(|packet| (packet, find_signature(packet)))
        else {
            return Some("malformed");
        };
        let start = &packet[..4];
        let asked = self.authenticator(seq);
        let digest = Md5::new()
            .chain_update(start)
            .chain_update(asked)
            .chain_update(&packet[HEADER..])
            .chain_update(&self.secret.0);
        let is_signed = |at: usize| {
            let signer = self
                .signer
                .clone()
                .chain_update(start)
                .chain_update(asked)
                .chain_update(&packet[HEADER..at]);
            signer
                .chain_update([0; BLOCK])
                .chain_update(&packet[at + BLOCK..])
                .verify_slice(&packet[at..][..BLOCK])
                .is_ok()
        };
        let is_authentic =
            digest.finalize()[..] == packet[4..HEADER] && signature_at.is_none_or(is_signed);
        (!is_authentic).then_some("bad_authenticator")
    }

    fn lateness_hint(&self) -> Option<String> {
        Some("Servers delay an Access-Reject, so check the user and the password too.".into())
    }

    fn answer_kinds(&self) -> &'static [&'static str] {
        &ANSWER_KINDS
    }

    fn silence_hint(&self) -> Option<String> {
        let mut hint = String::from(
            "A wrong shared secret is a likely cause: a RADIUS server ignores those requests, and \
             clients that it doesn't know.",
        );
        if self.request[0] == STATUS_SERVER {
            hint +=
                &format!(" Some also ignore Status-Server, for which {USER} sends Access-Request.");
        }
        Some(hint)
    }

    fn explain(&self, message: &[u8]) -> Option<String> {
        match trim(message)?[0] {
            code if code == self.request[0] => Some(use_echo()),
            code => ANSWER_CODES.contains(&code).then(|| {
                "The replies fail verification: a wrong shared secret is the likely cause.".into()
            }),
        }
    }
}
