//! The machine, as `path=value` lines in a file beside this library. Editing the file changes
//! the machine under a running program.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::{Mutex, PoisonError};

static FACTS: Mutex<Option<HashMap<String, String>>> = Mutex::new(None);

#[repr(C)]
struct DlInfo {
    file: *const c_char,
    rest: [*const c_void; 3],
}

unsafe extern "C" {
    fn dladdr(address: *const c_void, info: *mut DlInfo) -> c_int;
}

pub fn file(name: &str) -> Option<PathBuf> {
    let mut info = DlInfo { file: std::ptr::null(), rest: [std::ptr::null(); 3] };
    // SAFETY: `info` is a `Dl_info`, and on success `file` is a string that the loader keeps.
    let library = unsafe {
        (dladdr((&raw const FACTS).cast(), &raw mut info) != 0).then(|| CStr::from_ptr(info.file))
    }?;
    Some(Path::new(OsStr::from_bytes(library.to_bytes())).with_file_name(name))
}

pub fn read(name: &str) -> Option<HashMap<String, String>> {
    let text = fs::read_to_string(file(name)?).ok()?;
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    Some(pairs.map(|(path, value)| (path.to_owned(), value.to_owned())).collect())
}

/// Returns whether there are any.
pub fn set(all: Option<HashMap<String, String>>) -> bool {
    let mut facts = FACTS.lock().unwrap_or_else(PoisonError::into_inner);
    *facts = all;
    facts.is_some()
}

/// Returns whether the file is there.
pub fn reload(name: &str) -> bool {
    set(read(name))
}

pub fn get<T: FromStr>(path: &str) -> Option<T> {
    FACTS.lock().unwrap_or_else(PoisonError::into_inner).as_ref()?.get(path)?.parse().ok()
}
