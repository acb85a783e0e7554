//! The chart's `gpus` values, which apply with no restart: how each card is offered, with overrides for some nodes.

use std::collections::BTreeMap;
use std::num::{NonZeroU8, NonZeroU64};

use serde::Deserialize;

use crate::hardware::foreign::DEFAULT_RESERVE;
use crate::hardware::inventory::DEFAULT_SLOTS;
use crate::hardware::profile::single_flaw;
use crate::{Device, DeviceId, Index, Mib, MigStrategy, Mode, Problem, Vendor};

/// The Xids that a program causes, and that say nothing of the card.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];

/// How AMD cards that have partition modes are offered, as in AMD's own plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AmdStrategy {
    Single,
    Mixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Use {
    Shared,
    Whole,
    Host,
    Dra,
    Mig,
    Auto,
}

/// Into how many parts an AMD card's compute is divided. It prints as sysfs spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
pub enum ComputePartition {
    Spx,
    Dpx,
    Tpx,
    Qpx,
    Cpx,
}

/// It applies to the cards that meet all its conditions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct CardRule {
    vendor: Option<Vendor>,
    indexes: Option<Vec<Index>>,
    ids: Option<Vec<DeviceId>>,
    mode: Option<Use>,
    slots: Option<NonZeroU8>,
    /// For a card whose driver reports no size.
    #[serde(rename = "memoryMiB")]
    memory: Option<NonZeroU64>,
    memory_overcommit: Option<Overcommit>,
    #[serde(rename = "reserveMiB")]
    reserve: Option<Mib>,
    /// Whether a share that no card has room for takes a whole MIG instance.
    instances_take_shares: Option<bool>,
    compute_partition: Option<ComputePartition>,
}

/// How many times its memory a card's shares may book, in thousandths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "f64")]
pub struct Overcommit(u64);

impl TryFrom<f64> for Overcommit {
    type Error = String;

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is in range")]
    fn try_from(factor: f64) -> Result<Self, String> {
        let thousandths = (1.0..=100.0).contains(&factor).then(|| (factor * 1000.0).round() as u64);
        let remedy =
            || format!("{factor} is not a factor of overcommit; write 1 to 100, as in 1.5");
        thousandths.map(Self).ok_or_else(remedy)
    }
}

impl Overcommit {
    /// What may be booked of `memory`, if that is more.
    pub fn of(self, memory: Mib) -> Option<Mib> {
        Some(Mib(memory.0.saturating_mul(self.0) / 1000)).filter(|more| *more > memory)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct NodeOverride {
    names: Option<Vec<String>>,
    #[serde(default)]
    selector: BTreeMap<String, String>,
    mig_strategy: Option<MigStrategy>,
    amd_strategy: Option<AmdStrategy>,
    #[serde(default)]
    cards: Vec<CardRule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub struct Settings {
    pub mig_strategy: MigStrategy,
    amd_strategy: AmdStrategy,
    /// Whether the agent writes the labels of NVIDIA's and AMD's labellers.
    pub vendor_labels: bool,
    pub ignored_xids: Vec<u64>,
    /// Where shares are booked, and not enforced.
    pub uncapped_namespaces: Vec<String>,
    /// Where no pod may borrow memory beyond its share. `*` stands for all.
    pub no_burst_namespaces: Vec<String>,
    /// Whether a share is held to its compute on an idle card too.
    pub hard_compute_cap: bool,
    cards: Vec<CardRule>,
    nodes: Vec<NodeOverride>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mig_strategy: MigStrategy::Mixed,
            amd_strategy: AmdStrategy::Single,
            vendor_labels: true,
            ignored_xids: APPLICATION_XIDS.into(),
            uncapped_namespaces: Vec::new(),
            no_burst_namespaces: Vec::new(),
            hard_compute_cap: false,
            cards: Vec::new(),
            nodes: Vec::new(),
        }
    }
}

/// What the settings can select a node and its cards by.
pub struct KnownNode<'a> {
    pub name: &'a str,
    pub labels: &'a BTreeMap<String, String>,
    pub devices: Vec<Device>,
}

