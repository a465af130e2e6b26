//! What each driver refuses, what else it changes, and when it resets the link. Each rule was read
//! in the function of Linux 6.12 that it names, and none was seen on hardware.

mod intel;

use std::io;
use std::time::Duration;

use super::card::{
    ADDRESSES, ADDRESSES_AND_PORTS, Card, Coalescing, Moderation, NTUPLE, Pause, Profile, invalid,
    unsupported,
};
use intel::{I40e, Iavf, Ice, Ixgbe};

pub static ALL: [&dyn Model; 10] = [
    &Ixgbe, &I40e, &Ice, &Iavf, &Mlx5, &Bnxt, &Sfc, &Ena, &Gve, &Netvsc,
];

const NEGOTIATED: Pause = Pause {
    autoneg: true,
    rx: true,
    tx: true,
};
const PLAIN: Profile = Profile {
    name: "",
    queues: 8,
    most_queues: Some(32),
    combines_channels: true,
    most_rss_queues: u32::MAX,
    pause: None,
    coalescing: None,
    coalescing_fields: &[],
    fixed_features: &["rx-lro"],
    udp_hash: Some(ADDRESSES_AND_PORTS),
    picks_rule_locations: false,
    rules_need_ntuple: true,
    keeps_given_table: false,
    rule_delay: Duration::ZERO,
};

fn fixed(usecs: u32, frames: u32) -> Moderation {
    Moderation {
        adapts: false,
        usecs,
        frames,
    }
}

/// A driver. What it doesn't override is what most of them do.
pub trait Model: Sync {
    fn profile(&self) -> Profile;

    fn set_channels(&self, card: &mut Card, queues: u32) -> io::Result<()> {
        card.resize(queues);
        Ok(())
    }

    fn set_rings(&self, card: &mut Card, rings: [u32; 2]) -> io::Result<()> {
        card.state.rings = rings;
        card.restart();
        Ok(())
    }

    fn set_pause(&self, card: &mut Card, wanted: Pause) -> io::Result<()> {
        card.state.pause = Some(wanted);
        card.drop_link();
        Ok(())
    }

    fn set_coalescing(&self, card: &mut Card, wanted: Coalescing) -> io::Result<()> {
        card.state.coalescing = Some(wanted);
        Ok(())
    }

    fn feature_changed(&self, card: &mut Card, name: &str, on: bool) {
        if name == NTUPLE && !on {
            card.state.rules.clear();
        }
    }

    fn check_hash_fields(&self, _flow_type: u32, _bits: u32) -> io::Result<()> {
        Ok(())
    }
}

struct Mlx5;

impl Mlx5 {
    /// `mlx5e_reset_rx_moderation`.
    fn default_moderation(adapts: bool) -> Moderation {
        if adapts {
            Moderation {
                adapts,
                usecs: 8,
                frames: 128,
            }
        } else {
            fixed(16, 32)
        }
    }
}

impl Model for Mlx5 {
    fn profile(&self) -> Profile {
        let adapting = Self::default_moderation(true);
        Profile {
            name: "mlx5_core",
            pause: Some(Pause {
                autoneg: false,
                ..NEGOTIATED
            }),
            coalescing: Some(Coalescing {
                rx: adapting,
                tx: adapting,
            }),
            coalescing_fields: &[
                "adaptive_rx",
                "adaptive_tx",
                "rx_usecs",
                "tx_usecs",
                "rx_frames",
                "tx_frames",
            ],
            fixed_features: &[],
            rules_need_ntuple: false,
            ..PLAIN
        }
    }

    /// `mlx5e_ethtool_set_channels` keeps a table that the user has set, and so refuses what needs
    /// another size.
    fn set_channels(&self, card: &mut Card, queues: u32) -> io::Result<()> {
        if card.is_table_configured
            && queues.next_power_of_two() != card.state.queues.next_power_of_two()
        {
            return Err(invalid());
        }
        card.resize(queues);
        Ok(())
    }

    /// `mlx5e_ethtool_set_ringparam`.
    fn set_rings(&self, card: &mut Card, rings: [u32; 2]) -> io::Result<()> {
        card.state.rings = rings.map(u32::next_power_of_two);
        card.drop_link();
        Ok(())
    }

    /// `mlx5e_ethtool_set_pauseparam`.
    fn set_pause(&self, card: &mut Card, wanted: Pause) -> io::Result<()> {
        if wanted.autoneg {
            return Err(invalid());
        }
        card.state.pause = Some(wanted);
        Ok(())
    }

    /// `mlx5e_ethtool_set_coalesce`: a switch of the mode resets its values, and while it adapts
    /// new ones are ignored.
    fn set_coalescing(&self, card: &mut Card, wanted: Coalescing) -> io::Result<()> {
        let now = card.state.coalescing.as_mut().unwrap();
        for (now, wanted) in [(&mut now.rx, wanted.rx), (&mut now.tx, wanted.tx)] {
            if now.adapts != wanted.adapts {
                *now = Self::default_moderation(wanted.adapts);
            } else if !wanted.adapts {
                *now = wanted;
            }
        }
        Ok(())
    }

    /// Its `ntuple` is for accelerated RFS alone (`set_feature_arfs`).
    fn feature_changed(&self, _: &mut Card, _: &str, _: bool) {}
}

struct Bnxt;

