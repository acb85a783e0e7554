//! What each GPU quota guarantees and allows, and how much of that is used.

use aliquot_model::{Dimension, Meter, Vendor};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

use super::store::SchedulerState;

/// One thing that one ResourceQuota counts. Its JSON is a contract with users' programs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuotaView {
    pub namespace: String,
    pub name: String,
    pub vendor: Vendor,
    /// `memoryMiB`, `computePercent`, `gpus`, or the name of a profile.
    pub unit: String,
    pub guaranteed: Option<u128>,
    pub limit: Option<u128>,
    pub used: u128,
    /// `None` with no guarantee.
    pub borrowed: Option<u128>,
}

pub fn views(state: &SchedulerState) -> Vec<QuotaView> {
    let mut views = BTreeMap::<(String, String, Meter), QuotaView>::new();
    for (namespace, [caps, guarantees]) in state.quota_use() {
        for (it, is_guarantee) in caps
            .into_iter()
            .map(|it| (it, false))
            .chain(guarantees.into_iter().map(|it| (it, true)))
        {
            let Meter { vendor, dimension } = it.cap.meter;
            let (unit, scale) = match dimension {
                Dimension::Memory => ("memoryMiB".to_owned(), 1),
                Dimension::Compute => ("computePercent".to_owned(), 10),
                Dimension::Count => ("gpus".to_owned(), 1),
                Dimension::CountOf(profile) => (profile.to_string(), 1),
            };
            let (amount, used) = (it.cap.limit / scale, it.spent.div_ceil(scale));
            let (namespace, name, (guaranteed, limit, borrowed)) =
                (namespace.clone(), it.quota, Default::default());
            let key = (namespace.clone(), name.clone(), it.cap.meter);
            let view = views.entry(key).or_insert(QuotaView {
                namespace,
                name,
                vendor,
                unit,
                guaranteed,
                limit,
                used,
                borrowed,
            });
            // Of two spellings of one key, the lower counts.
            let side = if is_guarantee { &mut view.guaranteed } else { &mut view.limit };
            *side = side.iter().copied().chain([amount]).min();
            view.borrowed = view.guaranteed.map(|it| used.saturating_sub(it));
        }
    }
    views.into_values().collect()
}
