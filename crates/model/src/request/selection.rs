//! Which cards a pod will take, by product, id and index. Every list applies, allow or deny.

use std::cmp::Ordering;
use std::sync::Arc;

use crate::{Device, DeviceId, Index, Vendor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trait {
    Product,
    Id,
    Index,
}

/// A claim's expression.
pub trait Selector: Send + Sync {
    fn text(&self) -> &str;
    /// The most particular thing that it reads. `Index` stands for a card's place in its node.
    fn reads(&self) -> Trait;
    fn selects(&self, device: &Device) -> bool;
}

impl std::fmt::Debug for dyn Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.text().fmt(f)
    }
}

impl PartialEq for dyn Selector {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

impl Eq for dyn Selector {}

impl PartialOrd for dyn Selector {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for dyn Selector {
    fn cmp(&self, other: &Self) -> Ordering {
        self.text().cmp(other.text())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Item {
    Product(String),
    Id(DeviceId),
    Index(Index),
    Selected(Arc<dyn Selector>),
}

/// One annotation's list, or one selector.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct List {
    pub annotation: &'static str,
    vendor: Vendor,
    allows: bool,
    items: Vec<Item>,
}

/// The annotations of each allow list and its deny list.
pub const LISTS: [([&str; 2], Vendor, Trait); 7] = [
    (["nvidia.com/use-gputype", "nvidia.com/nouse-gputype"], Vendor::Nvidia, Trait::Product),
    (["nvidia.com/use-gpuuuid", "nvidia.com/nouse-gpuuuid"], Vendor::Nvidia, Trait::Id),
    (["nvidia.com/use-gpuindexes", "nvidia.com/nouse-gpuindexes"], Vendor::Nvidia, Trait::Index),
    (["volcano.sh/vgpu-use-gpuuuid", "volcano.sh/vgpu-nouse-gpuuuid"], Vendor::Nvidia, Trait::Id),
    (["amd.com/use-gputype", "amd.com/nouse-gputype"], Vendor::Amd, Trait::Product),
    (["amd.com/use-gpu-uuid", "amd.com/nouse-gpu-uuid"], Vendor::Amd, Trait::Id),
    (["amd.com/use-gpuindexes", "amd.com/nouse-gpuindexes"], Vendor::Amd, Trait::Index),
];

/// The items of a comma list, trimmed, with the empty ones skipped.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

impl List {
    /// `None` if the annotation is not a list, or is blank. An error gives the remedy.
    pub fn parse(key: &str, text: &str) -> Result<Option<Self>, String> {
        let found = LISTS.iter().find_map(|(keys, vendor, by)| {
            Some((keys.iter().find(|it| **it == key)?, key == keys[0], *vendor, *by))
        });
        let Some((annotation, allows, vendor, by)) = found else { return Ok(None) };
        let items = items(text).map(|item| Item::parse(by, item)).collect::<Result<Vec<_>, _>>()?;
        Ok((!items.is_empty()).then_some(Self { annotation, vendor, allows, items }))
    }

    pub fn of_selector(vendor: Vendor, selector: Arc<dyn Selector>) -> Self {
        let items = vec![Item::Selected(selector)];
        Self { annotation: "the claim's selector", vendor, allows: true, items }
    }

    pub fn rules_out(&self, device: &Device) -> bool {
        device.vendor == self.vendor && self.items.iter().any(|it| it.names(device)) != self.allows
    }

    pub fn names_products(&self) -> bool {
        self.items.first().map(Item::reads) == Some(Trait::Product)
    }

    /// Whether two nodes that are built alike can get different answers.
    pub fn names_ids(&self) -> bool {
        self.items.first().map(Item::reads) == Some(Trait::Id)
    }
}

impl Item {
    /// What no name has would match nothing, and so a deny list would fail in silence.
    fn parse(by: Trait, text: &str) -> Result<Self, String> {
        let has_only =
            |others: &str| text.chars().all(|it| it.is_ascii_alphanumeric() || others.contains(it));
        let (item, what, example) = match by {
            Trait::Product => {
                let item = has_only(" -_./()+:®™").then(|| Self::Product(text.to_owned()));
                (item, "part of a product's name", "A100,H100")
            }
            Trait::Id => {
                let item = has_only("-_.:/").then(|| Self::Id(DeviceId(text.to_owned())));
                (item, "a card's id", "GPU-5d1c…,GPU-c47e…")
            }
            Trait::Index => {
                let index = text.parse().ok().filter(|_| has_only(""));
                (index.map(|index| Self::Index(Index(index))), "a card's index", "0,1")
            }
        };
        item.ok_or_else(|| format!("{text:?} is not {what}; write a list as in \"{example}\""))
    }

