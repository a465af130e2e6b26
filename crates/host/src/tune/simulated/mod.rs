//! A host with one simulated NIC. This file is the kernel's core, and `drivers` has what each
//! driver adds to it.

mod card;
mod drivers;
mod tests;

use std::cell::{Cell, RefCell};
use std::io;
use std::time::Duration;

use shortwire_base::Result;
use shortwire_model::cpu_set::CpuSet;
use shortwire_model::snapshot::{Cpu, Irq, Nic, Offload, Queue, Snapshot, Values};
use shortwire_sys::ethtool::{self, Block, FLOW_TYPES, StoredRule, hash_letters};

use super::kernel::{Driver, Kernel};
use crate::read;
use card::{CPUS, Card, FIRST_IRQ, INTERFACE, invalid, unsupported};
use drivers::Model;

/// What a simulated `kill -9` unwinds with.
struct Killed;

pub struct Simulated {
    model: &'static dyn Model,
    card: RefCell<Card>,
    /// How many more times the process may enter or leave a change of the host before it is
    /// killed.
    fuse: Cell<Option<usize>>,
    requests_without_link: Cell<usize>,
}

impl Simulated {
    fn new(model: &'static dyn Model) -> Self {
        let card = RefCell::new(Card::new(model.profile()));
        Self {
            model,
            card,
            fuse: Cell::new(None),
            requests_without_link: Cell::new(0),
        }
    }

    fn burn_fuse(&self) {
        match self.fuse.take() {
            Some(0) => std::panic::resume_unwind(Box::new(Killed)),
            left => self.fuse.set(left.map(|left| left - 1)),
        }
    }

    fn change(&self, change: impl FnOnce(&mut Card) -> io::Result<()>) -> io::Result<()> {
        self.burn_fuse();
        if !self.card.borrow().has_carrier() {
            self.requests_without_link.update(|count| count + 1);
        }
        let outcome = change(&mut self.card.borrow_mut());
        self.burn_fuse();
        outcome
    }

    fn block(&self, block: Block) -> Option<Values> {
        let values = Driver::get(&self, block).ok()?;
        let fields = block.fields().iter().zip(values);
        Some(
            fields
                .map(|(&name, value)| (name.into(), value.into()))
                .collect(),
        )
    }

    fn nic(&self) -> Nic {
        let card = self.card.borrow();
        let (state, profile) = (&card.state, &card.profile);
        let mask = |file: String| CpuSet::from_mask(&state.files[&file]);
        let queue = |index: usize| Queue {
            index,
            has_rx: true,
            has_tx: true,
            rx_irq: Some(FIRST_IRQ + index as u32),
            tx_irq: Some(FIRST_IRQ + index as u32),
            rps_cpus: mask(card::rps_file(index)),
            xps_cpus: mask(card::xps_file(index)),
            ..Queue::default()
        };
        let offload = |(&name, &is_on): (&&str, &bool)| {
            (
                name.into(),
                Offload {
                    is_on,
                    is_fixed: profile.fixed_features.contains(&name),
                },
            )
        };
        let letters = |&(name, code): &(&str, u32)| {
            Some((name.into(), hash_letters(*state.hash_fields.get(&code)?)))
        };
        let rule = |(&location, rule): (&u32, &StoredRule)| match rule {
            StoredRule::Plain(rule) => read::flow_rule((location, rule.clone())),
            StoredRule::Raw(_) => read::flow_rule((location, ethtool::FlowRule::default())),
        };
        Nic {
            name: INTERFACE.into(),
            index: Some(2),
            driver: Some(profile.name.into()),
            node: Some(0),
            queues: (0..state.queues as usize).map(queue).collect(),
            channels: self.block(ethtool::CHANNELS),
            rings: self.block(ethtool::RINGS),
            pause: self.block(ethtool::PAUSE),
            coalescing: self.block(ethtool::COALESCING),
            offloads: Some(state.features.iter().map(offload).collect()),
            rss_table: Some(state.table.iter().map(|&queue| queue as usize).collect()),
            rss_queues: Some(card.rss_queues() as usize),
            hash_fields: Some(FLOW_TYPES.iter().filter_map(letters).collect()),
            flow_rules: Some(state.rules.iter().map(rule).collect()),
            picks_rule_locations: profile.picks_rule_locations,
            ..Nic::default()
        }
    }
}

impl Kernel for Simulated {
    fn snapshot(&self, _: Option<&str>) -> Result<Snapshot> {
        let cpu = |id| Cpu {
            id,
            node: Some(id * 2 / CPUS),
            is_isolated: Some(false),
            ..Cpu::default()
        };
        let (nic, card) = (self.nic(), self.card.borrow());
        let irq = |index: usize| Irq {
            number: FIRST_IRQ + index as u32,
            affinity: CpuSet::from_mask(&card.state.files[&card::irq_file(index)]),
            ..Irq::default()
        };
        let irqs = (0..nic.queues.len()).map(irq).collect();
        Ok(Snapshot {
            cpus: (0..CPUS).map(cpu).collect(),
            irqs,
            nics: vec![nic],
            ..Snapshot::default()
        })
    }