impl NodeOverride {
    fn selects(&self, name: &str, labels: &BTreeMap<String, String>) -> bool {
        self.names.as_ref().is_none_or(|names| names.iter().any(|it| it == name))
            && self.selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}

impl Settings {
    /// Offers nothing, for when the operator's constraints cannot be read.
    pub fn closed() -> Self {
        let rule = CardRule { mode: Some(Use::Host), ..CardRule::default() };
        Self { cards: vec![rule], vendor_labels: false, ..Self::default() }
    }

    /// With the overrides that match the node folded in. A later one wins.
    pub fn for_node(&self, name: &str, labels: &BTreeMap<String, String>) -> Self {
        let mut settings = Self { nodes: Vec::new(), ..self.clone() };
        for node in self.nodes.iter().filter(|node| node.selects(name, labels)) {
            settings.mig_strategy = node.mig_strategy.unwrap_or(settings.mig_strategy);
            settings.amd_strategy = node.amd_strategy.unwrap_or(settings.amd_strategy);
            settings.cards.extend(node.cards.iter().cloned());
        }
        settings
    }

    /// What the rules name that the cluster does not have, so that they do nothing.
    pub fn idle_rules(&self, nodes: &[KnownNode]) -> Vec<String> {
        let of_cards = |path: &str, rules: &[CardRule], nodes: &[&KnownNode]| {
            let devices = || nodes.iter().flat_map(|node| &node.devices);
            let mut found = Vec::new();
            for (at, rule) in rules.iter().enumerate().filter(|_| devices().next().is_some()) {
                let ids =
                    rule.ids.iter().flatten().filter(|id| !devices().any(|it| it.answers_to(id)));
                let indexes = rule
                    .indexes
                    .iter()
                    .flatten()
                    .filter(|at| !devices().any(|it| it.index == **at));
                let missing =
                    ids.map(ToString::to_string).chain(indexes.map(|it| it.0.to_string()));
                found.extend(missing.map(|card| {
                    format!("{path}.cards[{at}] names the card {card}, which none of its nodes has")
                }));
                let cuts = matches!(rule.mode, Some(Use::Mig | Use::Auto));
                let keys = [
                    (cuts, Vendor::Nvidia, "cuts MIG instances"),
                    (rule.compute_partition.is_some(), Vendor::Amd, "sets computePartition"),
                ];
                for (_, vendor, what) in keys.into_iter().filter(|it| it.0) {
                    let matched = || devices().filter(|it| rule.matches(it));
                    if matched().next().is_some() && matched().all(|it| it.vendor != vendor) {
                        found.push(format!(
                            "{path}.cards[{at}] {what}, and matches no {vendor} card"
                        ));
                    }
                }
            }
            found
        };
        let mut found = of_cards("gpus", &self.cards, &nodes.iter().collect::<Vec<_>>());
        for (at, rule) in self.nodes.iter().enumerate() {
            let (path, before) = (format!("gpus.nodes[{at}]"), found.len());
            let missing =
                rule.names.iter().flatten().filter(|name| nodes.iter().all(|it| it.name != *name));
            found.extend(
                missing.map(|name| format!("{path} names the node {name}, which does not exist")),
            );
            let selected: Vec<_> =
                nodes.iter().filter(|it| rule.selects(it.name, it.labels)).collect();
            if selected.is_empty() && found.len() == before {
                found.push(format!("{path} selects no node"));
            }
            found.extend(of_cards(&path, &rule.cards, &selected));
        }
        found
    }

