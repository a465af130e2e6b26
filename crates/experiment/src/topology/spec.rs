//! One run, as plain data.

use shortwire_base::Result;
use shortwire_measure::client::{Client, Config};
use shortwire_measure::{Family, serve};
use shortwire_model::endpoint::Endpoint;
use shortwire_model::names::Napi;
use shortwire_model::units::Cpus;

#[derive(Clone, Debug, Default)]
pub struct RunSpec {
    pub client: Config,
    /// What is left out of it is the topology's.
    pub target: Endpoint,
    pub family: Family,
    /// What to start at the far end, if there is one. `None` where the server is the user's own.
    pub server: Option<serve::Config>,
    /// The server for bulk traffic, instead of one that is started for it.
    pub background_to: Option<Endpoint>,
    pub lab_rate: Option<f64>,
    pub lab_napi: Option<Napi>,
}

impl RunSpec {
    pub fn with_client(&self, client: Config) -> Self {
        Self {
            client,
            ..self.clone()
        }
    }

    /// Checks it as far as that needs no server, for a client on this host.
    pub fn check(&self) -> Result<Client> {
        Client::new(&self.client)
    }

    /// The same for a client on other hosts, whose CPUs this one need not have.
    pub fn check_for_generators(&self) -> Result<Client> {
        let mut config = self.client.clone();
        if let Cpus::List(cpus) = std::mem::take(&mut config.common.cpus) {
            config.common.workers.get_or_insert(cpus.len());
        }
        Client::new(&config)
    }
}
