//! Which IRQ serves which queue, from the names that drivers give them. IRQ numbers say nothing
//! about it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use shortwire_model::snapshot::{Irq, Nic, Queue};

use crate::drivers;

/// gve on Linux 6.1 names its vectors before its interface has a name (`gve_alloc_notify_blocks`).
const NAMELESS: &str = "eth%d";
/// No driver has more, so a larger number in a name is no queue's.
pub const MOST_QUEUES: usize = 8192;

/// What an interrupt vector serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Rx,
    Tx,
    Both,
    /// qlcnic: its last receive vector also serves its one transmit queue (`qlcnic_request_irq`).
    RxAndFirstTx,
    /// gve: the lower half transmits, and the upper half receives.
    Halves,
    /// The device's only interrupt, or else one for its link and errors.
    Whole,
}

#[derive(Clone, Copy, Debug)]
struct Vector {
    irq: u32,
    role: Role,
    index: usize,
}

/// A vector's owner, role and index, from its name. The owner is an interface's name, `pci:` and an
/// address, or a virtio device's name.
fn parse(name: &str) -> Option<(String, Role, usize)> {
    let (label, bus) = match name.split_once('@') {
        Some((label, bus)) => (label, Some(bus.trim_start_matches("pci:"))),
        None => (name, None),
    };
    let stem = label.trim_end_matches(|c: char| c.is_ascii_digit());
    let index = label[stem.len()..]
        .parse::<usize>()
        .ok()
        .filter(|&index| index < MOST_QUEUES);
    if let Some(bus) = bus {
        let (role, index) = match stem {
            "mlx5_comp" | "mana_q" => (Role::Both, index?),
            "mlx4-" => (Role::Both, index?.checked_sub(1)?),
            "gve-ntfy-blk" => (Role::Halves, index?),
            _ => return None,
        };
        return Some((format!("pci:{bus}"), role, index));
    }
    if let Some(device) = name.strip_suffix("-virtqueues") {
        return Some((device.into(), Role::Whole, 0));
    }
    let endings = [
        ("-ntfy-block.", Role::Halves),
        ("-tx-0-rx-", Role::RxAndFirstTx),
        ("-input.", Role::Rx),
        ("-output.", Role::Tx),
        ("-txrx-", Role::Both),
        ("-tx-rx-", Role::Both),
        ("-rxtx-", Role::Both),
        ("-fp-", Role::Both),
        ("-rx-", Role::Rx),
        ("-tx-", Role::Tx),
        ("-q", Role::Both),
        ("-", Role::Both),
    ];
    let lower = stem.to_ascii_lowercase();
    let known_ending = endings
        .into_iter()
        .find(|(ending, _)| lower.ends_with(ending));
    let (Some(index), Some((ending, role))) = (index, known_ending) else {
        return Some((name.into(), Role::Whole, 0));
    };
    let owner = &stem[..stem.len() - ending.len()];
    let owner = ["i40e-", "ice-", "iavf-", "idpf-"]
        .iter()
        .find_map(|driver| owner.strip_prefix(driver))
        .unwrap_or(owner);
    (!owner.contains(':') && !owner.ends_with("-event")).then(|| (owner.into(), role, index))
}

fn looks_like_interface(name: &str) -> bool {
    let rest = ["eth", "eno", "enp", "ens", "enP", "em", "ib"]
        .iter()
        .find_map(|start| name.strip_prefix(start));
    rest.is_some_and(|rest| {
        rest.starts_with(|c: char| c.is_ascii_digit())
            && rest.chars().all(|c| c.is_ascii_alphanumeric())
    })
}

/// What sysfs says about the device behind an interface.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub virtio: Option<String>,
    pub msi_irqs: Vec<u32>,
    pub legacy_irq: Option<u32>,
    /// Whether its queues are known already, so that vectors beyond them are spare.
    pub has_queue_list: bool,
}

pub struct Vectors {
    by_owner: BTreeMap<String, Vec<Vector>>,
    /// The owner in each IRQ's name.
    owners: HashMap<u32, String>,
    taken: BTreeSet<String>,
}

/// The NIC's queue with this index, which is added if it is new.
pub fn queue(nic: &mut Nic, index: usize) -> &mut Queue {
    let at = match nic.queues.binary_search_by_key(&index, |queue| queue.index) {
        Ok(at) => at,
        Err(at) => {
            let queue = Queue {
                index,
                ..Queue::default()
            };
            nic.queues.insert(at, queue);
            at
        }
    };
    &mut nic.queues[at]
}

/// What to subtract from the index of a receive vector to get its queue. tg3 numbers its vectors
/// rather than its queues, and the first only transmits.
fn rx_index_offset(nic: &Nic, vectors: &[Vector]) -> usize {
    let receiving = vectors.iter().filter(|vector| vector.role != Role::Tx);
    let starts_at_one = receiving.map(|vector| vector.index).min() == Some(1);
    let numbers_from_one = match nic.driver {
        Some(_) => drivers::of(nic).numbers_vectors_from_one,
        None => vectors.iter().any(|vector| vector.role == Role::Tx),
    };
    usize::from(starts_at_one && numbers_from_one)
}

