//! Intel's drivers, which share several of their ways.

use std::io;
use std::time::Duration;

use shortwire_sys::ethtool::FLOW_TYPES;

use super::{Model, NEGOTIATED, PLAIN, fixed};
use crate::tune::simulated::card::{
    ADDRESSES, ADDRESSES_AND_PORTS, Card, Coalescing, Moderation, NTUPLE, Pause, Profile, invalid,
    unsupported,
};

const INTELS_MODERATION: Moderation = Moderation {
    adapts: true,
    usecs: 50,
    frames: 0,
};
const INTELS_FIELDS: [&str; 4] = ["adaptive_rx", "adaptive_tx", "rx_usecs", "tx_usecs"];

/// An 82599.
pub struct Ixgbe;

impl Ixgbe {
    /// `ixgbe_setup_mrqc` writes the default table at each reset, whatever the user has set.
    fn reset(card: &mut Card) {
        card.restart();
        card.reset_table();
    }
}

impl Model for Ixgbe {
    fn profile(&self) -> Profile {
        Profile {
            name: "ixgbe",
            queues: 24,
            // ixgbe_rss_indir_tbl_max
            most_rss_queues: 16,
            pause: Some(NEGOTIATED),
            coalescing: Some(Coalescing {
                rx: fixed(1, 0),
                tx: fixed(0, 0),
            }),
            coalescing_fields: &["rx_usecs", "tx_usecs"],
            fixed_features: &[],
            udp_hash: Some(ADDRESSES),
            ..PLAIN
        }
    }

    /// `ixgbe_set_channels` closes the interface, and `ixgbe_close` frees the rules.
    fn set_channels(&self, card: &mut Card, queues: u32) -> io::Result<()> {
        card.resize(queues);
        card.reset_table();
        card.state.rules.clear();
        Ok(())
    }

    fn set_rings(&self, card: &mut Card, rings: [u32; 2]) -> io::Result<()> {
        card.state.rings = rings;
        Self::reset(card);
        Ok(())
    }

    /// `ixgbe_set_pauseparam`: negotiation asks for both directions.
    fn set_pause(&self, card: &mut Card, wanted: Pause) -> io::Result<()> {
        card.state.pause = Some(if wanted.autoneg { NEGOTIATED } else { wanted });
        Self::reset(card);
        Ok(())
    }

    /// `ixgbe_set_coalesce` and `ixgbe_update_rsc`.
    fn set_coalescing(&self, card: &mut Card, wanted: Coalescing) -> io::Result<()> {
        if wanted.tx.usecs != 0 {
            return Err(invalid());
        }
        let has_lro = card.state.features["rx-lro"];
        let mode = |usecs: u32| {
            (
                usecs == 1 || usecs >= 10,
                has_lro && (usecs == 1 || usecs > 6),
            )
        };
        let old = card.state.coalescing.replace(wanted);
        if old.is_some_and(|old| mode(old.rx.usecs) != mode(wanted.rx.usecs)) {
            Self::reset(card);
        }
        Ok(())
    }

    /// `ixgbe_set_features`.
    fn feature_changed(&self, card: &mut Card, name: &str, _: bool) {
        if name == NTUPLE || name == "rx-lro" {
            Self::reset(card);
        }
    }

    /// `ixgbe_set_rss_hash_opt`.
    fn check_hash_fields(&self, flow_type: u32, bits: u32) -> io::Result<()> {
        let is_udp = FLOW_TYPES
            .iter()
            .any(|&(name, code)| code == flow_type && name.starts_with("udp"));
        if bits == ADDRESSES_AND_PORTS || (is_udp && bits == ADDRESSES) {
            Ok(())
        } else {
            Err(invalid())
        }
    }
}

/// `ice_set_rc_coalesce`, `__i40e_set_coalesce` and `iavf_set_itr_per_queue`.
fn refuse_times_while_adapting(card: &Card, wanted: Coalescing) -> io::Result<()> {
    let old = card.state.coalescing.unwrap();
    let is_refused = |old: Moderation, new: Moderation| new.adapts && new.usecs != old.usecs;
    if is_refused(old.rx, wanted.rx) || is_refused(old.tx, wanted.tx) {
        Err(invalid())
    } else {
        Ok(())
    }
}

