//! What stands between a client's messages and the bytes of its connection: TLS, HTTP/2 or a login.

use std::fmt;

/// A session's output. All of a worker's sessions share one, which is emptied after each call.
#[derive(Debug, Default)]
pub struct Buffers {
    /// To be written to the connection.
    pub wire: Vec<u8>,
    /// The next bytes of the replies, as the protocol's framing expects them.
    pub replies: Vec<u8>,
    /// The number of requests that are now known never to get a reply on this connection.
    pub given_up: usize,
    /// How many of `replies` only say that the server will not look at their request.
    pub unheard: usize,
    /// What the server holds against us, if it has said so.
    pub complaint: Option<String>,
    /// Set by the call that completed a TLS handshake.
    pub handshake: Option<Handshake>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handshake {
    pub is_resumed: bool,
    pub version: &'static str,
    pub cipher: &'static str,
}

/// Why a session can't go on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The server has ended it in good order.
    Closed,
    Broken {
        /// The name under which the connection is counted.
        reason: &'static str,
        /// The cause and the fix, as sentences.
        message: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Starting,
    /// It takes this many more requests just now.
    Open {
        room: usize,
    },
    /// It takes no more, for this reason. Replies may still come.
    Ending(&'static str),
}

/// One client's conversations with a server, one connection after another. It does no I/O.
pub trait Session {
    /// Starts over on a new connection.
    fn begin(&mut self, out: &mut Buffers) -> Result<(), Fault>;

    fn receive(&mut self, bytes: &[u8], out: &mut Buffers) -> Result<(), Fault>;

    /// `requests` are whole, and no more than [`Self::stage`] had room for.
    fn send(&mut self, requests: &[u8], out: &mut Buffers) -> Result<(), Fault>;

    /// Gives up on the requests that were already waiting at the last call, where they would
    /// otherwise take up room for ever.
    fn expire(&mut self, out: &mut Buffers) -> Result<(), Fault>;

    /// Takes leave of the server.
    fn end(&mut self, out: &mut Buffers);

    fn stage(&self) -> Stage;
}

pub trait Sessions: fmt::Debug + Send + Sync {
    /// The session of a client that has never met the server.
    fn new_client(&self) -> Box<dyn Session>;
}
