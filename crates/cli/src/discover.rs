//! `aliquot discover`

use std::collections::BTreeMap;

use aliquot_devices::amd;
use aliquot_devices::nvidia::driver;
use aliquot_devices::scan::Usage;
use aliquot_model::{Device, Health, Inventory, Record, Settings, Vendor};
use clap::Args;

use crate::host::Hardware;
use crate::output::{self, Format, or_dash};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    hardware: Hardware,
    /// The JSON is the inventory record that the agent publishes
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub fn run(Arguments { hardware, output }: &Arguments) -> anyhow::Result<()> {
    let host = crate::host::host(&hardware.host_root)?;
    let driver = driver::Driver::open(&host, hardware.nvidia_driver_root.as_deref());
    let nvidia = driver.and_then(|driver| Ok(driver.scan(&host, &driver.read(&host)?)));
    let is_broken = matches!(nvidia, Err(driver::NoDriver::Silent { .. }));
    let scans = [
        (Vendor::Nvidia, nvidia.map_err(|error| error.to_string())),
        (Vendor::Amd, amd::scan(&host).map_err(|error| error.to_string())),
    ];
    let scans =
        scans.map(|(vendor, scan)| (vendor, scan.map(|scan| scan.under(&Settings::default()))));
    let gpus = scans.iter().flat_map(|(_, scan)| scan).flat_map(|scan| &scan.gpus);
    let inventory = Inventory { devices: gpus.map(|gpu| gpu.device.clone()).collect() };

    let usage = scans.iter().flat_map(|(_, scan)| scan).flat_map(|scan| scan.usage.clone());
    let usage: BTreeMap<_, _> = usage.collect();

    let found_none = inventory.devices.is_empty();
    if found_none {
        output::remark("no GPU found");
    }
    for (vendor, scan) in scans {
        let remarks = match scan {
            Ok(scan) if found_none && scan.problems.is_empty() => {
                vec!["the driver lists no card".to_owned()]
            }
            Ok(scan) => {
                scan.problems.into_iter().chain(scan.unoffered.map(|it| it.to_string())).collect()
            }
            Err(why) if found_none || vendor == Vendor::Nvidia && is_broken => vec![why],
            Err(_) => Vec::new(),
        };
        remarks.iter().for_each(|remark| output::remark(&format!("{vendor}: {remark}")));
    }
    output.show(&inventory.versioned(), || {
        if found_none {
            return Ok(());
        }
        let header = [
            "VENDOR", "INDEX", "MINOR", "PRODUCT", "MEMORY", "USED", "NUMA", "MODE", "ID", "HEALTH",
        ];
        output::table(header, inventory.devices.iter().map(|it| row(it, usage.get(&it.id))))?;
        Vendor::ALL.into_iter().try_for_each(|vendor| draw_links(&inventory, vendor))
    })
}

/// A matrix like that of `nvidia-smi topo -m`.
fn draw_links(inventory: &Inventory, vendor: Vendor) -> std::io::Result<()> {
    let cards: Vec<_> = inventory.of(vendor).filter(|device| !device.links.is_empty()).collect();
    if cards.is_empty() {
        return Ok(());
    }
    let indexes = cards.iter().map(|card| card.index.0.to_string());
    let rows = cards.iter().map(|card| {
        let link_to = |other: &&Device| {
            or_dash(card.links.iter().find(|link| Some(&link.to) == other.pci.as_ref()))
        };
        [card.index.0.to_string()].into_iter().chain(cards.iter().map(link_to)).collect()
    });
    output::lines([""])?;
    output::table([format!("{vendor} LINKS")].into_iter().chain(indexes), rows)
}

fn row(device: &Device, usage: Option<&Usage>) -> Vec<String> {
    vec![
        device.vendor.to_string(),
        device.index.0.to_string(),
        device.minor.0.to_string(),
        device
            .profile()
            .map_or(device.product.clone(), |profile| format!("{} {profile}", device.product)),
        device.memory.to_string(),
        or_dash(usage.map(|usage| usage.used)),
        or_dash(device.numa),
        device.mode.to_string(),
        device.id.to_string(),
        match &device.health {
            Health::Healthy => "healthy".to_owned(),
            Health::Unhealthy { reason, .. } => reason.clone(),
        },
    ]
}
