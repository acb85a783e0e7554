//! The `Fleet` shorthand for nodes that do not exist yet.

use std::collections::{BTreeMap, BTreeSet};

use aliquot_cluster::node_selection::HOSTNAME;
use aliquot_model::config::settings::Overcommit;
use aliquot_model::hardware::foreign::DEFAULT_RESERVE;
use aliquot_model::hardware::mig_products::{EXAMPLES, Product};
use aliquot_model::{Device, DeviceId, Index, Inventory, Mib, Minor, Mode, Record, Vendor};
use k8s_openapi::api::core::v1::Taint;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::Deserialize;
use serde_json::Value;

use crate::limits::{MAX_CARDS, MAX_NODES};
use crate::node_filters::{PlannedNode, amount, amounts};
use crate::yaml::{FileError, Flaw, Source, typed};

#[derive(Deserialize)]
pub struct Fleet {
    nodes: Vec<NodeEntry>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Price(f64);

impl TryFrom<f64> for Price {
    type Error = &'static str;

    fn try_from(price: f64) -> Result<Self, Self::Error> {
        let is_sane = (1e-6..=1e8).contains(&price);
        is_sane.then_some(Self(price)).ok_or("a price is from 0.000001 to 100000000")
    }
}

impl From<Price> for f64 {
    fn from(Price(price): Price) -> Self {
        price
    }
}

impl Price {
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "its range is checked"
    )]
    pub fn millionths(self) -> u64 {
        (self.0 * 1e6).round() as u64
    }
}

/// A kind of node that could be added.
pub struct Offer {
    pub name: String,
    pub price: Option<Price>,
    pub most: Option<usize>,
    model: PlannedNode,
}

impl Offer {
    pub fn node_name(&self, number: usize) -> String {
        format!("new-{}-{number}", self.name)
    }

    pub fn node(&self, number: usize) -> PlannedNode {
        let mut node = PlannedNode { name: self.node_name(number), ..self.model.clone() };
        node.labels.insert(HOSTNAME.to_owned(), node.name.clone());
        for (at, device) in node.inventory.iter_mut().flat_map(|it| &mut it.devices).enumerate() {
            device.id = made_up_id(&node.name, at);
        }
        node
    }
}

/// The entries of a file's Fleets.
pub fn offers(file: &str, bytes: &[u8]) -> Result<Vec<Offer>, FileError> {
    let mut all = Vec::new();
    Source::new(file, bytes).for_each(|document| {
        for (at, entry) in Fleet::read(&document)?.nodes.into_iter().enumerate() {
            let model =
                entry.host(entry.name.clone()).map_err(|it| it.inside(&format!("nodes/{at}")))?;
            all.push(Offer { name: entry.name, price: entry.price, most: entry.count, model });
        }
        Ok(())
    })?;
    Ok(all)
}

