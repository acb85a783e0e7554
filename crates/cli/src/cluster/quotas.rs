//! `aliquot top quotas`

use std::io;

use aliquot_inspect::fleet::QuotaView;

use crate::output::{self, or_dash};

pub fn print(quotas: &[QuotaView]) -> io::Result<()> {
    if quotas.is_empty() {
        output::remark("no such ResourceQuota has a GPU key");
        return Ok(());
    }
    let row = |it: &QuotaView| {
        let (what, suffix) = match it.unit.as_str() {
            "memoryMiB" => ("memory", "Mi"),
            "computePercent" => ("compute", "%"),
            "gpus" => ("GPUs", ""),
            profile => (profile, ""),
        };
        let amounts = [it.guaranteed, it.limit, Some(it.used), it.borrowed]
            .map(|it| or_dash(it.map(|it| format!("{it}{suffix}"))));
        [it.namespace.clone(), it.name.clone(), format!("{} {what}", it.vendor)]
            .into_iter()
            .chain(amounts)
            .collect()
    };
    output::table(
        ["NAMESPACE", "QUOTA", "OF", "GUARANTEED", "LIMIT", "USED", "BORROWED"],
        quotas.iter().map(row),
    )
}