    fn interface_name(&self, _: u32) -> Result<Option<String>> {
        Ok(Some(INTERFACE.into()))
    }

    fn driver(&self, _: &str) -> io::Result<Box<dyn Driver + '_>> {
        Ok(Box::new(self))
    }

    fn read(&self, path: &str) -> io::Result<String> {
        let card = self.card.borrow();
        match path.rsplit('/').next() {
            Some("carrier") => Ok(u8::from(card.has_carrier()).to_string()),
            Some("carrier_changes") => Ok(card.carrier_changes.to_string()),
            _ => card
                .state
                .files
                .get(path)
                .cloned()
                .ok_or(io::ErrorKind::NotFound.into()),
        }
    }

    fn write(&self, path: &str, text: &str) -> io::Result<()> {
        self.change(|card| {
            let file = card
                .state
                .files
                .get_mut(path)
                .ok_or(io::ErrorKind::NotFound)?;
            let is_mask = path.ends_with("_cpus") || path.ends_with("_affinity");
            *file = if is_mask {
                CpuSet::from_mask(text).ok_or_else(invalid)?.mask()
            } else {
                text.into()
            };
            Ok(())
        })
    }

    fn check_writable(&self, _: Option<&str>) -> Result<()> {
        Ok(())
    }

    fn sleep(&self, duration: Duration) {
        self.card.borrow_mut().pass_time(duration);
    }
}

/// What net/ethtool/ioctl.c checks before it calls a driver.
impl Driver for &Simulated {
    fn get(&self, block: Block) -> io::Result<Vec<u32>> {
        self.card.borrow().block(block).ok_or_else(unsupported)
    }

    fn set(&self, block: Block, values: &[u32]) -> io::Result<()> {
        let field = |name: &str| values[block.position(name)];
        self.get(block)?;
        self.change(|card| match block {
            ethtool::CHANNELS => {
                let queues = field("combined") + field("rx");
                card.check_channels(queues)?;
                if queues == card.state.queues {
                    Ok(())
                } else {
                    self.model.set_channels(card, queues)
                }
            }
            ethtool::RINGS => self.model.set_rings(card, [field("rx"), field("tx")]),
            ethtool::PAUSE => self.model.set_pause(card, card::Pause::from_fields(field)),
            _ => {
                let wanted = card::Coalescing::from_fields(field);
                card.check_coalescing(wanted)?;
                self.model.set_coalescing(card, wanted)
            }
        })
    }

    fn queue_coalescing(&self, queue: u32) -> io::Result<Vec<u32>> {
        let mut values = self.get(ethtool::COALESCING)?;
        if let Some((odd, own)) = self.card.borrow().odd_queue
            && odd == queue
        {
            for (name, value) in own.fields() {
                values[ethtool::COALESCING.position(name)] = value;
            }
        }
        Ok(values)
    }

    fn feature(&self, name: &str) -> io::Result<bool> {
        self.card
            .borrow()
            .state
            .features
            .get(name)
            .copied()
            .ok_or_else(unsupported)
    }

    fn set_feature(&self, name: &str, on: bool) -> io::Result<()> {
        if self.feature(name)? == on {
            return Ok(());
        }
        self.change(|card| {
            if card.profile.fixed_features.contains(&name) {
                return Err(unsupported());
            }
            *card.state.features.get_mut(name).unwrap() = on;
            self.model.feature_changed(card, name, on);
            Ok(())
        })
    }

    fn rss_table(&self) -> io::Result<Vec<u32>> {
        Ok(self.card.borrow().state.table.clone())
    }

    fn set_rss_table(&self, table: &[u32]) -> io::Result<()> {
        self.change(|card| card.set_table(table))
    }

    fn hash_fields(&self, flow_type: u32) -> io::Result<u32> {
        self.card
            .borrow()
            .state
            .hash_fields
            .get(&flow_type)
            .copied()
            .ok_or_else(unsupported)
    }

    fn set_hash_fields(&self, flow_type: u32, bits: u32) -> io::Result<()> {
        self.hash_fields(flow_type)?;
        self.change(|card| {
            self.model.check_hash_fields(flow_type, bits)?;
            card.state.hash_fields.insert(flow_type, bits);
            Ok(())
        })
    }

    fn rule_locations(&self) -> io::Result<Vec<u32>> {
        Ok(self.card.borrow().state.rules.keys().copied().collect())
    }

    fn rule(&self, location: u32) -> io::Result<StoredRule> {
        self.card
            .borrow()
            .state
            .rules
            .get(&location)
            .cloned()
            .ok_or_else(invalid)
    }

    fn insert_rule(&self, location: Option<u32>, rule: &StoredRule) -> io::Result<()> {
        self.change(|card| card.insert_rule(location, rule))
    }

    fn delete_rule(&self, location: u32) -> io::Result<()> {
        self.change(|card| card.delete_rule(location))
    }
}
