//! `libdrm_amdgpu`. A handle is the minor number of the render node that was opened.

use std::ffi::c_int;
use std::fs;

use crate::facts;

const NO_DEVICE: c_int = -19;
const INVALID: c_int = -22;

fn render_minor(descriptor: c_int) -> Option<usize> {
    let path = fs::read_link(format!("/proc/self/fd/{descriptor}")).ok()?;
    path.file_name()?.to_str()?.strip_prefix("renderD")?.parse().ok()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn amdgpu_device_initialize(
    descriptor: c_int,
    _: *mut u32,
    _: *mut u32,
    handle: *mut usize,
) -> c_int {
    facts::reload("drm.facts");
    let is_known = |minor: &usize| facts::get::<u32>(&format!("{minor}/device_id")).is_some();
    let Some(minor) = render_minor(descriptor).filter(is_known) else { return NO_DEVICE };
    // SAFETY: the caller passes room for a handle.
    unsafe { handle.write(minor) };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn amdgpu_device_deinitialize(_: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn amdgpu_query_info(
    card: usize,
    query: u32,
    size: u32,
    out: *mut u32,
) -> c_int {
    let field = |name| facts::get(&format!("{card}/{name}")).unwrap_or(0u32);
    let info = [field("device_id"), 0, 0, field("pci_rev"), field("family")];
    if query != 0x16 {
        return INVALID;
    }
    // SAFETY: the caller passes `size` bytes.
    unsafe { out.copy_from(info.as_ptr(), info.len().min(size as usize / 4)) };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn amdgpu_query_firmware_version(
    card: usize,
    kind: u32,
    _: u32,
    _: u32,
    version: *mut u32,
    feature: *mut u32,
) -> c_int {
    let blocks = ["", "VCE", "UVD", "MC", "ME", "PFP", "CE", "RLC", "MEC", "", "SMC", "SDMA0"];
    let field =
        |name| facts::get(&format!("{card}/firmware/{}/{name}", blocks.get(kind as usize)?));
    let Some(answer) = field("version").zip(field("feature")) else { return INVALID };
    // SAFETY: the caller passes room for both numbers.
    unsafe { (*version, *feature) = answer };
    0
}
