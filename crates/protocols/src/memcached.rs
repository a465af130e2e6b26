//! memcached's `get` and `set`, in its text protocol.

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{
    EXPIRY, KEY_PREFIX, KEYS, PROTOCOL, SECRET_FILE, USER, VALUE_SIZE, WRITES,
};
use shortwire_base::{Result, require};
use shortwire_datapath::stream::{Frame, Framing};

use crate::cache::{self, ERROR, HIT, MISS, Mix, STORED, Sink};
use crate::session::Greeting;
use crate::{Codec, Context, Facts, Inputs, Matching, Reply, Request, Secret};

const VALUE: &[u8] = b"VALUE ";
const AFTER_VALUE: &[u8] = b"\r\nEND\r\n";
const ERRORS: [&[u8]; 4] = [b"ERROR", b"CLIENT_ERROR", b"SERVER_ERROR", b"NOT_STORED"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub(crate) mix: Mix,
    login: Option<(String, Secret)>,
}

impl crate::Spec for Spec {
    const FACTS: Facts = Facts {
        port: 11211,
        takes: &[
            WRITES,
            KEYS,
            KEY_PREFIX,
            VALUE_SIZE,
            EXPIRY,
            SECRET_FILE,
            USER,
        ],
        udp_flows: None,
        tcp_flows: Some(cache::CONNECTIONS),
        served_as: None,
    };
    type Codec = Client;

    fn new(inputs: Inputs) -> Result<Self> {
        require!(
            inputs.user.is_some() == inputs.secret.is_some(),
            "a memcached login needs both {USER} NAME and a password, in {SECRET_FILE} FILE or in \
             SHORTWIRE_SECRET."
        );
        Ok(Self {
            mix: Mix::new(inputs.cache)?,
            login: inputs.user.zip(inputs.secret),
        })
    }

    fn codec(&self, _: Context) -> Client {
        Client {
            spec: self.clone(),
            value: cache::value(&self.mix),
        }
    }
}

pub struct Client {
    spec: Spec,
    value: Vec<u8>,
}

/// The key and the value's length, from what follows `VALUE `.
#[inline]
fn value_header(fields: &[u8]) -> Option<(&[u8], usize)> {
    let mut fields = fields.split(|&byte| byte == b' ');
    let (key, _flags, len) = (fields.next()?, fields.next()?, fields.next()?);
    Some((key, cache::length(len)?))
}

#[inline]
fn frame(bytes: &[u8]) -> Frame {
    if bytes.first().is_some_and(|first| !b"VESCN".contains(first)) {
        return Frame::Bad("malformed");
    }
    let line = match cache::first_line(bytes) {
        Ok(line) => line,
        Err(frame) => return frame,
    };
    match line.strip_prefix(VALUE).map(value_header) {
        Some(Some((_, len))) => Frame::Length(line.len() + 2 + len + AFTER_VALUE.len()),
        Some(None) => Frame::Bad("bad_length"),
        None => Frame::Length(line.len() + 2),
    }
}

fn is_error(message: &[u8]) -> bool {
    ERRORS.iter().any(|word| message.starts_with(word))
}

fn check_login(reply: &[u8]) -> std::result::Result<(), String> {
    match reply {
        b"STORED\r\n" => Ok(()),
        _ if is_error(reply) => Err(format!(
            "it refused the login with {}. Check {SECRET_FILE} and {USER}.",
            cache::quoted(reply)
        )),
        _ => Err(format!(
            "what answered the login is no memcached. Check {PROTOCOL} and the port."
        )),
    }
}

impl Client {
    #[inline]
    fn compose(&self, request: Request, out: &mut impl Sink) {
        let mix = &self.spec.mix;
        let operation = mix.operation(request);
        match operation.value_len {
            None => out.bytes(b"get "),
            Some(_) => out.bytes(b"set "),
        }
        out.bytes(mix.key_prefix.as_bytes());
        out.number(operation.key);
        if let Some(len) = operation.value_len {
            out.bytes(b" 0 ");
            out.number(mix.expiry_s);
            out.bytes(b" ");
            out.number(len as u64);
            out.bytes(b"\r\n");
            out.bytes(&self.value[..len]);
        }
        out.bytes(b"\r\n");
    }

    #[inline]
    fn is_key_of(&self, key: &[u8], request: Request) -> bool {
        let mix = &self.spec.mix;
        let number = mix.operation(request).key;
        key.strip_prefix(mix.key_prefix.as_bytes())
            == Some(itoa::Buffer::new().format(number).as_bytes())
    }
}

impl Codec for Client {
    fn matching(&self) -> Matching {
        Matching::InOrder
    }

    fn framing(&self) -> Framing {
        Framing::Header(frame)
    }

    #[inline]
    fn request_len(&self, request: Request) -> usize {
        let mut len = 0;
        self.compose(request, &mut len);
        len
    }

    #[inline]
    fn write(&self, request: Request, mut out: &mut [u8]) {
        self.compose(request, &mut out);
    }

    #[inline]
    fn read(&self, message: &[u8]) -> Reply {
        match message {
            b"END\r\n" => cache::answer(MISS),
            b"STORED\r\n" => cache::answer(STORED),
            _ if frame(message) != Frame::Length(message.len()) => Reply::Invalid("malformed"),
            _ if message.starts_with(VALUE) && message.ends_with(AFTER_VALUE) => cache::answer(HIT),
            _ if is_error(message) => cache::answer(ERROR),
            _ => Reply::Invalid("malformed"),
        }
    }

    #[inline]
    fn mismatch(&self, message: &[u8], request: Request) -> Option<&'static str> {
        let Some(fields) = message.strip_prefix(VALUE) else {
            return self
                .spec
                .mix
                .mismatch(message.starts_with(b"STORED"), request)
                .filter(|_| !is_error(message));
        };
        let key = fields
            .split(|&byte| byte == b' ')
            .next()
            .unwrap_or_default();
        let fits = self.is_key_of(key, request) && !self.spec.mix.is_write(request);
        (!fits).then_some("payload_differs")
    }

    fn answer_kinds(&self) -> &'static [&'static str] {
        &cache::ANSWER_KINDS
    }

    fn usual_answers(&self) -> &'static [usize] {
        &[HIT, MISS, STORED]
    }

    fn explain_refusal(&self, message: &[u8]) -> Option<String> {
        Some(format!("The first error was {}.", cache::quoted(message)))
    }

    /// A server with `--auth-file` takes the first `set` as a login. One without would store the
    /// password, so it has expired already.
    fn greeting(&self) -> Option<Greeting> {
        let (user, password) = self.spec.login.as_ref()?;
        let login = [user.as_bytes(), b" ", &password.0].concat();
        let command = format!("set shortwire:login 0 -1 {}\r\n", login.len());
        Some(Greeting {
            request: Secret([command.as_bytes(), &login, b"\r\n"].concat()),
            check: check_login,
        })
    }

    fn explain(&self, _message: &[u8]) -> Option<String> {
        None
    }
}
