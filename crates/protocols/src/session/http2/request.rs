//! The headers of a query.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};
use shortwire_base::parameter::HTTPS_PATH;
use shortwire_base::require;

use super::hpack;

const MEDIA_TYPE: &[u8] = b"application/dns-message";
const DEFAULT_PORT: u16 = 443;
const MAX_PATH: usize = 2048;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Https {
    pub path: String,
    /// Otherwise POST.
    pub uses_get: bool,
}

impl Https {
    pub const DEFAULT_PATH: &str = "/dns-query";

    pub fn check(&self) -> shortwire_base::Result<()> {
        let is_plain = self.path.bytes().all(|byte| byte.is_ascii_graphic());
        require!(
            self.path.starts_with('/') && is_plain && self.path.len() <= MAX_PATH,
            "{HTTPS_PATH} is the part of the URL after the host, as in /dns-query, with no spaces."
        );
        Ok(())
    }
}

/// What all requests of a run have in common.
#[derive(Debug)]
pub struct Template {
    pseudo_headers: Vec<u8>,
    /// With GET, the query follows it.
    path: String,
    headers: Vec<u8>,
    pub uses_get: bool,
}

impl Template {
    pub fn new(https: &Https, host: &str, port: u16) -> Self {
        let mut authority = if host.contains(':') {
            format!("[{host}]")
        } else {
            host.to_owned()
        };
        if port != DEFAULT_PORT {
            authority += &format!(":{port}");
        }
        let method = if https.uses_get {
            hpack::METHOD_GET
        } else {
            hpack::METHOD_POST
        };
        let mut pseudo_headers = vec![method, hpack::SCHEME_HTTPS];
        hpack::write_field(&mut pseudo_headers, hpack::AUTHORITY, authority.as_bytes());
        let mut headers = Vec::new();
        hpack::write_field(&mut headers, hpack::ACCEPT, MEDIA_TYPE);
        let mut path = https.path.clone();
        if https.uses_get {
            path += if path.contains('?') { "&dns=" } else { "?dns=" };
        } else {
            hpack::write_field(&mut headers, hpack::CONTENT_TYPE, MEDIA_TYPE);
        }
        Self {
            pseudo_headers,
            path,
            headers,
            uses_get: https.uses_get,
        }
    }

    #[inline]
    pub fn write_header_block(&self, query: &[u8], out: &mut Vec<u8>) {
        out.extend_from_slice(&self.pseudo_headers);
        if self.uses_get {
            let encoded_len = (4 * query.len()).div_ceil(3);
            hpack::start_field(out, hpack::PATH, self.path.len() + encoded_len);
            out.extend_from_slice(self.path.as_bytes());
            let start = out.len();
            out.resize(start + encoded_len, 0);
            BASE64_URL_SAFE_NO_PAD
                .encode_slice(query, &mut out[start..])
                .expect("there is just room");
        } else {
            hpack::write_field(out, hpack::PATH, self.path.as_bytes());
            let mut digits = itoa::Buffer::new();
            hpack::write_field(
                out,
                hpack::CONTENT_LENGTH,
                digits.format(query.len()).as_bytes(),
            );
        }
        out.extend_from_slice(&self.headers);
    }
}
