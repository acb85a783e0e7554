//! What a pod's annotations ask of its cards, under the peers' keys.

use super::selection::{self, LISTS, List};
use crate::{Compute, Device, Packing, Policy, Weights};

pub const NUMA_BIND: &str = "nvidia.com/numa-bind";
pub const GROUP_POLICY: &str = "volcano.sh/vgpu-podgroup-policy";

pub const MODE: &str = "nvidia.com/vgpu-mode";
const VOLCANO_MODE: &str = "volcano.sh/vgpu-mode";
const NODE_POLICY: &str = "hami.io/node-scheduler-policy";
const CARD_POLICY: &str = "hami.io/gpu-scheduler-policy";
const WEIGHTS: &str = "hami.io/device-scoring-weights";
const CORE_LIMIT: &str = "tencent.com/vcuda-core-limit";

/// Every annotation that is read.
pub fn keys() -> impl Iterator<Item = &'static str> + Clone {
    let single = [
        NUMA_BIND,
        GROUP_POLICY,
        MODE,
        VOLCANO_MODE,
        NODE_POLICY,
        CARD_POLICY,
        WEIGHTS,
        CORE_LIMIT,
    ];
    LISTS.iter().flat_map(|(keys, ..)| *keys).chain(single)
}

/// Whether a pod takes MIG instances.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Instances {
    /// As a last resort, and only those that the administrator has opened to shares.
    #[default]
    WhereAllowed,
    /// If it names a memory size, and no shared card has room.
    AsLastResort,
    Never,
    Only,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Constraints {
    pub lists: Vec<List>,
    pub instances: Instances,
    /// Each container's cards are of one NUMA node.
    pub numa_bound: bool,
    /// Only idle cards, and nobody joins them.
    pub exclusive: bool,
    /// No card that another pod of its group has.
    pub apart: bool,
    pub policy: Policy,
    /// How far a tkestack share may burst.
    pub ceiling: Option<Compute>,
    /// Whether the pod asks by ResourceClaims, and not by limits.
    pub by_claim: bool,
}

/// Users read these at `kubectl apply`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("annotation {annotation}: {cause}")]
pub struct BadAnnotation {
    pub annotation: String,
    pub cause: String,
}

impl Constraints {
    /// Adds to `warnings` what is valid, but probably not what its author meant.
    pub fn read<'a>(
        annotations: impl Iterator<Item = (&'a str, &'a str)>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, BadAnnotation> {
        let mut constraints = Self::default();
        for (key, text) in annotations {
            let taken = constraints.take(key, text.trim());
            let warning = taken.map_err(|cause| BadAnnotation { annotation: key.into(), cause })?;
            warnings.extend(warning.map(|warning| format!("annotation {key}: {warning}")));
        }
        Ok(constraints)
    }

    /// The first list that keeps the pod off `device`.
    #[inline]
    pub fn list_against(&self, device: &Device) -> Option<&List> {
        self.lists.iter().find(|list| list.rules_out(device))
    }

    /// Returns a warning, or why the value is refused.
    fn take(&mut self, key: &str, text: &str) -> Result<Option<String>, String> {
        let unknown = |known: &str| format!("{text:?} is not known; write {known}");
        match key {
            NUMA_BIND => {
                self.numa_bound = ["1", "t", "T", "true", "True", "TRUE"].contains(&text);
                let is_false = ["", "0", "f", "F", "false", "False", "FALSE"].contains(&text);
                let warning = || format!("{text:?} counts as false; write \"true\" to bind");
                return Ok((!self.numa_bound && !is_false).then(warning));
            }
            MODE | VOLCANO_MODE => return self.take_modes(text),
            GROUP_POLICY if text == "spread" => self.apart = true,
            GROUP_POLICY if !text.is_empty() => return Err(unknown("spread")),
            NODE_POLICY if !text.is_empty() => {
                self.policy.node = Some(text.parse()?);
            }
            CARD_POLICY => {
                selection::items(text).try_for_each(|word| self.take_card_policy(word))?;
            }
            WEIGHTS if !text.is_empty() => {
                self.policy.weights = text.parse::<Weights>()?;
            }
            CORE_LIMIT => {
                let percent: u64 =
                    text.parse().map_err(|_| unknown("a whole number of percent"))?;
                self.ceiling =
                    Some(Compute::from_percent(percent.try_into().unwrap_or(100).min(100)));
            }
            _ => self.lists.extend(List::parse(key, text)?),
        }
        Ok(None)
    }

