//! Redis's GET and SET, in RESP2.

use serde::{Deserialize, Serialize};
use shortwire_base::parameter::{
    EXPIRY, KEY_PREFIX, KEYS, PROTOCOL, SECRET_FILE, USER, VALUE_SIZE, WRITES,
};
use shortwire_base::{Result, require};
use shortwire_datapath::stream::{Frame, Framing};

use crate::cache::{self, ERROR, HIT, MISS, Mix, STORED, Sink};
use crate::session::Greeting;
use crate::{Codec, Context, Facts, Inputs, Matching, Reply, Request, Secret};

const NIL: &[u8] = b"$-1\r\n";
const OK: &[u8] = b"+OK\r\n";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub(crate) mix: Mix,
    user: Option<String>,
    password: Option<Secret>,
}

impl crate::Spec for Spec {
    const FACTS: Facts = Facts {
        port: 6379,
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
            inputs.user.is_none() || inputs.secret.is_some(),
            "{USER} needs a password, in {SECRET_FILE} FILE or in SHORTWIRE_SECRET."
        );
        Ok(Self {
            mix: Mix::new(inputs.cache)?,
            user: inputs.user,
            password: inputs.secret,
        })
    }

    fn codec(&self, _: Context) -> Client {
        let expiry = self.mix.expiry_s.to_string();
        Client {
            spec: self.clone(),
            value: cache::value(&self.mix),
            expiry: [bulk(b"EX"), bulk(expiry.as_bytes())].concat(),
        }
    }
}

pub struct Client {
    spec: Spec,
    value: Vec<u8>,
    /// The last two arguments of a SET.
    expiry: Vec<u8>,
}

fn bulk(text: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", text.len()).as_bytes(), text, b"\r\n"].concat()
}

#[inline]
fn frame(bytes: &[u8]) -> Frame {
    if bytes.starts_with(OK) {
        return Frame::Length(OK.len());
    }
    if !matches!(bytes.first(), None | Some(b'$' | b'+' | b'-')) {
        return Frame::Bad("malformed");
    }
    let line = match cache::first_line(bytes) {
        Ok(line) => line,
        Err(frame) => return frame,
    };
    match line {
        [b'$', len @ ..] if len != b"-1" => match cache::length(len) {
            Some(len) => Frame::Length(line.len() + 2 + len + 2),
            None => Frame::Bad("bad_length"),
        },
        _ => Frame::Length(line.len() + 2),
    }
}

fn check_login(reply: &[u8]) -> std::result::Result<(), String> {
    if reply == OK {
        return Ok(());
    }
    if !reply.starts_with(b"-") {
        return Err(format!(
            "what answered AUTH is no Redis. Check {PROTOCOL} and the port."
        ));
    }
    // A server that doesn't know the command repeats its arguments, in quotes.
    let words = reply[1..]
        .split(|byte| b"'`\"".contains(byte))
        .next()
        .unwrap_or_default();
    Err(format!(
        "it refused the login with {}. Check {SECRET_FILE} and {USER}.",
        cache::quoted(words)
    ))
}

impl Client {
    #[inline]
    fn compose(&self, request: Request, out: &mut impl Sink) {
        let mix = &self.spec.mix;
        let operation = mix.operation(request);
        match operation.value_len {
            None => out.bytes(b"*2\r\n$3\r\nGET\r\n$"),
            Some(_) => out.bytes(b"*5\r\n$3\r\nSET\r\n$"),
        }
        out.number((mix.key_prefix.len() + cache::digits(operation.key)) as u64);
        out.bytes(b"\r\n");
        out.bytes(mix.key_prefix.as_bytes());
        out.number(operation.key);
        out.bytes(b"\r\n");
        if let Some(len) = operation.value_len {
            out.bytes(b"$");
            out.number(len as u64);
            out.bytes(b"\r\n");
            out.bytes(&self.value[..len]);
            out.bytes(b"\r\n");
            out.bytes(&self.expiry);
        }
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
            NIL => cache::answer(MISS),
            OK => cache::answer(STORED),
            _ if frame(message) != Frame::Length(message.len()) || !message.ends_with(b"\r\n") => {
                Reply::Invalid("malformed")
            }
            [b'$', ..] => cache::answer(HIT),
            [b'-', ..] => cache::answer(ERROR),
            _ => Reply::Invalid("malformed"),
        }
    }

    #[inline]
    fn mismatch(&self, message: &[u8], request: Request) -> Option<&'static str> {
        match message.first()? {
            b'-' => None,
            first => self.spec.mix.mismatch(*first == b'+', request),
        }
    }

    fn answer_kinds(&self) -> &'static [&'static str] {
        &cache::ANSWER_KINDS
    }

    fn usual_answers(&self) -> &'static [usize] {
        &[HIT, MISS, STORED]
    }

    fn explain_refusal(&self, message: &[u8]) -> Option<String> {
        let words = message.strip_prefix(b"-")?;
        let advice = match words.split(|&byte| byte == b' ').next()? {
            b"NOAUTH" => format!(" Give the password in {SECRET_FILE} FILE."),
            b"READONLY" => format!(" For a replica, give {WRITES} 0."),
            b"MOVED" => format!(
                " In a cluster, keep the keys on this node with a hash tag in {KEY_PREFIX}, as in \
                 'shortwire:{{a}}'."
            ),
            _ => String::new(),
        };
        Some(format!(
            "The first error was {}.{advice}",
            cache::quoted(words)
        ))
    }

    fn greeting(&self) -> Option<Greeting> {
        let password = self.spec.password.as_ref()?;
        let mut words = vec![bulk(b"AUTH")];
        words.extend(self.spec.user.iter().map(|user| bulk(user.as_bytes())));
        words.push(bulk(&password.0));
        let count = format!("*{}\r\n", words.len()).into_bytes();
        Some(Greeting {
            request: Secret([count, words.concat()].concat()),
            check: check_login,
        })
    }

    fn explain(&self, _message: &[u8]) -> Option<String> {
        None
    }
}
