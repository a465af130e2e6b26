//! The state of a simulated NIC, and what the kernel's core does to it.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use shortwire_model::cpu_set::CpuSet;
use shortwire_sys::ethtool::{self, Block, FLOW_TYPES, StoredRule};

pub const INTERFACE: &str = "eth0";
pub const CPUS: usize = 24;
pub const FIRST_IRQ: u32 = 100;
pub const MOST_RING_ENTRIES: u32 = 4096;
pub const ADDRESSES: u32 = 0x30;
pub const ADDRESSES_AND_PORTS: u32 = 0xf0;
pub const NTUPLE: &str = "rx-ntuple-filter";
const TABLE_ENTRIES: u32 = 128;

pub fn invalid() -> io::Error {
    io::ErrorKind::InvalidInput.into()
}

pub fn unsupported() -> io::Error {
    io::ErrorKind::Unsupported.into()
}

pub fn irq_file(queue: usize) -> String {
    format!("/proc/irq/{}/smp_affinity", FIRST_IRQ as usize + queue)
}

pub fn rps_file(queue: usize) -> String {
    format!("/sys/class/net/{INTERFACE}/queues/rx-{queue}/rps_cpus")
}

pub fn xps_file(queue: usize) -> String {
    format!("/sys/class/net/{INTERFACE}/queues/tx-{queue}/xps_cpus")
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pause {
    pub autoneg: bool,
    pub rx: bool,
    pub tx: bool,
}

impl Pause {
    pub fn from_fields(field: impl Fn(&str) -> u32) -> Self {
        Self {
            autoneg: field("autoneg") == 1,
            rx: field("rx") == 1,
            tx: field("tx") == 1,
        }
    }
}

/// The moderation of one direction.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Moderation {
    pub adapts: bool,
    pub usecs: u32,
    pub frames: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Coalescing {
    pub rx: Moderation,
    pub tx: Moderation,
}

impl Coalescing {
    pub fn from_fields(field: impl Fn(&str) -> u32) -> Self {
        let [rx, tx] = ["rx", "tx"].map(|way| Moderation {
            adapts: field(&format!("adaptive_{way}")) == 1,
            usecs: field(&format!("{way}_usecs")),
            frames: field(&format!("{way}_frames")),
        });
        Self { rx, tx }
    }

    pub fn fields(self) -> [(&'static str, u32); 6] {
        [
            ("adaptive_rx", self.rx.adapts.into()),
            ("adaptive_tx", self.tx.adapts.into()),
            ("rx_usecs", self.rx.usecs),
            ("tx_usecs", self.tx.usecs),
            ("rx_frames", self.rx.frames),
            ("tx_frames", self.tx.frames),
        ]
    }
}

/// What a driver has, and how it starts.
#[derive(Clone)]
pub struct Profile {
    pub name: &'static str,
    pub queues: u32,
    /// `None` without `get_channels`.
    pub most_queues: Option<u32>,
    /// Otherwise it has receive and transmit channels apart.
    pub combines_channels: bool,
    pub most_rss_queues: u32,
    pub pause: Option<Pause>,
    pub coalescing: Option<Coalescing>,
    /// Its `supported_coalesce_params`.
    pub coalescing_fields: &'static [&'static str],
    pub fixed_features: &'static [&'static str],
    /// `None` if it doesn't tell.
    pub udp_hash: Option<u32>,
    pub picks_rule_locations: bool,
    pub rules_need_ntuple: bool,
    /// A table that it was given outlasts a change to more queues, even if that was the default
    /// one.
    pub keeps_given_table: bool,
    /// How long it takes to add or remove a rule. Meanwhile it refuses to remove one.
    pub rule_delay: Duration,
}

/// All that a user can see of it.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub queues: u32,
    pub rings: [u32; 2],
    pub pause: Option<Pause>,
    pub coalescing: Option<Coalescing>,
    pub features: BTreeMap<&'static str, bool>,
    pub table: Vec<u32>,
    pub hash_fields: BTreeMap<u32, u32>,
    pub rules: BTreeMap<u32, StoredRule>,
    pub files: BTreeMap<String, String>,
}

