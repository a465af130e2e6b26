//! Record types by name, from IANA's registry.

use domain::base::iana::Rtype;

/// The names in the registry that the `domain` crate spells differently, or doesn't have yet.
const OTHER_NAMES: [(&str, u16); 4] = [("*", 255), ("NSAP-PTR", 23), ("UNECE", 69), ("ISO", 70)];

/// Reads a type's name, or `TYPE65` (RFC 3597), in any letter case.
pub fn code(name: &[u8]) -> Option<u16> {
    let other = || {
        OTHER_NAMES
            .iter()
            .find(|(known, _)| known.as_bytes().eq_ignore_ascii_case(name))
    };
    Rtype::from_bytes(name)
        .map(Rtype::to_int)
        .or_else(|| other().map(|(_, code)| *code))
}

#[cfg(test)]
mod tests {
    #[test]
    fn rare_and_new_types_have_their_numbers() {
        let types = "RKEY 57 talink 58 UINFO 100 UID 101 GID 102 UNSPEC 103 DOA 259 MB 7 NULL 10 \
                     AAAA 28 NSAP-PTR 23 * 255 DSYNC 66 NXNAME 128 RESINFO 261 WALLET 262 IPN 264 \
                     type65 65";
        for pair in types.split_whitespace().collect::<Vec<_>>().chunks(2) {
            assert_eq!(
                super::code(pair[0].as_bytes()),
                pair[1].parse().ok(),
                "{}",
                pair[0]
            );
        }
        assert_eq!(
            ["TYPE", "TYPE65536", "é"].map(|name| super::code(name.as_bytes())),
            [None; 3]
        );
    }
}