impl Vectors {
    pub fn new(irqs: &[Irq]) -> Self {
        let mut all = Self {
            by_owner: BTreeMap::new(),
            owners: HashMap::new(),
            taken: BTreeSet::new(),
        };
        for irq in irqs {
            for (owner, role, index) in irq.name.split(", ").filter_map(parse) {
                if role != Role::Whole {
                    all.owners.insert(irq.number, owner.clone());
                }
                all.by_owner.entry(owner).or_default().push(Vector {
                    irq: irq.number,
                    role,
                    index,
                });
            }
        }
        all
    }

    fn has_queues(&self, owner: &str) -> bool {
        self.by_owner
            .get(owner)
            .is_some_and(|vectors| vectors.iter().any(|vector| vector.role != Role::Whole))
    }

    fn is_one_device(&self, owner: &str) -> bool {
        self.by_owner
            .get(owner)
            .into_iter()
            .flatten()
            .filter(|vector| vector.index == 0)
            .count()
            == 1
    }

    /// virtio devices that are NICs, by rising number.
    pub fn virtio_nics(&self) -> Vec<String> {
        let is_nic = |vectors: &[Vector]| {
            [Role::Rx, Role::Tx]
                .iter()
                .all(|role| vectors.iter().any(|vector| vector.role == *role))
        };
        let mut names: Vec<String> = self
            .by_owner
            .iter()
            .filter(|(owner, vectors)| owner.starts_with("virtio") && is_nic(vectors))
            .map(|(owner, _)| owner.clone())
            .collect();
        names.sort_by_key(|name| (name.len(), name.clone()));
        names
    }

    /// Owners that are surely NICs, and that no interface has claimed.
    pub fn unclaimed(&self) -> Vec<String> {
        let is_nic = |owner: &&String| {
            let has_both = self.by_owner[*owner]
                .iter()
                .any(|vector| matches!(vector.role, Role::Both | Role::Halves));
            let is_nameless = *owner == NAMELESS && self.is_one_device(owner);
            looks_like_interface(owner) || is_nameless || (owner.starts_with("pci:") && has_both)
        };
        let all = self
            .by_owner
            .keys()
            .filter(is_nic)
            .cloned()
            .chain(self.virtio_nics());
        all.filter(|owner| !self.taken.contains(owner)).collect()
    }

    /// The names that the interface's vectors may have as their owner, the likeliest first.
    fn possible_owners(&self, nic: &Nic, identity: &Identity) -> Vec<String> {
        let mut names = vec![nic.name.clone()];
        names.extend(identity.virtio.clone());
        if let Some(address) = &nic.bus_address {
            names.push(format!("pci:{address}"));
        }
        if nic.driver.as_deref() == Some("gve") && self.is_one_device(NAMELESS) {
            names.push(NAMELESS.into());
        }
        names
    }

    fn find_owner(&self, names: &[String], identity: &Identity) -> Option<String> {
        // After a rename the vectors keep the old name, which may be another interface's by now.
        // So the name on the device's own MSI vectors goes first.
        let by_msi: BTreeSet<&String> = identity
            .msi_irqs
            .iter()
            .filter_map(|irq| self.owners.get(irq))
            .collect();
        if by_msi.len() == 1 {
            return by_msi.into_iter().next().cloned();
        }
        names
            .iter()
            .find(|name| self.has_queues(name))
            .or_else(|| names.iter().find(|name| self.by_owner.contains_key(*name)))
            .cloned()
    }

    /// The interface's vectors. Its names are marked as taken.
    fn claim(&mut self, nic: &Nic, identity: &Identity) -> Vec<Vector> {
        let names = self.possible_owners(nic, identity);
        let owner = self.find_owner(&names, identity);
        self.taken.extend(names);
        let named = owner.and_then(|owner| self.by_owner.get(&owner));
        let mut vectors = named.cloned().unwrap_or_default();
        if !identity.msi_irqs.is_empty() {
            vectors.retain(|vector| identity.msi_irqs.contains(&vector.irq));
        }
        let only_irq = match identity.msi_irqs[..] {
            [] => identity.legacy_irq,
            [irq] => Some(irq),
            _ => None,
        };
        if vectors.is_empty()
            && let Some(irq) = only_irq
        {
            vectors.push(Vector {
                irq,
                role: Role::Whole,
                index: 0,
            });
        }
        vectors
    }

