//! Record types by name, from IANA's registry.

/// The common ones come first, since the list is searched in order.
#[rustfmt::skip]
const TYPES: &[(&str, u16)] = &[
    ("A", 1), ("AAAA", 28), ("PTR", 12), ("MX", 15), ("TXT", 16), ("NS", 2), ("HTTPS", 65), ("SRV", 33),
    ("CNAME", 5), ("SOA", 6), ("DS", 43), ("DNSKEY", 48), ("ANY", 255), ("*", 255), ("MD", 3), ("MF", 4), ("MB", 7),
    ("MG", 8), ("MR", 9), ("NULL", 10), ("WKS", 11), ("HINFO", 13), ("MINFO", 14), ("RP", 17), ("AFSDB", 18),
    ("X25", 19), ("ISDN", 20), ("RT", 21), ("NSAP", 22), ("NSAP-PTR", 23), ("SIG", 24), ("KEY", 25), ("PX", 26),
    ("GPOS", 27), ("LOC", 29), ("NXT", 30), ("EID", 31), ("NIMLOC", 32), ("ATMA", 34), ("NAPTR", 35), ("KX", 36),
    ("CERT", 37), ("A6", 38), ("DNAME", 39), ("SINK", 40), ("OPT", 41), ("APL", 42), ("SSHFP", 44),
    ("IPSECKEY", 45), ("RRSIG", 46), ("NSEC", 47), ("DHCID", 49), ("NSEC3", 50), ("NSEC3PARAM", 51), ("TLSA", 52),
    ("SMIMEA", 53), ("HIP", 55), ("NINFO", 56), ("CDS", 59), ("CDNSKEY", 60), ("OPENPGPKEY", 61), ("CSYNC", 62),
    ("ZONEMD", 63), ("SVCB", 64), ("SPF", 99), ("NID", 104), ("L32", 105), ("L64", 106), ("LP", 107),
    ("EUI48", 108), ("EUI64", 109), ("TKEY", 249), ("TSIG", 250), ("IXFR", 251), ("AXFR", 252), ("MAILB", 253),
    ("MAILA", 254), ("URI", 256), ("CAA", 257), ("AVC", 258), ("AMTRELAY", 260), ("TA", 32768), ("DLV", 32769),
];

/// Reads a type's name, or `TYPE65` (RFC 3597), in any letter case.
pub fn code(name: &[u8]) -> Option<u16> {
    let named = TYPES.iter().find(|(known, _)| known.as_bytes().eq_ignore_ascii_case(name));
    named.map(|(_, code)| *code).or_else(|| {
        let (prefix, number) = name.split_at_checked(4)?;
        prefix.eq_ignore_ascii_case(b"TYPE").then(|| str::from_utf8(number).ok()?.parse().ok())?
    })
}