pub struct Card {
    pub profile: Profile,
    pub state: State,
    /// `IFF_RXFH_CONFIGURED`.
    pub is_table_configured: bool,
    was_given_table: bool,
    pub link_returns_in: Duration,
    pub carrier_changes: u32,
    rules_inserted: u32,
    rules_settle_in: Duration,
    rule_to_remove: Option<u32>,
    /// Whether the other end of the link agrees to pause frames.
    pub partner_pauses: bool,
    /// What it asks that partner for, where this is not what it reports.
    pub requested_pause: Option<Pause>,
    /// A queue whose coalescing someone has set apart.
    pub odd_queue: Option<(u32, Coalescing)>,
}

impl Card {
    pub fn new(profile: Profile) -> Self {
        let features = [
            ("rx-lro", false),
            (NTUPLE, false),
            ("rx-gro", true),
            ("rx-hashing", true),
        ];
        let state = State {
            queues: 0,
            rings: [1024; 2],
            pause: profile.pause,
            coalescing: profile.coalescing,
            features: features.into(),
            table: Vec::new(),
            hash_fields: BTreeMap::new(),
            rules: BTreeMap::new(),
            files: BTreeMap::new(),
        };
        let mut card = Self {
            profile,
            state,
            is_table_configured: false,
            was_given_table: false,
            link_returns_in: Duration::ZERO,
            carrier_changes: 0,
            rules_inserted: 0,
            rules_settle_in: Duration::ZERO,
            rule_to_remove: None,
            partner_pauses: true,
            requested_pause: None,
            odd_queue: None,
        };
        card.resize(card.profile.queues);
        card.reset_hash_fields();
        card.link_returns_in = Duration::ZERO;
        card
    }

    pub fn has_carrier(&self) -> bool {
        self.link_returns_in.is_zero()
    }

    pub fn rss_queues(&self) -> u32 {
        self.state.queues.min(self.profile.most_rss_queues)
    }

    pub fn block(&self, block: Block) -> Option<Vec<u32>> {
        let (state, profile) = (&self.state, &self.profile);
        let fields: Vec<(&str, u32)> = match block {
            ethtool::CHANNELS if profile.combines_channels => {
                vec![
                    ("max_combined", profile.most_queues?),
                    ("combined", state.queues),
                ]
            }
            ethtool::CHANNELS => {
                let most = profile.most_queues?;
                vec![
                    ("max_rx", most),
                    ("max_tx", most),
                    ("rx", state.queues),
                    ("tx", state.queues),
                ]
            }
            ethtool::RINGS => {
                let [rx, tx] = state.rings;
                vec![
                    ("max_rx", MOST_RING_ENTRIES),
                    ("max_tx", MOST_RING_ENTRIES),
                    ("rx", rx),
                    ("tx", tx),
                ]
            }
            ethtool::PAUSE => {
                let Pause { autoneg, rx, tx } = state.pause?;
                vec![
                    ("autoneg", autoneg.into()),
                    ("rx", rx.into()),
                    ("tx", tx.into()),
                ]
            }
            _ => state.coalescing?.fields().into(),
        };
        let mut values = vec![0; block.fields().len()];
        for (name, value) in fields {
            values[block.position(name)] = value;
        }
        Some(values)
    }

    /// `ethtool_set_channels` and `ethtool_check_max_channel`.
    pub fn check_channels(&self, queues: u32) -> io::Result<()> {
        let mut in_use = Vec::new();
        if self.is_table_configured {
            in_use.extend(&self.state.table);
        }
        for rule in self.state.rules.values() {
            if let StoredRule::Plain(rule) = rule {
                in_use.extend(rule.queue);
            }
        }
        let is_too_many = self.profile.most_queues.is_none_or(|most| queues > most);
        if queues == 0 || is_too_many || in_use.into_iter().any(|queue: u32| queue >= queues) {
            Err(invalid())
        } else {
            Ok(())
        }
    }

