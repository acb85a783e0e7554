//! `aliquot discover`

use aliquot_core::inventory::{Device, Health, Inventory, Vendor};
use aliquot_core::record::Record;
use aliquot_devices::{amd, nvidia};
use clap::Args;

use crate::Hardware;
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
    let host = hardware.host()?;
    let driver = nvidia::Driver::open(&host, hardware.nvidia_driver_root.as_deref());
    let nvidia = driver.and_then(|driver| driver.scan(&host));
    let is_broken = matches!(nvidia, Err(nvidia::NoDriver::Silent { .. }));
    let scans = [
        (Vendor::Nvidia, nvidia.map_err(|error| error.to_string())),
        (Vendor::Amd, amd::scan(&host).map_err(|error| error.to_string())),
    ];
    let gpus = scans.iter().flat_map(|(_, scan)| scan).flat_map(|scan| &scan.gpus);
    let inventory = Inventory { devices: gpus.map(|gpu| gpu.device.clone()).collect() };

    let found_none = inventory.devices.is_empty();
    if found_none {
        output::remark("no GPU found");
    }
    for (vendor, scan) in scans {
        let remarks = match scan {
            Ok(scan) if found_none && scan.problems.is_empty() => {
                vec!["the driver lists no card".to_owned()]
            }
            Ok(scan) => scan.problems,
            Err(why) if found_none || vendor == Vendor::Nvidia && is_broken => vec![why],
            Err(_) => Vec::new(),
        };
        remarks.iter().for_each(|remark| output::remark(&format!("{vendor}: {remark}")));
    }
    match output {
        Format::Json => output::json(&inventory.versioned())?,
        Format::Table if found_none => {}
        Format::Table => {
            let header =
                ["VENDOR", "INDEX", "MINOR", "PRODUCT", "MEMORY", "NUMA", "MODE", "ID", "HEALTH"];
            output::table(header, inventory.devices.iter().map(row))?;
        }
    }
    Ok(())
}

fn row(device: &Device) -> [String; 9] {
    [
        device.vendor.to_string(),
        device.index.0.to_string(),
        device.minor.0.to_string(),
        device.product.clone(),
        device.memory.to_string(),
        or_dash(device.numa),
        device.mode.to_string(),
        device.id.to_string(),
        match &device.health {
            Health::Healthy => "healthy".to_owned(),
            Health::Unhealthy { reason } => reason.clone(),
        },
    ]
}