    /// Turns one vendor's devices, as their driver reports them, into what the node offers.
    /// Returns why, if some cannot be offered as the settings ask.
    ///
    /// It never makes a device unhealthy, which would keep the pods that have it from restarting.
    pub fn apply(&self, devices: &mut [&mut Device], host_memory: Mib) -> Option<Problem> {
        let has_slots = |card: &Device| {
            !matches!(self.last(card, |rule| rule.mode), Some(Use::Host | Use::Dra))
        };
        let cards = devices.iter().filter(|it| !it.is_instance() && has_slots(it)).map(|card| {
            let instances = devices.iter().filter(|it| it.parent() == Some(&card.id));
            (card.mode == Mode::Mig).then(|| instances.filter_map(|it| it.profile()).collect())
        });
        let flaw = single_flaw(cards).filter(|_| self.mig_strategy == MigStrategy::Single);
        let mut complaint = flaw.map(|flaw| {
            Problem::new(
                format!("no MIG instance is offered, as migStrategy is single but {flaw}"),
                "set it to mixed",
            )
        });
        for device in devices {
            self.measure(device, host_memory);
            self.apply_to(device);
            let has_no_size = device.memory == Mib(0) && device.slots + device.claims > 0;
            if has_no_size {
                let card = format!("{} card {}", device.vendor, device.index.0);
                let cause = format!("{card} is not offered, as it reports no memory size");
                complaint.get_or_insert(Problem::new(cause, "give it a memoryMiB"));
            }
            if has_no_size || flaw.is_some() && device.is_instance() && device.mode != Mode::Dra {
                let why = match has_no_size {
                    true => "it reports no memory size",
                    false => "migStrategy is single, and the node's instances are not all alike",
                };
                device.unoffered = (device.mode != Mode::Host).then(|| why.to_owned());
                (device.mode, device.slots, device.claims) = (Mode::Host, 0, 0);
            }
        }
        complaint
    }

    /// `Mig` or `Auto`, for a card that a rule hands to Aliquot to cut.
    pub fn cutting(&self, card: &Device) -> Option<Mode> {
        match self.last(card, |rule| rule.mode)? {
            _ if card.vendor != Vendor::Nvidia || card.is_instance() => None,
            Use::Mig => Some(Mode::Mig),
            Use::Auto => Some(Mode::Auto),
            Use::Shared | Use::Whole | Use::Host | Use::Dra => None,
        }
    }

    pub fn compute_partition(&self, device: &Device) -> Option<ComputePartition> {
        self.last(device, |rule| rule.compute_partition).filter(|_| device.vendor == Vendor::Amd)
    }

    /// What the last rule for `device` that sets this key says.
    fn last<T>(&self, device: &Device, key: impl Fn(&CardRule) -> Option<T>) -> Option<T> {
        self.cards.iter().rev().filter(|rule| rule.matches(device)).find_map(key)
    }

    /// An NVIDIA card that reports no size uses the host's memory. What a program takes of that
    /// is not all seen by the driver, so the card is shared only if a rule gives it a size.
    fn measure(&self, device: &mut Device, host_memory: Mib) {
        match self.last(device, |rule| rule.memory) {
            _ if !device.memory.is_zero() => {}
            Some(size) => device.memory = Mib(size.get()),
            None if device.vendor == Vendor::Nvidia && device.mode == Mode::Shared => {
                (device.memory, device.mode) = (host_memory, Mode::Whole);
            }
            None => {}
        }
    }