    /// `ethtool_set_coalesce_supported`.
    pub fn check_coalescing(&self, wanted: Coalescing) -> io::Result<()> {
        let is_offered = |&(name, value): &(&str, u32)| {
            value == 0 || self.profile.coalescing_fields.contains(&name)
        };
        if wanted.fields().iter().all(is_offered) {
            Ok(())
        } else {
            Err(unsupported())
        }
    }

    /// `ethtool_set_rxfh_indir`.
    pub fn set_table(&mut self, table: &[u32]) -> io::Result<()> {
        if table.iter().any(|&queue| queue >= self.rss_queues()) {
            return Err(invalid());
        }
        self.is_table_configured = !table.is_empty();
        self.was_given_table = true;
        self.state.table = table.into();
        if table.is_empty() {
            self.reset_table();
        }
        Ok(())
    }

    pub fn insert_rule(&mut self, location: Option<u32>, rule: &StoredRule) -> io::Result<()> {
        if self.profile.rules_need_ntuple && !self.state.features[NTUPLE] {
            return Err(unsupported());
        }
        let is_beyond = match rule {
            StoredRule::Plain(rule) => rule.queue.is_some_and(|queue| queue >= self.state.queues),
            StoredRule::Raw(_) => false,
        };
        if is_beyond || location.is_none() != self.profile.picks_rule_locations {
            return Err(invalid());
        }
        if location.is_none() {
            self.state.rules.retain(|_, other| other != rule);
        }
        self.rules_inserted += 1;
        self.rules_settle_in = self.profile.rule_delay;
        self.state
            .rules
            .insert(location.unwrap_or(8192 + self.rules_inserted), rule.clone());
        Ok(())
    }

    pub fn delete_rule(&mut self, location: u32) -> io::Result<()> {
        if !self.state.rules.contains_key(&location) {
            return Err(invalid());
        }
        if !self.rules_settle_in.is_zero() {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        self.rule_to_remove = Some(location);
        self.rules_settle_in = self.profile.rule_delay;
        self.pass_time(Duration::ZERO);
        Ok(())
    }

    pub fn pass_time(&mut self, duration: Duration) {
        self.link_returns_in = self.link_returns_in.saturating_sub(duration);
        self.rules_settle_in = self.rules_settle_in.saturating_sub(duration);
        if self.rules_settle_in.is_zero()
            && let Some(location) = self.rule_to_remove.take()
        {
            self.state.rules.remove(&location);
        }
    }

    pub fn reset_table(&mut self) {
        self.state.table = (0..TABLE_ENTRIES)
            .map(|entry| entry % self.rss_queues())
            .collect();
    }

    pub fn reset_hash_fields(&mut self) {
        let Some(udp) = self.profile.udp_hash else {
            return;
        };
        let bits = |name: &str| {
            if name.starts_with("udp") {
                udp
            } else {
                ADDRESSES_AND_PORTS
            }
        };
        self.state.hash_fields = FLOW_TYPES
            .into_iter()
            .map(|(name, code)| (code, bits(name)))
            .collect();
    }

    pub fn drop_link(&mut self) {
        self.link_returns_in = Duration::from_secs(3);
        self.carrier_changes += 2;
    }

    /// The driver frees its queues and IRQs, and sets up new ones as it likes.
    pub fn restart(&mut self) {
        self.drop_link();
        for queue in 0..self.state.queues as usize {
            let own_cpu = CpuSet::from_iter([queue % CPUS]).mask();
            self.state.files.extend([
                (irq_file(queue), own_cpu.clone()),
                (xps_file(queue), own_cpu),
            ]);
            self.state
                .files
                .entry(rps_file(queue))
                .or_insert(CpuSet::default().mask());
        }
    }

    pub fn resize(&mut self, queues: u32) {
        for gone in queues as usize..self.state.queues as usize {
            for file in [irq_file(gone), xps_file(gone), rps_file(gone)] {
                self.state.files.remove(&file);
            }
        }
        let grows = queues > self.state.queues;
        self.state.queues = queues;
        let is_kept = self.profile.keeps_given_table && self.was_given_table && grows;
        if !self.is_table_configured && !is_kept {
            self.was_given_table = false;
            self.reset_table();
        }
        self.restart();
    }
}
