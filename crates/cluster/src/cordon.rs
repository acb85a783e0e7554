//! The cards that an operator keeps new pods from. Those that they have run on.

use std::collections::BTreeMap;

use aliquot_model::hardware::siblings;
use aliquot_model::request::selection;
use aliquot_model::{Device, DeviceId, Inventory};
use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// A Node's annotation, with a list of ids.
pub const OURS: &str = "aliquot.dev/cordon";
const HAMIS: &str = "hami.io/device-cordon";

/// Another, with a JSON object from ids to text.
const REASONS: &str = "aliquot.dev/cordon-reasons";

/// `None` removes the annotation.
pub type Edits = BTreeMap<&'static str, Option<String>>;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadCard {
    #[error("it has no card {0:?}; give a name or an id from `aliquot top -o wide`")]
    Unknown(String),
    #[error("cards of both vendors have that index; write one of {0}")]
    Ambiguous(String),
    #[error("it is part of {0}, which is cordoned as a whole; uncordon that")]
    Part(DeviceId),
}

fn listed(node: &ObjectMeta, key: &str) -> Vec<DeviceId> {
    let list = node.annotations.as_ref().and_then(|all| all.get(key));
    list.into_iter().flat_map(|it| selection::items(it)).map(|id| DeviceId(id.into())).collect()
}

pub fn holds(node: &ObjectMeta, device: &Device) -> bool {
    [OURS, HAMIS].iter().flat_map(|key| listed(node, key)).any(|id| device.answers_to(&id))
}

fn reasons(node: &ObjectMeta) -> BTreeMap<DeviceId, String> {
    let text = node.annotations.as_ref().and_then(|all| all.get(REASONS));
    text.and_then(|it| serde_json::from_str(it).ok()).unwrap_or_default()
}

pub fn reason(node: &ObjectMeta, device: &Device) -> Option<String> {
    let own = reasons(node).into_iter().find(|(id, _)| device.answers_to(id));
    own.filter(|_| holds(node, device)).map(|(_, reason)| reason)
}

fn edit_reasons(node: &ObjectMeta, meant: &[&Device], reason: Option<&str>) -> Edits {
    let mut all = reasons(node);
    all.retain(|id, _| meant.iter().all(|it| it.id != *id));
    all.extend(
        reason
            .iter()
            .flat_map(|reason| meant.iter().map(|it| (it.id.clone(), (*reason).to_owned()))),
    );
    let text = (!all.is_empty()).then(|| serde_json::json!(all).to_string());
    (all != reasons(node)).then_some((REASONS, text)).into_iter().collect()
}

/// The devices that a name, an index or an id stands for, a card's parts among them.
pub fn named<'a>(inventory: &'a Inventory, card: &str) -> Result<Vec<&'a Device>, BadCard> {
    let id = DeviceId(card.to_owned());
    let of_card = |it: &Device| format!("{}:{}", it.vendor.name().to_lowercase(), it.index.0);
    let is_meant = |it: &&Device| {
        card.parse() == Ok(it.index.0)
            || it.answers_to(&id)
            || [of_card(it), siblings::name(it, inventory.devices.iter())]
                .contains(&card.to_lowercase())
    };
    let meant: Vec<_> = inventory.devices.iter().filter(is_meant).collect();
    let first = meant.first().ok_or_else(|| BadCard::Unknown(id.0.clone()))?;
    if meant.iter().any(|it| it.vendor != first.vendor) {
        return Err(BadCard::Ambiguous(meant.into_iter().map(of_card).unique().join(", ")));
    }
    Ok(meant)
}

fn edit(node: &ObjectMeta, key: &'static str, change: impl Fn(&mut Vec<DeviceId>)) -> Edits {
    let (before, mut after) = (listed(node, key), listed(node, key));
    change(&mut after);
    let text = after.iter().map(|id| &*id.0).collect::<Vec<_>>().join(",");
    (before != after).then(|| (key, Some(text).filter(|it| !it.is_empty()))).into_iter().collect()
}

