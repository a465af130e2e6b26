//! Applies a plan over SSH so that it can't lock the user out: under a watchdog, which is called
//! off only once the host has shown that it can still be reached.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use shortwire_base::{Error, Result};
use shortwire_host::tune::{self, Journal, Watchdog};
use shortwire_model::tune::{Plan, Tuning};

use crate::host::{Here, Host};
use crate::jobs::TuneAction;
use crate::launch::FarHost;
use crate::login::{self, Login};

const WATCHDOG: Watchdog = Watchdog {
    after: Duration::from_secs(30),
    confirms_itself: true,
};
/// What the watchdog may need to undo a plan that resets the link.
const TIME_TO_COME_BACK: Duration = Duration::from_secs(25);
/// Whatever was on its way when the last change was made has arrived by then.
const IN_FLIGHT: Duration = Duration::from_secs(1);

fn apply(
    host: &mut dyn Host,
    folder: &Path,
    plan: Plan,
    watchdog: Option<Watchdog>,
) -> Result<Tuning> {
    host.tune(folder, TuneAction::Apply { plan, watchdog })
        .map(|tuned| tuned.tuning)
}

fn confirmed(tuning: Tuning) -> Tuning {
    Tuning {
        reverts_in_ns: None,
        ..tuning
    }
}

/// On this host. Inside an SSH login, its peer must acknowledge something afterwards.
pub fn apply_here(folder: &Path, plan: Plan) -> Result<Tuning> {
    let Some(login) = Login::find() else {
        let mut tuning = apply(&mut Here, folder, plan, None)?;
        if tuning.changed && login::is_stated() {
            tuning.notes.push(
                "No live SSH connection could be found to watch, so there was no watchdog.".into(),
            );
        }
        return Ok(tuning);
    };
    let tuning = apply(&mut Here, folder, plan, Some(WATCHDOG))?;
    if !tuning.changed {
        return Ok(tuning);
    }
    sleep(IN_FLIGHT);
    if login.is_heard_within(WATCHDOG.after - 2 * IN_FLIGHT) && tune::confirm_own(folder)? {
        return Ok(confirmed(tuning));
    }
    let journal = Journal::lock_when_settled(folder)?;
    let outcome = if journal
        .transactions
        .iter()
        .any(|transaction| transaction.deadline_ns.is_some())
    {
        "The watchdog could not undo all of them: run `shortwire tune revert`."
    } else {
        "The watchdog has undone them."
    };
    Err(Error::failed(format!(
        "the changes cut this SSH login off. {outcome}"
    )))
}

/// On the host of `agent`. A new connection to it must succeed afterwards.
pub fn apply_there(
    far: &FarHost,
    agent: &mut dyn Host,
    folder: &Path,
    plan: Plan,
) -> Result<Tuning> {
    let host = far.name();
    // A reset of the link can outlast the connection, while the apply goes on.
    let applied = match apply(agent, folder, plan, Some(WATCHDOG)) {
        Err(_) if agent.is_lost() => None,
        Ok(tuning) if tuning.changed => Some(tuning),
        other => return other,
    };
    let began = Instant::now();
    let mut pause = Duration::from_millis(250);
    loop {
        let reconnected = far.connect_anew();
        match reconnected.and_then(|mut agent| agent.tune(folder, TuneAction::ConfirmOwn)) {
            Ok(tuned) if tuned.tuning.changed => {
                return Ok(confirmed(applied.unwrap_or(Tuning {
                    command: "apply".into(),
                    ..tuned.tuning
                })));
            }
            Ok(_) => {
                return Err(Error::failed(format!(
                    "{host} could not be reached after the changes, so they were not kept. It is \
                     back now, and `shortwire tune status` there shows how it stands."
                )));
            }
            Err(error) if began.elapsed() > WATCHDOG.after + TIME_TO_COME_BACK => {
                return Err(Error::failed(format!(
                    "{host} could not be reached after the changes, so its watchdog undoes them. \
                     The last try: {error}"
                )));
            }
            // Many tries would trip a firewall's limit on new connections.
            Err(_) => sleep(pause),
        }
        pause = (2 * pause).min(Duration::from_secs(4));
    }
}
