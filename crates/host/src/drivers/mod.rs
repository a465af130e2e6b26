//! What has to be known of a driver, because it can't be probed. All of it was read in the source
//! of Linux 6.12 and 6.1, in the functions that are named. A driver that isn't here gets the
//! general rules.

pub mod counters;

use shortwire_model::setting::Knob;
use shortwire_model::snapshot::Nic;

use counters::Stage::{Memory, Port, Ring, Unknown};
use counters::{Loss, loss};

pub struct Driver {
    /// As `ethtool -i` gives it.
    pub names: &'static [&'static str],
    /// A counter that only it has, for a saved host that doesn't name its driver.
    pub signature: &'static str,
    /// Its counters of packets that were lost on the way in. If there are none here, losses are
    /// guessed from the names of its counters.
    pub losses: &'static [Loss],
    /// Whether the kernel's `rx_dropped` has the packets that found the ring full.
    pub counts_ring_as_dropped: bool,
    /// Whether a full ring shows as a full port, while pause frames are on or there is one queue.
    pub ring_backs_up_into_port: bool,
    /// Whether its own counter of drops has those that an XDP program asked for.
    pub counts_xdp_as_drops: bool,
    /// Whether its default RSS table gives each queue one block of entries, instead of dealing
    /// them out in turn.
    pub has_table_in_blocks: bool,
    /// Settings for which it resets the link, besides those for which most drivers do.
    pub also_resets_link: &'static [Knob],
    /// Whether pause autonegotiation follows the link's own, so that it refuses to change it.
    pub has_fixed_pause_autoneg: bool,
    /// Values of `rx-usecs` that are no times, but turn on adaptive moderation.
    pub adaptive_usecs: &'static [u64],
    /// The most queues that an RSS table with this many entries can name.
    pub most_rss_queues: fn(usize) -> usize,
    /// Whether any ntuple rule keeps the number of queues from changing.
    pub rules_hold_channels: bool,
    /// Whether its list of rules has those that accelerated RFS makes, which come and go.
    pub lists_rfs_rules: bool,
    /// Whether its receive vectors are numbered from 1, after one that only transmits.
    pub numbers_vectors_from_one: bool,
}

const UNKNOWN: Driver = Driver {
    names: &[],
    signature: "",
    losses: &[],
    counts_ring_as_dropped: false,
    ring_backs_up_into_port: false,
    counts_xdp_as_drops: false,
    has_table_in_blocks: false,
    also_resets_link: &[],
    has_fixed_pause_autoneg: false,
    adaptive_usecs: &[],
    most_rss_queues: |_| usize::MAX,
    rules_hold_channels: false,
    lists_rfs_rules: false,
    numbers_vectors_from_one: false,
};

