//! What an AMD card is called.

use std::fs;

use crate::host::HostRoot;

/// libdrm's, whose lines are `device, revision, name`.
const TABLE: &str = "/usr/share/libdrm/amdgpu.ids";

/// By device id, for the hosts whose table is older than the card. A virtual function, which is
/// what clouds rent out, never names itself.
const INSTINCTS: [(u32, &str); 17] = [
    (0x738c, "MI100"),
    (0x7408, "MI250X"),
    (0x740c, "MI250X / MI250"),
    (0x740f, "MI210"),
    (0x74a0, "MI300A"),
    (0x74a1, "MI300X"),
    (0x74a2, "MI308X"),
    (0x74a5, "MI325X"),
    (0x74a8, "MI308X HF"),
    (0x74a9, "MI300X HF"),
    (0x74b5, "MI300X VF"),
    (0x74b6, "MI308X"),
    (0x74bd, "MI300X HF"),
    (0x75a0, "MI350X"),
    (0x75a3, "MI355X"),
    (0x75b0, "MI350X VF"),
    (0x75b3, "MI355X VF"),
];

/// From the card, or else from a table.
pub fn product(host: &HostRoot, pci: &str) -> Option<String> {
    host.pci_attribute(pci, "product_name").or_else(|| {
        let hex = |text: &str| u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok();
        let number = |name| hex(&host.pci_attribute(pci, name)?);
        let (device, revision) = (number("device")?, number("revision"));
        let tables = [fs::read_to_string(TABLE).ok(), host.attribute(TABLE)];
        let listed = tables.iter().flatten().flat_map(|table| table.lines()).find_map(|line| {
            let mut cells = line.splitn(3, ',');
            let key = (hex(cells.next()?)?, hex(cells.next()?));
            cells.next().filter(|_| key == (device, revision)).map(|name| name.trim().to_owned())
        });
        let instinct = INSTINCTS.iter().find(|(id, _)| *id == device);
        listed.or(instinct.map(|(_, name)| format!("AMD Instinct {name}")))
    })
}