fn made_up_id(node: &str, position: usize) -> DeviceId {
    DeviceId(format!("GPU-{node}-{position}"))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeEntry {
    price: Option<Price>,
    resources: Option<BTreeMap<String, Quantity>>,
    taints: Option<Vec<Taint>>,
    name: String,
    count: Option<usize>,
    cpu: Option<Quantity>,
    memory: Option<Quantity>,
    labels: Option<BTreeMap<String, String>>,
    gpus: Option<Vec<GpuEntry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct GpuEntry {
    product: String,
    memory: Option<Quantity>,
    #[serde(default)]
    mode: Use,
    count: Option<u32>,
    vendor: Option<Vendor>,
    uuid: Option<String>,
    index: Option<u32>,
    minor: Option<u32>,
    numa: Option<u32>,
    slots: Option<std::num::NonZeroU8>,
    memory_overcommit: Option<Overcommit>,
    foreign_memory: Option<Quantity>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Use {
    #[default]
    Shared,
    Mig,
    Auto,
}

impl Fleet {
    pub fn read(object: &Value) -> Result<Self, Flaw> {
        if object["apiVersion"] != "aliquot.dev/v1" || object["kind"] != "Fleet" {
            return Err(Flaw::new("kind", "write `apiVersion: aliquot.dev/v1` and `kind: Fleet`"));
        }
        typed(object, &mut BTreeSet::new())
    }

    /// Adds its cards to `card_count`.
    pub fn nodes(&self, card_count: &mut usize) -> Result<Vec<(String, PlannedNode)>, Flaw> {
        let mut nodes = Vec::new();
        for (at, entry) in self.nodes.iter().enumerate() {
            let path = format!("nodes/{at}");
            if entry.count.unwrap_or(1) > MAX_NODES - nodes.len() {
                return Err(crate::limits::too_many_nodes().inside(&path));
            }
            let cards = entry.gpus.iter().flatten().map(|it| it.count.unwrap_or(1) as usize);
            // More than a node can have is refused with its own remedy.
            *card_count +=
                cards.sum::<usize>().min(Inventory::MAX_DEVICES) * entry.count.unwrap_or(1);
            if *card_count > MAX_CARDS {
                return Err(Flaw::new(
                    &path,
                    format!("plan takes at most {MAX_CARDS} cards; split the fleet"),
                ));
            }
            let names = match entry.count {
                None => vec![entry.name.clone()],
                Some(count) => {
                    (0..count).map(|number| format!("{}-{number}", entry.name)).collect()
                }
            };
            for name in names {
                nodes.push((path.clone(), entry.host(name).map_err(|flaw| flaw.inside(&path))?));
            }
        }
        Ok(nodes)
    }
}

impl NodeEntry {
    fn host(&self, name: String) -> Result<PlannedNode, Flaw> {
        let mut inventory = Inventory::default();
        for (at, entry) in self.gpus.iter().flatten().enumerate() {
            entry
                .add_to(&mut inventory, &name)
                .map_err(|flaw| flaw.inside(&format!("gpus/{at}")))?;
        }
        if let Some(cause) = inventory.flaw() {
            return Err(Flaw::new("gpus", cause));
        }
        // What is left out is not a constraint.
        let size = |key, given: &Option<Quantity>| {
            given.as_ref().map_or(Ok(u128::MAX), |it| Ok(amount(key, it)?.thousandths()))
        };
        let mut free = amounts(self.resources.as_ref(), "resources")?;
        for (key, given) in [("cpu", &self.cpu), ("memory", &self.memory)] {
            let size = size(key, given)?;
            free.entry(key.to_owned()).or_insert(size);
        }
        let mut labels = aliquot_labeller::labels::presumed::labels(&inventory);
        labels.extend(
            [(HOSTNAME, name.as_str()), ("kubernetes.io/os", "linux")]
                .map(|(key, it)| (key.into(), it.into())),
        );
        labels.extend(self.labels.clone().unwrap_or_default());
        let taints = self.taints.clone().unwrap_or_default();
        Ok(PlannedNode { labels, taints, ..PlannedNode::new(name, free, Ok(inventory)) })
    }
}

impl GpuEntry {
    fn add_to(&self, inventory: &mut Inventory, node: &str) -> Result<(), Flaw> {
        let (count, vendor) = (self.count.unwrap_or(1), self.vendor.unwrap_or(Vendor::Nvidia));
        if count as usize > Inventory::MAX_DEVICES - inventory.devices.len() {
            return Err(Flaw::new(
                "count",
                format!("a node can have at most {} cards", Inventory::MAX_DEVICES),
            ));
        }
        if count > 1 && self.uuid.is_some() {
            return Err(Flaw::new(
                "uuid",
                "it names one card; leave it out, or give each card an entry",
            ));
        }
        let product = self.product_to_cut(vendor)?;
        let memory = match (&self.memory, product) {
            (Some(memory), Some(product))
                if mebibytes("memory", memory)?.0.abs_diff(product.memory.0)
                    > product.memory.0 / 10 =>
            {
                let cause = format!(
                    "{} has {}; leave it out, or name the product of that size",
                    self.product, product.memory
                );
                return Err(Flaw::new("memory", cause));
            }
            (Some(memory), _) => mebibytes("memory", memory)?,
            (None, Some(product)) => product.memory,
            (None, None) => return Err(Flaw::new("", "missing field `memory`")),
        };
        let foreign =
            self.foreign_memory.as_ref().map(|it| mebibytes("foreignMemory", it)).transpose()?;
        let next = inventory.of(vendor).map(|device| device.index.0.saturating_add(1)).max();
        for offset in 0..count {
            let index = Index(self.index.or(next).unwrap_or(0).saturating_add(offset));
            if inventory.of(vendor).any(|device| device.index == index) {
                return Err(Flaw::new("index", format!("two cards have the index {}", index.0)));
            }
            let id = self
                .uuid
                .clone()
                .map_or_else(|| made_up_id(node, inventory.devices.len()), DeviceId);
            let minor = Minor(self.minor.map_or(index.0, |first| first.saturating_add(offset)));
            let card = Device::new(id, vendor, index, minor, self.product.clone(), memory);
            let mut card = Device {
                overcommitted: self.memory_overcommit.and_then(|factor| factor.of(memory)),
                foreign: foreign.unwrap_or_default(),
                reserve: DEFAULT_RESERVE,
                numa: self.numa,
                slots: self.slots.map_or(card.slots, |it| it.get().into()),
                ..card
            };
            if let Some(product) = product {
                let mode = if self.mode == Use::Auto { Mode::Auto } else { Mode::Mig };
                card.cut_on_demand(mode, product.slicing());
            }
            inventory.devices.push(card);
        }
        Ok(())
    }

    fn product_to_cut(&self, vendor: Vendor) -> Result<Option<&'static Product>, Flaw> {
        match (self.mode, Product::named(&self.product)) {
            (Use::Shared, _) => Ok(None),
            _ if vendor != Vendor::Nvidia => {
                Err(Flaw::new("mode", "only NVIDIA's cards have MIG; leave it out"))
            }
            (Use::Auto, Some(Product { needs_reset: true, .. })) => Err(Flaw::new(
                "mode",
                format!(
                    "{} changes its MIG mode only with a reset; write mig or shared",
                    self.product
                ),
            )),
            (_, Some(product)) => Ok(Some(product)),
            (_, None) => Err(Flaw::new(
                "product",
                format!(
                    "the MIG profiles of {:?} are not known; name it as nvidia-smi does, as in {}",
                    self.product,
                    EXAMPLES.join(", ")
                ),
            )),
        }
    }
}

fn mebibytes(key: &str, quantity: &Quantity) -> Result<Mib, Flaw> {
    let memory = amount(key, quantity)?.mebibytes();
    if memory.is_zero() {
        let cause = format!("{} is less than 1Mi; give a unit, as in 24000Mi or 80Gi", quantity.0);
        return Err(Flaw::new(key, cause));
    }
    Ok(memory)
}
