//! `tune selftest`: tries what a NIC offers, and leaves it as it was.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use shortwire_base::parameter::TARGET;
use shortwire_base::{Context, Error, Result};
use shortwire_host::tune::selftest::{KNOBS, Tester};
use shortwire_measure::client::{self, Client, Mode};
use shortwire_measure::{Common, serve, this_host, timestamp};
use shortwire_model::endpoint::Endpoint;
use shortwire_model::names::{Io, XdpMode};
use shortwire_model::selftest::{DatapathTrial, Outcome, Selftest};
use shortwire_model::{DOCUMENT_VERSION, DatapathSetup};
use shortwire_protocols::{ProtocolSpec, Sizes, native};
use shortwire_sys::stop::Stop;

const DATAPATHS: [(Io, Option<XdpMode>); 5] = [
    (Io::AfPacket, None),
    (Io::AfXdp, Some(XdpMode::Native)),
    (Io::AfXdp, Some(XdpMode::Generic)),
    (Io::Xdp, Some(XdpMode::Native)),
    (Io::Xdp, Some(XdpMode::Generic)),
];
const REQUESTS: u64 = 1000;
/// Enough to reach most queues.
const FLOWS: usize = 64;
/// Above the 1,024 bytes that a too small buffer would still take.
const SIZE: usize = 1200;

pub struct Request<'a> {
    pub interface: &'a str,
    /// A `shortwire serve` beyond that interface.
    pub target: Option<SocketAddr>,
    pub state_dir: &'a Path,
}

/// Starts a server on a free port, and stops it.
fn open(common: Common) -> Result<DatapathSetup> {
    let listen = Endpoint {
        host: String::new(),
        port: Some(0),
    };
    let workers = (common.io != Io::Xdp).then_some(1);
    let config = serve::Config {
        common: Common { workers, ..common },
        listen,
        ..serve::Config::default()
    };
    let stop = Stop::new().doing("start a server")?;
    Ok(serve::start(&config, &stop)?.finish()?.setup.datapath)
}

fn exchange(
    common: Common,
    target: SocketAddr,
    trial: &mut DatapathTrial,
    stop: &Stop,
) -> Result<DatapathSetup> {
    let config = client::Config {
        common,
        mode: Mode::Window(Some(8)),
        protocol: ProtocolSpec::Native(native::Spec(Sizes {
            request: SIZE,
            reply: SIZE,
        })),
        flows: Some(FLOWS),
        count: Some(REQUESTS),
        duration: Some(Duration::from_secs(10)),
        warmup: Duration::from_millis(200),
        timeout: Duration::from_secs(1),
        ..client::Config::default()
    };
    let run = Client::new(&config)?.run(target, stop, |_, _| {})?.run;
    let counts = run.figures.counts;
    trial.sent = Some(counts.sent);
    trial.received = Some(counts.received);
    match run.error {
        Some(error) => Err(Error::failed(error)),
        None if counts.failures() > 0 => Err(Error::failed(format!(
            "{} requests failed.",
            counts.failures()
        ))),
        None => Ok(run.setup.datapath),
    }
}

impl Request<'_> {
    fn try_datapath(&self, io: Io, xdp_mode: Option<XdpMode>, stop: &Stop) -> DatapathTrial {
        let mut trial = DatapathTrial {
            io,
            xdp_mode,
            outcome: Outcome::Works,
            error: None,
            reset_link: false,
            zero_copy: None,
            sent: None,
            received: None,
        };
        let interface = Some(self.interface.into());
        let common = Common {
            io,
            interface,
            xdp_mode: xdp_mode.unwrap_or_default(),
            ..Common::default()
        };
        // `xdp` is only a server.
        let setup = match self.target.filter(|_| io != Io::Xdp) {
            Some(target) => exchange(common, target, &mut trial, stop),
            None => open(common),
        };
        match setup {
            Ok(setup) => DatapathTrial {
                zero_copy: setup.zero_copy,
                ..trial
            },
            Err(error) => DatapathTrial {
                outcome: Outcome::Refused,
                error: Some(error.to_string()),
                ..trial
            },
        }
    }

    fn try_all(
        &self,
        tester: &mut Tester,
        test: &mut Selftest,
        stop: &Stop,
        begin: impl Fn(&str),
    ) -> Result<()> {
        for knob in KNOBS.into_iter().take_while(|_| !stop.is_raised()) {
            begin(&knob.to_string());
            let trial = tester.try_setting(knob);
            let is_stuck = trial.outcome == Outcome::NotRestored;
            let error = trial.error.clone();
            test.settings.push(trial);
            if is_stuck && let Some(error) = error {
                return Err(Error::failed(error));
            }
        }
        for (io, mode) in DATAPATHS.into_iter().take_while(|_| !stop.is_raised()) {
            begin(&io.to_string());
            let (trial, reset_link) = tester
                .watching_link(|tester| tester.guarding(|| self.try_datapath(io, mode, stop)));
            test.datapaths.push(DatapathTrial {
                reset_link,
                ..trial?
            });
        }
        if stop.is_raised() {
            test.notes
                .push("It was interrupted, so not everything was tried.".into());
        }
        test.left_changed = tester.differences()?;
        match test.left_changed.first() {
            Some(moved) => Err(Error::failed(format!(
                "{} is no longer {}, as it was at the start.",
                moved.key, moved.old
            ))),
            None => Ok(()),
        }
    }

    /// `ask` comes before any change, and `begin` is told the name of each trial.
    pub fn run(
        &self,
        ask: impl FnOnce() -> Result<Stop>,
        begin: impl Fn(&str),
    ) -> Result<Selftest> {
        // Find any reason to refuse before asking. The tester is dropped, so that the journal is
        // not locked while the user thinks.
        drop(Tester::new(self.state_dir, self.interface)?);
        let stop = ask()?;
        let mut tester = Tester::new(self.state_dir, self.interface)?;
        let (nic, irqs) = tester.nic();
        let mut test = Selftest {
            version: DOCUMENT_VERSION,
            started_at: timestamp(SystemTime::now()),
            nic,
            irqs,
            host: this_host(),
            ..Selftest::default()
        };
        if self.target.is_none() {
            test.notes.push(format!(
                "The datapaths were only opened. With {TARGET} they carry packets too."
            ));
        }
        if let Err(error) = self.try_all(&mut tester, &mut test, &stop, begin) {
            test.error = Some(error.to_string());
        }
        Ok(test)
    }
}
