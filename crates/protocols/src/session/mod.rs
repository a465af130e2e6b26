//! The layers under a protocol's messages: TLS, and over that either HTTP/2 or a login.

mod greeting;
pub mod http2;
mod tls;
mod trust;

use std::net::SocketAddr;
use std::sync::Arc;

use shortwire_base::Result;
use shortwire_datapath::stream::session::{Session, Sessions};

pub use greeting::Greeting;
pub use http2::Https;
pub use tls::{Identity, Tls};
pub use trust::Trust;

use greeting::Greeter;
use http2::Http2;
use tls::Connector;

#[derive(Debug)]
struct Layers {
    connector: Option<Connector>,
    http: Option<Arc<http2::Template>>,
    greeting: Option<Greeting>,
}

impl Sessions for Layers {
    fn new_client(&self) -> Box<dyn Session> {
        let inner: Box<dyn Session> = match &self.http {
            Some(template) => Box::new(Http2::new(Arc::clone(template))),
            None => Box::new(Greeter::new(self.greeting.clone())),
        };
        match &self.connector {
            Some(connector) => Box::new(connector.wrap(inner)),
            None => inner,
        }
    }
}

/// `None` if the messages go straight onto the connection.
pub fn layers(
    tls: Option<&Tls>,
    greeting: Option<Greeting>,
    target: SocketAddr,
) -> Result<Option<Arc<dyn Sessions>>> {
    if tls.is_none() && greeting.is_none() {
        return Ok(None);
    }
    let template = |tls: &Tls| {
        let host = tls.name_for(target.ip());
        Some(Arc::new(http2::Template::new(
            tls.https.as_ref()?,
            &host,
            target.port(),
        )))
    };
    Ok(Some(Arc::new(Layers {
        connector: tls
            .map(|tls| Connector::new(tls, target.ip()))
            .transpose()?,
        http: tls.and_then(template),
        greeting,
    })))
}