impl Model for Bnxt {
    /// `bnxt_srxclsrlins` takes only `RX_CLS_LOC_ANY`.
    fn profile(&self) -> Profile {
        Profile {
            name: "bnxt_en",
            pause: Some(NEGOTIATED),
            coalescing: Some(Coalescing {
                rx: fixed(10, 15),
                tx: fixed(28, 30),
            }),
            coalescing_fields: &[
                "adaptive_rx",
                "rx_usecs",
                "tx_usecs",
                "rx_frames",
                "tx_frames",
            ],
            fixed_features: &[],
            picks_rule_locations: true,
            ..PLAIN
        }
    }

    /// `bnxt_set_channels` refuses as mlx5 does, where the number of RSS contexts would change.
    fn set_channels(&self, card: &mut Card, queues: u32) -> io::Result<()> {
        if card.is_table_configured && queues.div_ceil(16) != card.state.queues.div_ceil(16) {
            return Err(invalid());
        }
        card.resize(queues);
        Ok(())
    }

    /// `bnxt_set_coalesce` ignores the rest of a request that ends the adapting.
    fn set_coalescing(&self, card: &mut Card, wanted: Coalescing) -> io::Result<()> {
        let now = card.state.coalescing.as_mut().unwrap();
        if now.rx.adapts && !wanted.rx.adapts {
            now.rx.adapts = false;
        } else {
            *now = wanted;
        }
        Ok(())
    }

    /// `bnxt_set_features`. GRO takes the hardware's GRO with it.
    fn feature_changed(&self, card: &mut Card, name: &str, on: bool) {
        if name == NTUPLE && !on {
            card.state.rules.clear();
        }
        if name != "rx-hashing" {
            card.restart();
        }
    }
}

struct Sfc;

impl Model for Sfc {
    /// `efx_ethtool_ops` has no `get_channels`, and `efx_ethtool_set_class_rule` takes only
    /// `RX_CLS_LOC_ANY`.
    fn profile(&self) -> Profile {
        Profile {
            name: "sfc",
            most_queues: None,
            pause: Some(NEGOTIATED),
            coalescing: Some(Coalescing {
                rx: Moderation {
                    adapts: true,
                    usecs: 60,
                    frames: 0,
                },
                tx: fixed(60, 0),
            }),
            coalescing_fields: &["adaptive_rx", "rx_usecs", "tx_usecs"],
            udp_hash: Some(ADDRESSES),
            picks_rule_locations: true,
            rules_need_ntuple: false,
            ..PLAIN
        }
    }

    /// `efx_ethtool_set_pauseparam`.
    fn set_pause(&self, card: &mut Card, wanted: Pause) -> io::Result<()> {
        if wanted.tx && !wanted.rx {
            return Err(invalid());
        }
        card.state.pause = Some(wanted);
        card.drop_link();
        Ok(())
    }

    /// `efx_init_irq_moderation`: both directions share a channel, and so a time.
    fn set_coalescing(&self, card: &mut Card, mut wanted: Coalescing) -> io::Result<()> {
        let keeps_tx = card
            .state
            .coalescing
            .is_some_and(|old| old.tx.usecs == wanted.tx.usecs);
        if wanted.tx.usecs != wanted.rx.usecs && !keeps_tx {
            return Err(invalid());
        }
        wanted.tx.usecs = wanted.rx.usecs;
        card.state.coalescing = Some(wanted);
        Ok(())
    }

    /// `efx_ethtool_set_rxnfc` has no `ETHTOOL_SRXFH`.
    fn check_hash_fields(&self, _: u32, _: u32) -> io::Result<()> {
        Err(unsupported())
    }
}

struct Ena;

impl Model for Ena {
    fn profile(&self) -> Profile {
        Profile {
            name: "ena",
            coalescing: Some(Coalescing {
                rx: Moderation {
                    adapts: true,
                    usecs: 20,
                    frames: 0,
                },
                tx: fixed(64, 0),
            }),
            coalescing_fields: &["adaptive_rx", "rx_usecs", "tx_usecs"],
            fixed_features: &["rx-lro", NTUPLE],
            ..PLAIN
        }
    }

    /// `ena_update_queue_count` destroys all of RSS, and `ena_rss_init_default` makes it anew.
    fn set_channels(&self, card: &mut Card, queues: u32) -> io::Result<()> {
        card.resize(queues);
        card.reset_table();
        card.reset_hash_fields();
        Ok(())
    }

    /// `ena_set_ringparam`.
    fn set_rings(&self, card: &mut Card, rings: [u32; 2]) -> io::Result<()> {
        card.state.rings = rings.map(|entries| 1 << entries.max(256).ilog2());
        card.restart();
        Ok(())
    }
}

struct Gve;

impl Model for Gve {
    /// `gve_get_channels` has the directions apart, and `gve_get_rxnfc` tells no hash fields.
    fn profile(&self) -> Profile {
        Profile {
            name: "gve",
            queues: 4,
            most_queues: Some(16),
            combines_channels: false,
            coalescing: Some(Coalescing {
                rx: fixed(20, 0),
                tx: fixed(50, 0),
            }),
            coalescing_fields: &["rx_usecs", "tx_usecs"],
            fixed_features: &[],
            udp_hash: None,
            ..PLAIN
        }
    }

    /// `gve_set_ringparam`, on a device that doesn't let them be changed.
    fn set_rings(&self, _: &mut Card, _: [u32; 2]) -> io::Result<()> {
        Err(unsupported())
    }
}

struct Netvsc;

impl Model for Netvsc {
    /// It has no pause frames, coalescing or rules. `netvsc_set_channels` and
    /// `netvsc_set_ringparam` attach anew.
    fn profile(&self) -> Profile {
        Profile {
            name: "hv_netvsc",
            fixed_features: &[NTUPLE],
            ..PLAIN
        }
    }
}
