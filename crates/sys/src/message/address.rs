//! An IPv4 or IPv6 socket address in the kernel's layout, in 28 bytes rather than the 128 of
//! `sockaddr_storage`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) union RawAddress {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

impl RawAddress {
    pub const LEN: libc::socklen_t = size_of::<Self>() as _;
    // SAFETY: all zeros is valid for both members.
    pub const BLANK: Self = unsafe { std::mem::zeroed() };

    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let mut raw = [0; size_of::<Self>()];
        let len = bytes.len().min(raw.len());
        raw[..len].copy_from_slice(&bytes[..len]);
        // SAFETY: both members are plain integers, so any bytes are valid.
        unsafe { std::mem::transmute(raw) }
    }

    /// Stores `address`, and returns its length for the kernel.
    #[inline]
    pub fn set(&mut self, address: SocketAddr) -> libc::socklen_t {
        match address {
            SocketAddr::V4(address) => {
                self.v4 = libc::sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: address.port().to_be(),
                    sin_addr: libc::in_addr {
                        s_addr: address.ip().to_bits().to_be(),
                    },
                    sin_zero: [0; 8],
                };
                size_of::<libc::sockaddr_in>() as _
            }
            SocketAddr::V6(address) => {
                self.v6 = libc::sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: address.port().to_be(),
                    sin6_flowinfo: 0,
                    sin6_addr: libc::in6_addr {
                        s6_addr: address.ip().octets(),
                    },
                    sin6_scope_id: address.scope_id(),
                };
                Self::LEN
            }
        }
    }

    #[inline]
    pub fn get(&self) -> SocketAddr {
        // SAFETY: both members are plain integers without padding, and every byte was zeroed at the
        // start.
        let (v4, v6) = unsafe { (self.v4, self.v6) };
        if v6.sin6_family == libc::AF_INET6 as libc::sa_family_t {
            let ip = Ipv6Addr::from(v6.sin6_addr.s6_addr);
            SocketAddrV6::new(ip, u16::from_be(v6.sin6_port), 0, v6.sin6_scope_id).into()
        } else {
            let ip = Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr));
            SocketAddr::new(ip.into(), u16::from_be(v4.sin_port))
        }
    }
}
