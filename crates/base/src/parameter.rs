//! What a message can tell its reader to change.
//!
//! A message mentions a parameter through one of these constants, and the program decides how that
//! is written: `--xdp-mode` for a user of the command, and `xdp_mode` for a user of the library.

use std::fmt;
use std::sync::OnceLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter(&'static str);

macro_rules! parameters {
    ($($name:ident),+ $(,)?) => {
        $(pub const $name: Parameter = Parameter(stringify!($name));)+
        pub const ALL: &[Parameter] = &[$($name),+];
    };
}

parameters! {
    ALLOW, BACKGROUND, BACKGROUND_TO, BATCH, BETTER, BUSY_POLL, CA_FILE, CERT_FILE,
    CLIENT_INTERFACE, CONGESTION, CONNECTION_PER_REQUEST, COUNT, CPUS, DETAIL, DNSSEC, DURATION,
    EDNS, EDNS_SIZE, EXEC, EXPIRY, FLOWS, FORGET, FORMAT, FREQUENCY, GENERATORS, GOAL, GRO, GSO,
    HOST_WIDE, HTTPS, HTTPS_PATH, ID_OFFSET, ID_SIZE, INSECURE, INTERFACE, IO, IPV4, IPV6,
    IP_ID_SHORTCUT, KEEP_DSCP, KEYS, KEY_FILE, KEY_PREFIX, LAB, LAB_NAPI, LAB_RATE, MAX_REPLY,
    MAX_SIZE, METRIC, METRICS_LISTEN, MULTICAST_TTL, NETNS, OID, ONE_WAY, PACING, PASSWORD_FILE,
    PAYLOAD, PEER_SOCKET, PID, PIN, PORT, PRIORITY, PROTOCOL, QDISC_BYPASS, QUERIES, REPLACE,
    REPLY_ID_OFFSET, REPLY_SIZE, REQUESTS_PER_CONNECTION, ROUNDS, SECRET_FILE, SERVER_ARGS,
    SERVER_NAME, SET, SIZE, SOURCE, SOURCE_PORT, SPIN, SSH, SSH_COMMAND, SSH_COPY, SSH_PATH,
    SSH_SUDO, STAGES, STALL_TIMEOUT, STATE_DIR, STEER, STORE, TARGET, TCP, TIMEOUT, TLS, USER,
    VALUE_SIZE, WINDOW, WORK, WORKERS, WRITES, XDP_MODE, ZERO_COPY,
}

static SPELLING: OnceLock<fn(Parameter) -> String> = OnceLock::new();

/// Sets how messages write a parameter. Only the first call counts.
pub fn spell_with(spelling: fn(Parameter) -> String) {
    SPELLING.get_or_init(|| spelling);
}

impl Parameter {
    /// Such as `xdp_mode`.
    pub fn name(self) -> String {
        self.0.to_lowercase()
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SPELLING.get() {
            Some(spelling) => formatter.write_str(&spelling(*self)),
            None => write!(formatter, "`{}`", self.name()),
        }
    }
}
