//! Whether this machine is a guest with a virtual GPU, from PCI configuration space.

use std::fs::File;
use std::io::Read;

use aliquot_model::Vendor;

use super::description::Vgpu;
use crate::host::HostRoot;

const HAS_CAPABILITIES: u8 = 0x10;
const VENDOR_SPECIFIC: u8 = 0x09;

pub fn detect(host: &HostRoot) -> Vgpu {
    let mut found = Vgpu::Absent;
    for address in host.pci_devices(Vendor::Nvidia) {
        // Without privilege the file ends after 64 bytes.
        let mut config = [0; 256];
        let file = File::open(host.locate(format!("/sys/bus/pci/devices/{address}/config")));
        if file.and_then(|mut file| file.read_exact(&mut config)).is_err() {
            return Vgpu::Unknown;
        }
        if let Some(capability) =
            vendor_capability(&config).filter(|it| it.get(3..5) == Some(b"VF"))
        {
            found = Vgpu::Present(host_driver(capability));
        }
    }
    found
}

/// Each capability starts with its id, the offset of the next, and here its length.
fn vendor_capability(config: &[u8; 256]) -> Option<&[u8]> {
    let first = (config[6] & HAS_CAPABILITIES != 0).then_some(usize::from(config[0x34]));
    let offsets =
        std::iter::successors(first, |at| config.get(at + 1).map(|next| usize::from(*next)));
    // A damaged list can loop.
    let at =
        offsets.take(64).take_while(|at| *at != 0).find(|at| config[*at] == VENDOR_SPECIFIC)?;
    config.get(at..at + usize::from(*config.get(at + 2)?))
}

/// The capability holds records of an id and a length. Record 0 has two texts of ten bytes.
fn host_driver(capability: &[u8]) -> Option<(String, String)> {
    let offsets =
        std::iter::successors(Some(5), |at| Some(at + usize::from(*capability.get(at + 1)?)));
    let at = offsets.take(128).find(|at| capability.get(*at) == Some(&0))?;
    let text = |from: usize| {
        Some(
            String::from_utf8_lossy(capability.get(from..from + 10)?).trim_matches('\0').to_owned(),
        )
    };
    text(at + 2).zip(text(at + 12))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_that_loop_or_run_off_the_end_give_nothing() {
        for (at, bytes) in [(0x40, &[1, 0x40][..]), (0xff, &[9]), (0xfc, &[9, 0, 200])] {
            let mut config = [0; 256];
            (config[6], config[0x34]) = (HAS_CAPABILITIES, at);
            config[usize::from(at)..][..bytes.len()].copy_from_slice(bytes);
            assert_eq!(vendor_capability(&config), None);
        }
        assert_eq!(host_driver(b"\x09\0\x09VF\x01\0\0\0"), None);
    }
}