    /// Gives each of the interface's queues its IRQs, unless it has them.
    pub fn assign(&mut self, nic: &mut Nic, identity: &Identity) {
        let mut vectors = self.claim(nic, identity);
        if vectors.iter().any(|vector| vector.role != Role::Whole) {
            vectors.retain(|vector| vector.role != Role::Whole);
        }
        let rx_offset = rx_index_offset(nic, &vectors);
        let half = vectors.len() / 2;
        let listed = nic.queues.len().max(1);
        let shared = vectors
            .iter()
            .find(|vector| vector.role == Role::RxAndFirstTx);
        if let Some(&Vector { irq, .. }) = shared {
            vectors.push(Vector {
                irq,
                role: Role::Tx,
                index: 0,
            });
        }
        let only = |index: usize| index..index + 1;
        for Vector { irq, role, index } in vectors {
            let (receives, transmits, indexes) = match role {
                Role::Halves if index < half => (false, true, only(index)),
                Role::Halves => (true, false, only(index - half)),
                Role::Whole => (true, true, 0..listed),
                Role::Tx => (false, true, only(index)),
                Role::Rx | Role::RxAndFirstTx => (true, false, only(index - rx_offset)),
                Role::Both => (true, true, only(index - rx_offset)),
            };
            for index in indexes.filter(|&index| !identity.has_queue_list || index < listed) {
                let queue = queue(nic, index);
                if !identity.has_queue_list {
                    queue.has_rx |= receives;
                    queue.has_tx |= transmits;
                }
                if receives && queue.has_rx {
                    queue.rx_irq.get_or_insert(irq);
                }
                if transmits && queue.has_tx {
                    queue.tx_irq.get_or_insert(irq);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The IRQs are numbered from 100 in the order of their names.
    fn map(names: &str, identity: &Identity) -> String {
        let irqs: Vec<Irq> = (100..)
            .zip(names.split(' '))
            .map(|(number, name)| Irq {
                number,
                name: name.into(),
                ..Irq::default()
            })
            .collect();
        let mut nic = Nic {
            name: "eth1".into(),
            bus_address: Some("0000:01:00.0".into()),
            ..Nic::default()
        };
        Vectors::new(&irqs).assign(&mut nic, identity);
        let show = |irq: Option<u32>| irq.map_or("-".into(), |irq| irq.to_string());
        nic.queues
            .iter()
            .map(|queue| format!("{}/{}", show(queue.rx_irq), show(queue.tx_irq)))
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn each_drivers_names_give_its_queues() {
        for (names, expected) in [
            (
                "eth1 eth10-TxRx-0 eth1-TxRx-1 eth1-TxRx-0",
                "103/103 102/102",
            ),
            ("eth1-rx-0 eth1-tx-0 eth1", "100/101"),
            (
                "i40e-0000:01:00.0:misc i40e-0000:01:00.0:fdir-TxRx-0 ice-eth1-TxRx-0",
                "102/102",
            ),
            (
                "mlx4-async@pci:0000:01:00.0 mlx4-1@0000:01:00.0 mlx4-2@0000:01:00.0",
                "101/101 102/102",
            ),
            (
                "mlx5_async0@pci:0000:01:00.0 mlx5_comp0@pci:0000:01:00.1 \
                 mlx5_comp0@pci:0000:01:00.0",
                "102/102",
            ),
            ("ena-mgmnt@pci:0000:01:00.0 eth1-Tx-Rx-0", "101/101"),
            (
                "gve-ntfy-blk0@pci:0000:01:00.0 gve-ntfy-blk1@pci:0000:01:00.0 \
                 gve-mgmnt@pci:0000:01:00.0",
                "101/100",
            ),
            ("eth1-ntfy-block.0 eth1-ntfy-block.1 eth1-mgmnt", "101/100"),
            ("eth1-rx-0 eth1-tx-0-rx-1", "100/101 101/-"),
            ("eth1-rxtx-0 eth1-event-1", "100/100"),
            (
                "mana_hwc@pci:0000:01:00.0 mana_q0@pci:0000:01:00.0",
                "101/101",
            ),
            ("eth1-tx-0 eth1-rx-1 eth1-rx-2", "101/100 102/-"),
            ("eth1", "100/100"),
            ("eth1-99999999999 eth11", ""),
        ] {
            assert_eq!(map(names, &Identity::default()), expected, "{names}");
        }
        let virtio = Identity {
            virtio: Some("virtio2".into()),
            ..Identity::default()
        };
        assert_eq!(
            map(
                "virtio2-config virtio1-input.0 virtio2-input.0 virtio2-output.0",
                &virtio
            ),
            "102/103"
        );
    }

    #[test]
    fn vectors_that_were_named_before_their_interface_go_by_their_device() {
        let names = "eth%d-ntfy-block.0 eth%d-ntfy-block.1 eth%d-ntfy-block.0 eth%d-ntfy-block.1 \
                     eth%d-mgmnt";
        assert_eq!(
            map(
                names,
                &Identity {
                    msi_irqs: vec![102, 103, 104],
                    ..Identity::default()
                }
            ),
            "103/102"
        );
    }

    #[test]
    fn the_devices_own_vectors_win_over_a_stale_name() {
        assert_eq!(
            map(
                "eth1-TxRx-0 eth0-TxRx-0 eth0",
                &Identity {
                    msi_irqs: vec![101, 102],
                    ..Identity::default()
                }
            ),
            "101/101"
        );
    }
}