    fn take_modes(&mut self, text: &str) -> Result<Option<String>, String> {
        let is_known = |mode: &&str| ["hami-core", "mig"].contains(mode);
        let has = |wanted| selection::items(text).any(|mode| mode == wanted);
        let wanted = match (has("hami-core"), has("mig")) {
            (true, true) if self.instances == Instances::WhereAllowed => Instances::AsLastResort,
            (true, true) => self.instances,
            (true, false) => Instances::Never,
            (false, true) => Instances::Only,
            (false, false) => {
                return Err(format!("{text:?} allows no card; write hami-core, mig or both"));
            }
        };
        if matches!(self.instances, Instances::Never | Instances::Only) && self.instances != wanted
        {
            return Err("the pod's other vgpu-mode rules this one out; keep one".to_owned());
        }
        self.instances = wanted;
        let other = selection::items(text).find(|mode| !is_known(mode));
        Ok(other.map(|mode| format!("no card has the mode {mode:?}")))
    }

    fn take_card_policy(&mut self, word: &str) -> Result<(), String> {
        let policy = &mut self.policy;
        match word {
            "mutex" => self.exclusive = true,
            "topology-aware" => policy.links_first = true,
            "numa" if policy.card.is_none() => policy.numa_first = true,
            "numa" => policy.numa_second = true,
            _ => {
                let packing = word.parse::<Packing>().map_err(|_| {
                    format!("{word:?} is not a policy; write any of binpack, spread, numa, mutex and topology-aware")
                })?;
                policy.card.get_or_insert(packing);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(key: &str, text: &str) -> Result<(Constraints, Vec<String>), String> {
        let mut warnings = Vec::new();
        let constraints = Constraints::read([(key, text)].into_iter(), &mut warnings);
        Ok((constraints.map_err(|error| error.to_string())?, warnings))
    }

    #[test]
    fn a_value_that_is_not_known_is_refused_with_those_that_are() {
        let cases = [
            ("hami.io/node-scheduler-policy", "binpak", "binpack or spread"),
            ("hami.io/node-scheduler-policy", "Spread", "binpack or spread"),
            ("hami.io/gpu-scheduler-policy", "numa, pack", "\"pack\" is not a policy"),
            ("hami.io/device-scoring-weights", "slot=1,core=1", "slot=1,core=1,memory=3"),
            ("hami.io/device-scoring-weights", "slot=0,core=0,memory=0", "not all 0"),
            ("hami.io/device-scoring-weights", "slot=1,core=-1,memory=1", "not all 0"),
            ("hami.io/device-scoring-weights", "slot=1,slot=1,memory=1", "not all 0"),
            ("nvidia.com/vgpu-mode", "", "allows no card"),
            ("nvidia.com/vgpu-mode", "mps", "allows no card"),
            ("volcano.sh/vgpu-mode", "MIG", "allows no card"),
            ("volcano.sh/vgpu-podgroup-policy", "binpack", "write spread"),
            ("tencent.com/vcuda-core-limit", "60.5", "a whole number"),
            ("amd.com/use-gpuindexes", "0-1", "\"0,1\""),
        ];
        for (key, text, remedy) in cases {
            let message = read(key, text).unwrap_err();
            assert!(message.contains(key) && message.contains(remedy), "{message}");
        }
    }

    #[test]
    fn a_constraint_that_would_do_nothing_gets_a_warning() {
        let cases = [
            (NUMA_BIND, "yes", "counts as false"),
            ("nvidia.com/vgpu-mode", "hami-core,mps", "\"mps\""),
        ];
        for (key, text, warning) in cases {
            assert!(read(key, text).unwrap().1[0].contains(warning), "{key}");
        }
        for key in [NUMA_BIND, "example.com/use-gpus", "hami.io/gpu-scheduler-policy"] {
            assert_eq!(read(key, ""), Ok((Constraints::default(), Vec::new())));
        }
    }

    #[test]
    fn a_ceiling_is_cut_to_the_whole_card() {
        let ceiling = |text| read("tencent.com/vcuda-core-limit", text).unwrap().0.ceiling.unwrap();
        assert_eq!(["60", "101", "300"].map(ceiling), [600, 1000, 1000].map(Compute));
    }
}
