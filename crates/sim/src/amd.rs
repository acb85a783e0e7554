//! A made-up AMD machine, with the sysfs files that the `amdgpu` driver would show.

use std::fs;

use serde_json::{Map, Value, json};

use crate::machine::{AmdGpu, DriverLayout, Process};
use crate::tree::Tree;

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";

/// Device N is `/dev/dri/card<N+1>` and `/dev/dri/renderD<N+128>`, as beside a management card.
pub fn write(cards: &[AmdGpu], tree: &Tree) -> anyhow::Result<()> {
    if cards.is_empty() {
        return Ok(());
    }
    tree.file(&format!("{TOPOLOGY}/0/properties"), "cpu_cores_count 64\nsimd_count 0\n")?;
    tree.file("/sys/module/amdgpu/version", "6.10.5\n")?;
    let (mut number, mut answers) = (0, Map::new());
    for (index, card) in (0u32..).zip(cards) {
        let (bus, partitions) = (0xc0 + index, card.partitions.max(1));
        let (address, errors) =
            (format!("0000:{bus:02x}:00.0"), format!("ue: {}\nce: 0", card.uncorrected_ecc_errors));
        let used = card.processes.iter().map(|it| it.memory_mib << 20).sum::<u64>().to_string();
        let busy = card.processes.iter().map(|it| it.busy_percent).sum::<u32>().to_string();
        for Process { pid, memory_mib, busy_percent } in &card.processes {
            let file = format!("/sys/class/kfd/kfd/proc/{pid}/stats_{}/cu_occupancy", number + 1);
            tree.file(&file, format!("{}\n", (busy_percent * 104).div_ceil(100)))?;
            let file = format!("/sys/class/kfd/kfd/proc/{pid}/vram_{}", number + 1);
            tree.file(&file, format!("{}\n", memory_mib << 20))?;
        }
        let mut attributes = vec![
            ("mem_info_vram_used", used.as_str()),
            ("gpu_busy_percent", &busy),
            ("vendor", "0x1002"),
            ("device", "0x740f"),
            ("numa_node", "0"),
            ("product_name", &card.name),
            ("ras/umc_err_count", &errors),
        ];
        if partitions > 1 || card.has_partition_modes {
            attributes.extend([
                ("available_compute_partition", "SPX, DPX, QPX, CPX"),
                ("current_compute_partition", if partitions > 1 { "CPX" } else { "SPX" }),
                ("current_memory_partition", "NPS4"),
            ]);
        }
        let pci_device = tree.pci_device(None, &address, &attributes)?;
        tree.link(
            &format!("/sys/module/amdgpu/drivers/pci:amdgpu/{address}"),
            &format!("../../../../{pci_device}"),
        )?;
        tree.file(
            &format!("/sys/{pci_device}/config"),
            if card.lost { [0xff; 2] } else { [0x02, 0x10] },
        )?;
        let firmware = json!({"ME": {"version": 148, "feature": 35}});
        answers.insert(
            format!("card{}", number + 1),
            json!({"device_id": 0x740f, "family": 141, "firmware": firmware}),
        );

        for partition in 0..partitions {
            let device = if partition == 0 {
                pci_device.clone()
            } else {
                format!("devices/platform/amdgpu_xcp_{number}")
            };
            let render_minor = 128 + number;
            number += 1;
            for (name, minor) in [
                (format!("card{number}"), number),
                (format!("renderD{render_minor}"), render_minor),
            ] {
                tree.file(&format!("/sys/{device}/drm/{name}/dev"), format!("226:{minor}\n"))?;
                tree.link(&format!("/sys/{device}/drm/{name}/device"), "../..")?;
                tree.link(
                    &format!("/sys/class/drm/{name}"),
                    &format!("../../{device}/drm/{name}"),
                )?;
            }
            let (location, unique_id) =
                (bus << 8 | partition, 0x9f2c_41d0_7be3_a500_u64 + u64::from(index));
            let properties = format!(
                "simd_count {}\nsimd_per_cu 4\nlocation_id {location}\ndomain 0\n\
                 drm_render_minor {render_minor}\nunique_id {unique_id}\n",
                416 / partitions
            );
            tree.file(&format!("{TOPOLOGY}/{number}/properties"), properties)?;
            tree.file(&format!("{TOPOLOGY}/{number}/gpu_id"), format!("{number}\n"))?;
            let bank = format!(
                "heap_type 1\nsize_in_bytes {}\n",
                card.memory_total_bytes / u64::from(partitions)
            );
            tree.file(&format!("{TOPOLOGY}/{number}/mem_banks/0/properties"), bank)?;
        }
    }
    complete(tree, &answers)
}

/// Adds to sysfs its device nodes, and a libdrm that gives `answers`, which are by `cardN`.
pub fn complete(tree: &Tree, answers: &Map<String, Value>) -> anyhow::Result<()> {
    let mut by_render_minor = Map::new();
    for (card, answer) in answers {
        for sibling in fs::read_dir(tree.locate(&format!("/sys/class/drm/{card}/device/drm")))
            .into_iter()
            .flatten()
        {
            if let Some(minor) = sibling?.file_name().to_string_lossy().strip_prefix("renderD") {
                by_render_minor.insert(minor.to_owned(), answer.clone());
            }
        }
    }
    // On a test cluster's node it would hide the real library from the node's own programs.
    if tree.1 == crate::tree::Nodes::Plain {
        tree.stand_in(
            &DriverLayout::Host.library_directory(),
            "libdrm_amdgpu.so.1",
            "drm.facts",
            &by_render_minor.into(),
        )?;
    }
    write_device_nodes(tree)
}

/// Does udev's job for the DRM devices that sysfs lists.
fn write_device_nodes(tree: &Tree) -> anyhow::Result<()> {
    for entry in fs::read_dir(tree.locate("/sys/class/drm")).into_iter().flatten() {
        let entry = entry?;
        let Ok(number) = fs::read_to_string(entry.path().join("dev")) else { continue };
        if let Some((major, minor)) = number.trim().split_once(':') {
            let path = format!("/dev/dri/{}", entry.file_name().display());
            tree.device(&path, major.parse()?, minor.parse()?)?;
        }
    }
    tree.device("/dev/kfd", 235, 0)
}
