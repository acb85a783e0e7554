//! What a device is among the others of its node: its name for people, and its size in GPUs.

use crate::{Compute, Device, Load, Mib, Place};

/// The instances or partitions of its card, or only itself.
fn siblings<'a>(
    device: &Device,
    all: impl Iterator<Item = &'a Device>,
) -> impl Iterator<Item = &'a Device> {
    let key = |it: &Device| (it.vendor, it.index, it.is_instance());
    all.filter(move |it| key(it) == key(device))
}

/// Its index, with what it takes to tell it from all others, as in `0`, `amd:0` or `0.2`.
pub fn name<'a>(device: &Device, all: impl Iterator<Item = &'a Device> + Clone) -> String {
    let is_mixed = all.clone().any(|it| it.vendor != device.vendor);
    let vendor = is_mixed.then(|| format!("{}:", device.vendor.name().to_lowercase()));
    let is_part = device.is_instance() || siblings(device, all.clone()).count() > 1;
    let part = siblings(device, all).position(|it| it.id == device.id).filter(|_| is_part);
    let part = part.map(|at| format!(".{at}"));
    format!("{}{}{}", vendor.unwrap_or_default(), device.index.0, part.unwrap_or_default())
}

/// Turns amounts of one device into GPUs, in which a whole physical card is 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Scale {
    /// What all of the device is.
    pub whole: f64,
    memory: Mib,
    slices: u32,
}

impl Scale {
    pub fn of<'a>(device: &Device, mut all: impl Iterator<Item = &'a Device>) -> Self {
        let whole = match device.parent() {
            Some(parent) => {
                let own = device.profile().and_then(|it| it.nominal_memory());
                let card = all.find(|it| it.id == *parent).unwrap_or(device);
                fraction(own.unwrap_or(device.memory), card.memory)
            }
            None => 1.0 / siblings(device, all).count().max(1) as f64,
        };
        let slices = device.slicing.as_ref().map_or(0, |it| it.slices());
        Self { whole, memory: device.memory, slices }
    }

    /// For a whole card of which only the size is known.
    pub fn of_card(memory: Mib) -> Self {
        Self { whole: 1.0, memory, slices: 0 }
    }

    /// The larger of the two fractions counts, as nobody else can have that much.
    pub fn gpus(self, memory: Mib, percent: f64) -> f64 {
        self.whole * fraction(memory, self.memory).max(percent / 100.0).min(1.0)
    }

    /// `places` are the instances that are cut for the load.
    pub fn booked(self, load: Load, places: impl Iterator<Item = Place>) -> f64 {
        match places.map(|it| u32::from(it.slices)).sum() {
            0 if load.exclusive => self.gpus(load.memory, Compute::WHOLE.as_percent()),
            0 => self.gpus(load.memory, load.compute.as_percent()),
            slices => f64::from(slices) / f64::from(self.slices.max(slices)),
        }
    }
}

fn fraction(part: Mib, whole: Mib) -> f64 {
    (part.0 as f64 / whole.0.max(1) as f64).min(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{a100_slicing, cards, mig};
    use crate::{Index, Mode, Part, Vendor};

    #[test]
    fn each_device_has_a_name_of_its_own_and_its_part_of_a_card() {
        let mut all = cards(&[40960, 40960, 19968, 8000, 8000]).devices;
        (all[2].index, all[2].part) =
            (Index(1), Part::Instance { card: all[1].id.clone(), profile: mig("3g.20gb") });
        all[3..].iter_mut().for_each(|it| (it.vendor, it.index) = (Vendor::Amd, Index(0)));
        let names = |all: &[Device]| Vec::from_iter(all.iter().map(|it| name(it, all.iter())));
        assert_eq!(names(&all), ["nvidia:0", "nvidia:1", "nvidia:1.0", "amd:0.0", "amd:0.1"]);
        assert_eq!(names(&all[..3]), ["0", "1", "1.0"]);
        let sizes = all.iter().map(|it| Scale::of(it, all.iter()).gpus(it.memory, 0.0));
        assert_eq!(Vec::from_iter(sizes), [1.0, 1.0, 0.5, 0.5, 0.5]);

        all[0].cut_on_demand(Mode::Auto, a100_slicing());
        let (scale, load) =
            (Scale::of(&all[0], all.iter()), Load { memory: Mib(10240), ..Load::default() });
        let loads = [
            load,
            Load { compute: Compute::from_percent(75), ..load },
            Load { exclusive: true, ..load },
        ];
        assert_eq!(loads.map(|it| scale.booked(it, [].into_iter())), [0.25, 0.75, 1.0]);
        let place = a100_slicing().profile(mig("3g.20gb")).unwrap().at(4);
        assert_eq!(scale.booked(load, [place].into_iter()), 0.5);
    }
}