    pub(super) fn apply_to(&self, device: &mut Device) {
        let wanted = self.last(device, |rule| rule.mode).unwrap_or(Use::Shared);
        let slots =
            self.last(device, |rule| rule.slots).map_or(DEFAULT_SLOTS, |it| it.get().into());
        let is_instance = device.is_instance();
        device.offered_by_profile = device.profile().is_some()
            && match device.vendor {
                Vendor::Nvidia => self.mig_strategy == MigStrategy::Mixed,
                Vendor::Amd => self.amd_strategy == AmdStrategy::Mixed,
            };
        device.claims = match (device.mode, wanted) {
            (Mode::Shared, Use::Dra) => slots,
            (Mode::Whole, Use::Dra) => 1,
            _ => 0,
        };
        (device.mode, device.slots) = match (device.mode, wanted) {
            (Mode::Mig, _) => (Mode::Mig, 0),
            (_, Use::Dra) => (Mode::Dra, 0),
            (_, Use::Host) => (Mode::Host, 0),
            _ if is_instance && self.mig_strategy == MigStrategy::None => {
                device.unoffered = Some("migStrategy is none".to_owned());
                (Mode::Host, 0)
            }
            (Mode::Shared, Use::Shared | Use::Mig | Use::Auto) if !device.offered_by_profile => {
                (Mode::Shared, slots)
            }
            _ => (Mode::Whole, 1),
        };
        device.takes_shares = (is_instance || self.cutting(device).is_some())
            && self.last(device, |rule| rule.instances_take_shares) == Some(true);
        let overcommit = self.last(device, |rule| rule.memory_overcommit);
        device.overcommitted =
            overcommit.filter(|_| device.mode == Mode::Shared).and_then(|it| it.of(device.memory));
        device.reserve = self.last(device, |rule| rule.reserve).unwrap_or(DEFAULT_RESERVE);
    }
}

impl CardRule {
    /// A rule for a card covers its MIG instances and partitions.
    fn matches(&self, device: &Device) -> bool {
        let names_it = |ids: &Vec<DeviceId>| ids.iter().any(|id| device.answers_to(id));
        self.vendor.is_none_or(|vendor| vendor == device.vendor)
            && self.indexes.as_ref().is_none_or(|indexes| indexes.contains(&device.index))
            && self.ids.as_ref().is_none_or(names_it)
    }
}

#[cfg(test)]
mod tests {
    use crate::fixtures::cards;
    use serde_json::{Value, json};

    use super::*;

    /// Cards 0, 1 and 3, and card 2 cut into one instance. Each as `mode slots resource`, then any complaint.
    fn offered(settings: Value, node: &str) -> Vec<String> {
        let mut devices = cards(&[100; 5]).devices;
        devices[2].mode = Mode::Mig;
        devices[4] = Device {
            index: Index(2),
            mode: Mode::Whole,
            part: crate::Part::Instance {
                card: devices[2].id.clone(),
                profile: crate::fixtures::mig("1g.5gb"),
            },
            ..devices[4].clone()
        };
        let labels = [("pool".to_owned(), node.to_owned())].into();
        let settings =
            serde_json::from_value::<Settings>(settings).unwrap().for_node(node, &labels);
        let complaint = settings.apply(&mut devices.iter_mut().collect::<Vec<_>>(), Mib(0));
        let spell = |it: &Device| {
            let name = it.offered_profile().map_or("gpu".to_owned(), |it| format!("mig-{it}"));
            format!("{} {} {name}", it.mode, it.slots)
        };
        devices.iter().map(spell).chain(complaint.map(|it| it.to_string())).collect()
    }

    #[test]
    fn each_card_has_its_own_mode_and_a_later_rule_wins() {
        let settings = json!({"cards": [{"slots": 4}, {"vendor": "amd", "mode": "host"}], "nodes": [
            {"names": ["ash"], "cards": [{"indexes": [1, 3], "mode": "whole"}]},
            {"selector": {"pool": "ash"}, "cards": [{"ids": ["3"], "mode": "host"}]},
            {"names": ["birch"], "cards": [{"ids": ["2"], "mode": "host"}]},
        ]});
        let ash = ["shared 4 gpu", "whole 1 gpu", "MIG 0 gpu", "host 0 gpu", "whole 1 mig-1g.5gb"];
        assert_eq!(offered(settings.clone(), "ash"), ash);
        assert_eq!(offered(settings, "birch")[3..], ["shared 4 gpu", "host 0 mig-1g.5gb"]);
    }

