//! The MIG profiles of a simulated card. They come from the table of NVIDIA's guide, and not from
//! the product's own.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::machine::Machine;

const TABLE: &str = include_str!("../../../tests/compat/mig-profiles.csv");

/// Gives each card that names a `mig_product` that product's `mig_profiles`.
pub fn with_profiles(machine: &Machine) -> anyhow::Result<Machine> {
    let mut machine = machine.clone();
    for card in &mut machine.gpus {
        let Some(product) = card.facts.get("mig_product").and_then(Value::as_str) else { continue };
        let rows =
            TABLE.lines().map(|it| Vec::from_iter(it.split(','))).filter(|it| it[0] == product);
        let profiles = rows.map(|row| {
            let starts: Vec<_> = row[10].split(' ').collect();
            json!({"compute_slices": row[3], "memory_mib": row[4], "index": row[7], "id": row[8],
                "limit": row[9], "starts": starts, "slices": row[11]})
        });
        let profiles: Vec<_> = profiles.collect();
        ensure!(!profiles.is_empty(), "mig-profiles.csv has no product {product:?}");
        card.set("mig_profiles", profiles);
        card.facts.entry("mig_mode").or_insert("disabled".into());
    }
    Ok(machine)
}
