//! Offloads, by their kernel names such as `rx-gro`.

use std::io;

use super::Device;

const GET_FEATURES: u32 = 0x3a;
const SET_FEATURES: u32 = 0x3b;
const FEATURE_STRINGS: u32 = 4;

#[derive(Clone, Debug)]
pub struct Feature {
    pub name: String,
    pub is_on: bool,
    pub is_fixed: bool,
}

impl Device {
    /// In the order of their bits.
    pub fn features(&self) -> io::Result<Vec<Feature>> {
        let names = self.strings(FEATURE_STRINGS)?;
        let blocks = names.len().div_ceil(32);
        let mut words = vec![0; 2 + blocks * 4];
        words[..2].copy_from_slice(&[GET_FEATURES, blocks as u32]);
        // SAFETY: ethtool_gfeatures, with as many four-word blocks as its size field says.
        unsafe { self.request(&mut words) }?;
        // Each block has the bits that can be changed, were asked for, are active, and never
        // change.
        let has = |bit: usize, field: usize| words[2 + bit / 32 * 4 + field] >> (bit % 32) & 1 == 1;
        let feature = |(bit, name)| Feature {
            name,
            is_on: has(bit, 2),
            is_fixed: !has(bit, 0),
        };
        Ok(names.into_iter().enumerate().map(feature).collect())
    }

    pub fn feature(&self, name: &str) -> io::Result<bool> {
        let found = self
            .features()?
            .into_iter()
            .find(|feature| feature.name == name);
        Ok(found.ok_or(io::ErrorKind::Unsupported)?.is_on)
    }

    fn ask_for_feature(&self, name: &str, on: bool) -> io::Result<()> {
        let names = self.strings(FEATURE_STRINGS)?;
        let bit = names
            .iter()
            .position(|known| known == name)
            .ok_or(io::ErrorKind::Unsupported)?;
        let blocks = names.len().div_ceil(32);
        let mut words = vec![0; 2 + blocks * 2];
        words[..2].copy_from_slice(&[SET_FEATURES, blocks as u32]);
        words[2 + bit / 32 * 2] = 1 << (bit % 32);
        words[3 + bit / 32 * 2] = u32::from(on) << (bit % 32);
        // SAFETY: ethtool_sfeatures, with as many two-word blocks as its size field says.
        unsafe { self.request(&mut words) }
    }

    /// Turns a feature on or off, and fails if the driver did not follow.
    pub fn set_feature(&self, name: &str, on: bool) -> io::Result<()> {
        self.ask_for_feature(name, on)?;
        if self.feature(name)? == on {
            return Ok(());
        }
        // The kernel remembers the wish, and would grant it once some other setting allows.
        self.ask_for_feature(name, !on)?;
        Err(io::ErrorKind::Unsupported.into())
    }
}