static DRIVERS: &[Driver] = &[
    // ixgbe_update_stats, ixgbe_set_rx_drop_en, ixgbe_set_coalesce, ixgbe_rss_indir_tbl_max
    Driver {
        names: &["ixgbe"],
        signature: "rx_no_dma_resources",
        losses: &[
            loss(Ring, &["rx_no_dma_resources"]),
            loss(Port, &["rx_missed_errors"]),
        ],
        also_resets_link: &[Knob::RxUsecs, Knob::TxUsecs],
        ring_backs_up_into_port: true,
        adaptive_usecs: &[1],
        most_rss_queues: |entries| if entries <= 128 { 16 } else { 64 },
        ..UNKNOWN
    },
    // i40e_update_vsi_stats, i40e_set_pauseparam, i40e_reconfig_rss_queues
    Driver {
        names: &["i40e"],
        signature: "port.tx_dropped_link_down",
        losses: &[
            loss(Ring, &["rx_missed_errors"]),
            // Versions that have `rx_missed_errors` count only filtered frames here.
            Loss {
                unless: "rx_missed_errors",
                ..loss(Ring, &["rx_dropped"])
            },
            loss(Port, &["port.rx_discards", "port.rx_dropped"]),
        ],
        counts_ring_as_dropped: true,
        has_fixed_pause_autoneg: true,
        most_rss_queues: |_| 64,
        ..UNKNOWN
    },
    // ice_update_vsi_stats, ice_set_pauseparam, ice_set_channels
    Driver {
        names: &["ice"],
        signature: "rx_dropped.nic",
        losses: &[loss(Ring, &["rx_dropped"]), loss(Port, &["rx_dropped.nic"])],
        counts_ring_as_dropped: true,
        has_fixed_pause_autoneg: true,
        rules_hold_channels: true,
        ..UNKNOWN
    },
    // iavf_virtchnl_completion
    Driver {
        names: &["iavf", "i40evf"],
        losses: &[loss(Ring, &["rx_discards"])],
        counts_ring_as_dropped: true,
        ..UNKNOWN
    },
    // igb_update_stats, igb_set_coalesce, igb_setup_srrctl, igb_setup_mrqc.
    // `rx_no_buffer_count` is packets that had to wait, and were not lost.
    Driver {
        names: &["igb", "igc"],
        losses: &[
            loss(Ring, &["rx_queue_#_drops"]),
            loss(Port, &["rx_missed_errors"]),
        ],
        ring_backs_up_into_port: true,
        has_table_in_blocks: true,
        adaptive_usecs: &[1, 3],
        ..UNKNOWN
    },
    // e1000e_update_stats. With its one queue, a full ring backs up into the port's buffer.
    Driver {
        names: &["e1000e", "e1000"],
        signature: "rx_csum_offload_good",
        losses: &[loss(Ring, &["rx_missed_errors"])],
        adaptive_usecs: &[1, 3],
        ..UNKNOWN
    },
    // mlx5e_get_stats
    Driver {
        names: &["mlx5_core"],
        signature: "rx_out_of_buffer",
        losses: &[
            loss(Ring, &["rx_out_of_buffer"]),
            loss(Port, &["rx_discards_phy"]),
        ],
        counts_ring_as_dropped: true,
        ..UNKNOWN
    },
    // efx_ef10_update_stats_common
    Driver {
        names: &["sfc"],
        signature: "port_rx_nodesc_drops",
        losses: &[
            loss(Ring, &["port_rx_nodesc_drops"]),
            loss(Ring, &["rx_nodesc_trunc"]),
            loss(
                Port,
                &[
                    "port_rx_overflow",
                    "rx_overflow",
                    "port_rx_pm_discard_bb_overflow",
                    "port_rx_pm_discard_vfifo_full",
                ],
            ),
            loss(Memory, &["rx_noskb_drops"]),
        ],
        counts_ring_as_dropped: true,
        ..UNKNOWN
    },
    // bnxt_get_ethtool_stats, bnxt_set_features, bnxt_grxclsrlall
    Driver {
        names: &["bnxt_en"],
        signature: "[0]: rx_discards",
        losses: &[
            loss(
                Ring,
                &[
                    "rx_total_ring_discards",
                    "rx_total_discard_pkts",
                    "[#]: rx_discards",
                ],
            ),
            loss(Port, &["rx_stat_discard", "rx_discard_packets_cos#"]),
            loss(Memory, &["rx_total_oom_discards"]),
        ],
        also_resets_link: &[Knob::Gro],
        lists_rfs_rules: true,
        ..UNKNOWN
    },
    // bnx2_get_stats64
    Driver {
        names: &["bnx2"],
        signature: "rx_fw_discards",
        losses: &[
            loss(Ring, &["rx_fw_discards"]),
            loss(Port, &["rx_discards"]),
            loss(Port, &["rx_ftq_discards"]),
        ],
        ..UNKNOWN
    },
    // tg3_request_irq
    Driver {
        names: &["tg3"],
        numbers_vectors_from_one: true,
        ..UNKNOWN
    },
    // vmxnet3_get_strings, vmxnet3_rx_error. The second counter has damaged frames, and those that
    // found no memory.
    Driver {
        names: &["vmxnet3"],
        signature: "Rx Queue 0: pkts rx OOB",
        losses: &[
            loss(Ring, &["Rx Queue #: pkts rx OOB"]),
            loss(Unknown, &["Rx Queue #: drv dropped rx total"]),
        ],
        ..UNKNOWN
    },
    // ena_get_stats64. The device's drops are only in the kernel's counter, unless the driver is
    // Amazon's own.
    Driver {
        names: &["ena"],
        signature: "admin_q_pause",
        losses: &[loss(Ring, &["rx_overruns"])],
        counts_ring_as_dropped: true,
        ..UNKNOWN
    },
    // gve_get_ethtool_stats
    Driver {
        names: &["gve", "gvnic"],
        signature: "rx_no_buffers_posted[0]",
        losses: &[
            loss(Ring, &["rx_no_buffers_posted[#]", "rx_queue_drop_cnt[#]"]),
            loss(Memory, &["rx_skb_alloc_fail"]),
        ],
        ..UNKNOWN
    },
    // receive_small_xdp
    Driver {
        names: &["virtio_net"],
        counts_xdp_as_drops: true,
        ..UNKNOWN
    },
    // netvsc_recv_callback
    Driver {
        names: &["hv_netvsc"],
        signature: "vf_rx_packets",
        losses: &[loss(Memory, &["rx_no_memory"])],
        ..UNKNOWN
    },
];

pub fn of(nic: &Nic) -> &'static Driver {
    let is_match = |driver: &&Driver| match &nic.driver {
        Some(name) => driver.names.contains(&name.as_str()),
        None => nic
            .driver_counters
            .as_ref()
            .is_some_and(|counters| counters.contains_key(driver.signature)),
    };
    DRIVERS.iter().find(is_match).unwrap_or(&UNKNOWN)
}

impl Driver {
    pub fn resets_link_for(&self, knob: Knob) -> bool {
        knob.resets_link() || self.also_resets_link.contains(&knob)
    }
}
