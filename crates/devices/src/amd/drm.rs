//! A card's family and firmware, which only `libdrm_amdgpu` can ask the driver for.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use libloading::Library;

use super::description::Firmware;

const DEVICE_INFO: u32 = 0x16;

/// The blocks that AMD's labeller reports, and the driver's number for each.
const BLOCKS: [(&str, u32); 10] = [
    ("VCE", 1),
    ("UVD", 2),
    ("MC", 3),
    ("ME", 4),
    ("PFP", 5),
    ("CE", 6),
    ("RLC", 7),
    ("MEC", 8),
    ("SMC", 10),
    ("SDMA0", 11),
];

type Handle = *mut c_void;
type Initialize = unsafe extern "C" fn(c_int, *mut u32, *mut u32, *mut Handle) -> c_int;
type QueryInfo = unsafe extern "C" fn(Handle, u32, u32, *mut c_void) -> c_int;
type QueryFirmware = unsafe extern "C" fn(Handle, u32, u32, u32, *mut u32, *mut u32) -> c_int;
type Deinitialize = unsafe extern "C" fn(Handle) -> c_int;

/// A block whose query fails is left out.
pub fn query(node: &Path) -> Result<(Option<u32>, Vec<Firmware>), Box<dyn Error>> {
    let file = File::open(node)?;
    // SAFETY: the library runs nothing of note at load, and the four types are those of amdgpu.h.
    // Each pointer is to a local of the size that the call is told or documented to write, and
    // the handle is used only between its initialize and its deinitialize.
    unsafe {
        let library = Library::new("libdrm_amdgpu.so.1")?;
        let initialize = library.get::<Initialize>(b"amdgpu_device_initialize")?;
        let query_info = library.get::<QueryInfo>(b"amdgpu_query_info")?;
        let query_firmware = library.get::<QueryFirmware>(b"amdgpu_query_firmware_version")?;
        let deinitialize = library.get::<Deinitialize>(b"amdgpu_device_deinitialize")?;

        let (mut major, mut minor, mut handle) = (0, 0, std::ptr::null_mut());
        let code = initialize(file.as_raw_fd(), &raw mut major, &raw mut minor, &raw mut handle);
        if code != 0 {
            return Err(io::Error::from_raw_os_error(code.saturating_abs()).into());
        }
        // The family is the fifth field, and the driver writes no more than it is asked for.
        let mut info = [0u32; 5];
        let family =
            (query_info(handle, DEVICE_INFO, 20, info.as_mut_ptr().cast()) == 0).then_some(info[4]);
        let firmware = BLOCKS.into_iter().filter_map(|(block, kind)| {
            let (mut version, mut feature) = (0, 0);
            let code = query_firmware(handle, kind, 0, 0, &raw mut version, &raw mut feature);
            (code == 0).then_some(Firmware { block, version, feature })
        });
        let firmware = firmware.collect();
        deinitialize(handle);
        Ok((family, firmware))
    }
}
