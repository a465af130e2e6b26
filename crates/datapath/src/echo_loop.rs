//! Keeps two echo servers from answering each other for ever.
//!
//! An echo looks just like its request, so the mark goes in the TTL. Hosts start theirs at 64, 128
//! or 255, and no path takes 63 off. So whatever arrives with 129 to 192 was sent by one of us.
//! bpf/reflect.c does the same.

pub const REPLY_TTL: u8 = 192;
/// The reason under which such a datagram is dropped.
pub const FROM_ECHO_SERVER: &str = "from_echo_server";

#[inline(always)]
pub fn is_reply(ttl: u8) -> bool {
    (129..=REPLY_TTL).contains(&ttl)
}