    fn reads(&self) -> Trait {
        match self {
            Self::Product(_) => Trait::Product,
            Self::Id(_) => Trait::Id,
            Self::Index(_) => Trait::Index,
            Self::Selected(selector) => selector.reads(),
        }
    }

    fn names(&self, device: &Device) -> bool {
        match self {
            Self::Selected(selector) => selector.selects(device),
            Self::Product(part) => {
                // HAMi and Volcano put this before the driver's name, and users copied it.
                let bare = part.strip_prefix("NVIDIA-").filter(|_| device.vendor == Vendor::Nvidia);
                is_part_of(part, &device.product)
                    || bare.is_some_and(|part| is_part_of(part, &device.product))
                    || part.eq_ignore_ascii_case(device.vendor.name())
            }
            Self::Id(id) => device.answers_to(id),
            Self::Index(index) => device.index == *index,
        }
    }
}

/// In any letter case, and never half a number. Node labels write a space as `-`.
fn is_part_of(part: &str, name: &str) -> bool {
    let (part, name) = (part.as_bytes(), name.as_bytes());
    let plain = |byte: &u8| if *byte == b' ' { b'-' } else { byte.to_ascii_lowercase() };
    let splits_a_number = |at: usize| {
        at > 0 && name[at - 1].is_ascii_digit() && name.get(at).is_some_and(u8::is_ascii_digit)
    };
    name.windows(part.len().max(1)).enumerate().any(|(at, window)| {
        window.iter().map(plain).eq(part.iter().map(plain))
            && !splits_a_number(at)
            && !splits_a_number(at + part.len())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::cards;

    #[test]
    fn a_product_matches_in_any_case_and_never_by_half_a_number() {
        let cases = [
            ("A10", "NVIDIA A10", true),
            ("a10", "NVIDIA A10G", true),
            ("A10", "NVIDIA A100-SXM4-40GB", false),
            ("A10", "NVIDIA A100 A10", true),
            ("L4", "NVIDIA L40S", false),
            ("0GB", "NVIDIA A100-SXM4-40GB", false),
            ("40GB", "NVIDIA A100-SXM4-40GB", true),
            ("V100", "Tesla V100S-PCIE-32GB", true),
            ("pcie", "NVIDIA H100 PCIe", true),
            ("Tesla-T4", "Tesla T4", true),
            ("NVIDIA-Tesla T4", "Tesla T4", true),
            ("NVIDIA-NVIDIA A10", "NVIDIA A10", true),
            ("NVIDIA-A10", "NVIDIA A100", false),
            ("nvidia", "Tesla T4", true),
            ("T4", "", false),
        ];
        for (item, product, matches) in cases {
            let card = Device { product: product.into(), ..cards(&[1]).devices.remove(0) };
            let verdict = |key| List::parse(key, item).unwrap().unwrap().rules_out(&card);
            let verdicts = [verdict("nvidia.com/use-gputype"), verdict("nvidia.com/nouse-gputype")];
            assert_eq!(verdicts, [!matches, matches], "{item} in {product}");
            assert!(!verdict("amd.com/use-gputype"), "a list is for one vendor");
        }
    }

    #[test]
    fn a_list_is_trimmed_and_a_blank_one_is_no_rule() {
        let list = |text| List::parse("nvidia.com/nouse-gpuindexes", text);
        assert_eq!(list(" 0 ,,\n1, "), list("0,1"));
        assert_eq!([list(""), list(" , ")], [Ok(None), Ok(None)]);
    }

    #[test]
    fn a_list_that_could_never_match_is_refused() {
        let cases = [
            (
                "gpuindexes",
                &["0-3", "0 1", "0;1", "-1", "+1", "one", "1.0", "4294967296", "[0]"][..],
            ),
            ("gpuuuid", &["GPU-a GPU-b", "GPU-a;GPU-b", "\"GPU-a\"", "GPU-a\nGPU-b"]),
            ("gputype", &["A100;H100", "A100，H100", "['A100']", "A100|H100", "A100\nH100", "A*"]),
        ];
        for (by, texts) in cases {
            for text in texts {
                assert!(List::parse(&format!("nvidia.com/nouse-{by}"), text).is_err(), "{text}");
            }
        }
    }
}
