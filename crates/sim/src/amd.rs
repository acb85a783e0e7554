//! A made-up AMD machine, with the sysfs files that the `amdgpu` driver would show.

use std::fs;

use serde::{Deserialize, Serialize};

use crate::tree::Tree;

const TOPOLOGY: &str = "/sys/class/kfd/kfd/topology/nodes";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AmdGpu {
    pub name: String,
    pub memory_total_bytes: u64,
}

/// Card N is `/dev/dri/card<N+1>` and `/dev/dri/renderD<N+128>`, as beside a management card.
pub fn write(cards: &[AmdGpu], tree: &Tree) -> anyhow::Result<()> {
    if cards.is_empty() {
        return Ok(());
    }
    tree.file(&format!("{TOPOLOGY}/0/properties"), "cpu_cores_count 64\nsimd_count 0\n")?;
    for (index, card) in (0u32..).zip(cards) {
        let (bus, render_minor) = (0xc0 + index, 128 + index);
        let address = format!("0000:{bus:02x}:00.0");
        let device = format!("devices/pci0000:{bus:02x}/{address}");
        let attributes = [
            ("vendor", "0x1002"),
            ("device", "0x740f"),
            ("class", "0x038000"),
            ("numa_node", "0"),
            ("product_name", &card.name),
        ];
        for (name, value) in attributes {
            tree.file(&format!("/sys/{device}/{name}"), format!("{value}\n"))?;
        }
        tree.link(&format!("/sys/bus/pci/devices/{address}"), &format!("../../../{device}"))?;
        for (name, minor) in [
            (format!("card{}", index + 1), index + 1),
            (format!("renderD{render_minor}"), render_minor),
        ] {
            tree.file(&format!("/sys/{device}/drm/{name}/dev"), format!("226:{minor}\n"))?;
            tree.link(&format!("/sys/{device}/drm/{name}/device"), "../..")?;
            tree.link(&format!("/sys/class/drm/{name}"), &format!("../../{device}/drm/{name}"))?;
        }

        let node = format!("{TOPOLOGY}/{}", index + 1);
        let (location, unique_id) = (bus << 8, 0x9f2c_41d0_7be3_a500_u64 + u64::from(index));
        let properties = format!(
            "simd_count 416\nsimd_per_cu 4\nlocation_id {location}\ndomain 0\n\
             drm_render_minor {render_minor}\nunique_id {unique_id}\n"
        );
        tree.file(&format!("{node}/properties"), properties)?;
        let bank = format!("heap_type 1\nsize_in_bytes {}\n", card.memory_total_bytes);
        tree.file(&format!("{node}/mem_banks/0/properties"), bank)?;
    }
    write_device_nodes(tree)
}

/// Does udev's job for the DRM devices that sysfs lists.
pub fn write_device_nodes(tree: &Tree) -> anyhow::Result<()> {
    for entry in fs::read_dir(tree.locate("/sys/class/drm"))? {
        let entry = entry?;
        let Ok(number) = fs::read_to_string(entry.path().join("dev")) else { continue };
        if let Some((major, minor)) = number.trim().split_once(':') {
            let path = format!("/dev/dri/{}", entry.file_name().display());
            tree.device(&path, major.parse()?, minor.parse()?)?;
        }
    }
    tree.device("/dev/kfd", 235, 0)
}