/// An index can change at a reboot, so ids are what is written. With no reason, an earlier one stays.
pub fn add(
    node: &ObjectMeta,
    inventory: &Inventory,
    card: &str,
    reason: Option<&str>,
) -> Result<Edits, BadCard> {
    let meant = named(inventory, card)?;
    let mut edits = edit(node, OURS, |ids| {
        for device in &meant {
            if !ids.iter().any(|id| device.answers_to(id)) {
                ids.push(device.id.clone());
            }
        }
    });
    edits.extend(reason.iter().flat_map(|_| edit_reasons(node, &meant, reason)));
    Ok(edits)
}

pub fn lift(node: &ObjectMeta, inventory: &Inventory, card: &str) -> Result<Edits, BadCard> {
    let all: Vec<_> = [OURS, HAMIS].iter().flat_map(|key| listed(node, key)).collect();
    // A card that has left the node can still be listed.
    let is_listed = all.iter().any(|id| id.0 == card);
    let meant =
        named(inventory, card).or_else(|it| if is_listed { Ok(Vec::new()) } else { Err(it) })?;
    let covers_meant = |id: &DeviceId| meant.iter().any(|it| it.answers_to(id));
    let covers_more =
        |id| inventory.devices.iter().any(|it| it.answers_to(id) && !meant.contains(&it));
    if let Some(whole) = all.iter().find(|id| covers_meant(id) && covers_more(id)) {
        return Err(BadCard::Part(whole.clone()));
    }
    let without = |key| edit(node, key, |ids| ids.retain(|id| id.0 != card && !covers_meant(id)));
    Ok([OURS, HAMIS]
        .into_iter()
        .flat_map(without)
        .chain(edit_reasons(node, &meant, None))
        .collect())
}

#[cfg(test)]
mod tests {
    use aliquot_model::Index;
    use aliquot_model::Mib;
    use aliquot_model::Minor;
    use aliquot_model::Part;
    use aliquot_model::Vendor;

    use super::*;

    #[test]
    fn a_card_is_named_by_its_index_or_id_and_takes_its_instances_with_it() {
        let device = |id: &str, vendor, index, parent: Option<&str>| Device {
            part: parent.map_or(Part::Whole, |it| Part::Instance {
                card: DeviceId(it.into()),
                profile: aliquot_model::fixtures::mig("1g.5gb"),
            }),
            ..Device::new(DeviceId(id.into()), vendor, Index(index), Minor(9), "".into(), Mib(9))
        };
        let devices = vec![
            device("a", Vendor::Nvidia, 0, None),
            device("b", Vendor::Nvidia, 1, None),
            device("b1", Vendor::Nvidia, 1, Some("b")),
            device("c", Vendor::Amd, 0, None),
        ];
        let inventory = Inventory { devices };
        let node = |key: &str, ids: &str| ObjectMeta {
            annotations: Some([(key.into(), ids.into())].into()),
            ..ObjectMeta::default()
        };
        let edits = |key, ids: Option<&str>| Ok(Edits::from([(key, ids.map(String::from))]));
        let with_reason = add(&node(OURS, "c"), &inventory, "AMD:0", Some("its \"fan\""));
        assert_eq!(with_reason, edits(REASONS, Some(r#"{"c":"its \"fan\""}"#)));
        assert_eq!(lift(&node(REASONS, r#"{"c":"fan"}"#), &inventory, "c"), edits(REASONS, None));
        let add = |node: &_, inventory, card| add(node, inventory, card, None);
        assert_eq!(add(&node(OURS, ""), &inventory, "nvidia:1.0"), edits(OURS, Some("b1")));
        assert_eq!(add(&node(OURS, "a"), &inventory, "1"), edits(OURS, Some("a,b")));
        assert_eq!(add(&node(OURS, "b"), &inventory, "b1"), Ok(Edits::new()));
        assert_eq!(
            add(&node(OURS, ""), &inventory, "0"),
            Err(BadCard::Ambiguous("nvidia:0, amd:0".into()))
        );
        assert_eq!(add(&node(OURS, ""), &inventory, "7"), Err(BadCard::Unknown("7".into())));
        assert_eq!(lift(&node(HAMIS, "b1, a"), &inventory, "1"), edits(HAMIS, Some("a")));
        assert_eq!(lift(&node(OURS, "gone"), &inventory, "gone"), edits(OURS, None));
        assert_eq!(
            lift(&node(OURS, "b"), &inventory, "b1"),
            Err(BadCard::Part(DeviceId("b".into())))
        );
        assert!(holds(&node(OURS, "b"), &inventory.devices[2]));
    }
}