    #[test]
    fn no_strategy_offers_what_cannot_be_used_or_takes_away_the_whole_cards() {
        assert_eq!(
            offered(json!({"migStrategy": "none"}), "ash")[2..],
            ["MIG 0 gpu", "shared 10 gpu", "host 0 gpu"]
        );
        let single = offered(json!({"migStrategy": "single"}), "ash");
        assert_eq!(single[0], "shared 10 gpu");
        assert_eq!(single[4], "host 0 gpu");
        assert!(single[5].contains("only some cards have MIG on"), "{single:?}");
        let others_kept =
            json!({"migStrategy": "single", "cards": [{"indexes": [0, 1, 3], "mode": "host"}]});
        assert_eq!(offered(others_kept, "ash")[4..], ["whole 1 gpu"]);
    }

    #[test]
    fn a_card_in_dra_mode_has_no_slots_and_its_instances_need_no_strategy() {
        for strategy in ["none", "single"] {
            let settings =
                json!({"migStrategy": strategy, "cards": [{"indexes": [1, 2], "mode": "dra"}]});
            let all = ["shared 10 gpu", "dra 0 gpu", "MIG 0 gpu", "shared 10 gpu", "dra 0 gpu"];
            assert_eq!(offered(settings, "ash"), all);
        }
    }

    #[test]
    fn overcommit_is_off_unless_it_is_set_and_is_for_shared_cards() {
        let bookable = |rule: Value| {
            let mut device = cards(&[24000]).devices.remove(0);
            serde_json::from_value::<Settings>(json!({"cards": [rule]}))
                .ok()?
                .apply(&mut [&mut device], Mib(0));
            Some(device.bookable().0)
        };
        assert_eq!(bookable(json!({})), Some(24000));
        assert_eq!(bookable(json!({"memoryOvercommit": 2})), Some(48000));
        assert_eq!(bookable(json!({"memoryOvercommit": 1.15})), Some(27600));
        assert_eq!(bookable(json!({"memoryOvercommit": 2, "mode": "whole"})), Some(24000));
        assert_eq!(bookable(json!({"memoryOvercommit": 0.5})), None);
    }

    #[test]
    fn a_card_that_reports_no_size_goes_whole_unless_a_rule_gives_it_one() {
        let size = |settings: Value, reported, host| {
            let mut device = cards(&[reported]).devices.remove(0);
            let settings = serde_json::from_value::<Settings>(settings).unwrap();
            settings.apply(&mut [&mut device], Mib(host));
            (device.memory.0, device.slots)
        };
        let sized = json!({"cards": [{"memoryMiB": 500}]});
        assert_eq!([size(sized.clone(), 0, 900), size(sized, 100, 900)], [(500, 10), (100, 10)]);
        assert_eq!([size(json!({}), 0, 900), size(json!({}), 0, 0)], [(900, 1), (0, 0)]);
    }

    #[test]
    fn a_rule_that_names_nothing_is_found() {
        let settings = json!({"cards": [{"ids": ["0", "GPU-gone"]}, {"mode": "mig", "computePartition": "cpx"}], "nodes": [
            {"names": ["ash", "ahs"], "cards": [{"indexes": [1, 2]}]},
            {"selector": {"pool": "none"}},
        ]});
        let (labels, devices) = (BTreeMap::new(), cards(&[100; 2]).devices);
        let ash = KnownNode { name: "ash", labels: &labels, devices };
        assert_eq!(
            serde_json::from_value::<Settings>(settings).unwrap().idle_rules(&[ash]),
            [
                "gpus.cards[0] names the card GPU-gone, which none of its nodes has",
                "gpus.cards[1] sets computePartition, and matches no AMD card",
                "gpus.nodes[0] names the node ahs, which does not exist",
                "gpus.nodes[0].cards[0] names the card 2, which none of its nodes has",
                "gpus.nodes[1] selects no node",
            ]
        );
    }
}