/// `ice_set_pauseparam` and `i40e_set_pauseparam`.
fn set_pause_but_not_autoneg(card: &mut Card, wanted: Pause) -> io::Result<()> {
    if card
        .state
        .pause
        .is_some_and(|old| old.autoneg != wanted.autoneg)
    {
        return Err(unsupported());
    }
    card.state.pause = Some(wanted);
    card.drop_link();
    Ok(())
}

fn intel(name: &'static str) -> Profile {
    Profile {
        name,
        pause: Some(NEGOTIATED),
        coalescing: Some(Coalescing {
            rx: INTELS_MODERATION,
            tx: INTELS_MODERATION,
        }),
        coalescing_fields: &INTELS_FIELDS,
        ..PLAIN
    }
}

pub struct I40e;

impl Model for I40e {
    /// `i40e_get_rxnfc` gives `rss_size`, and `i40e_pf_config_rss` keeps `rss_lut_user`.
    fn profile(&self) -> Profile {
        Profile {
            most_rss_queues: 16,
            keeps_given_table: true,
            ..intel("i40e")
        }
    }

    /// `i40e_get_pauseparam` reports what was negotiated.
    fn set_pause(&self, card: &mut Card, wanted: Pause) -> io::Result<()> {
        set_pause_but_not_autoneg(card, wanted)?;
        card.requested_pause = Some(wanted);
        if wanted.autoneg && !card.partner_pauses {
            card.state.pause = Some(Pause {
                rx: false,
                tx: false,
                ..wanted
            });
        }
        Ok(())
    }

    /// `__i40e_set_coalesce` has no adapting from 0, and `i40e_set_itr_per_queue` rounds up to an
    /// even time.
    fn set_coalescing(&self, card: &mut Card, mut wanted: Coalescing) -> io::Result<()> {
        refuse_times_while_adapting(card, wanted)?;
        for way in [&mut wanted.rx, &mut wanted.tx] {
            way.usecs = way
                .usecs
                .next_multiple_of(2)
                .max(if way.adapts { 2 } else { 0 });
        }
        card.state.coalescing = Some(wanted);
        Ok(())
    }

    /// `i40e_set_ntuple`.
    fn feature_changed(&self, card: &mut Card, name: &str, _: bool) {
        if name == NTUPLE {
            card.state.rules.clear();
            card.restart();
        }
    }
}

pub struct Ice;

impl Model for Ice {
    fn profile(&self) -> Profile {
        intel("ice")
    }

    /// `ice_set_channels`.
    fn set_channels(&self, card: &mut Card, queues: u32) -> io::Result<()> {
        if !card.state.rules.is_empty() {
            return Err(unsupported());
        }
        card.resize(queues);
        Ok(())
    }

    fn set_pause(&self, card: &mut Card, wanted: Pause) -> io::Result<()> {
        set_pause_but_not_autoneg(card, wanted)
    }

    fn set_coalescing(&self, card: &mut Card, wanted: Coalescing) -> io::Result<()> {
        refuse_times_while_adapting(card, wanted)?;
        card.state.coalescing = Some(wanted);
        Ok(())
    }
}

pub struct Iavf;

impl Model for Iavf {
    /// `iavf_fdir_del_fltr` waits for the physical function.
    fn profile(&self) -> Profile {
        let rule_delay = Duration::from_millis(100);
        Profile {
            queues: 4,
            most_queues: Some(16),
            pause: None,
            rule_delay,
            ..intel("iavf")
        }
    }

    fn set_coalescing(&self, card: &mut Card, wanted: Coalescing) -> io::Result<()> {
        refuse_times_while_adapting(card, wanted)?;
        card.state.coalescing = Some(wanted);
        Ok(())
    }
}
