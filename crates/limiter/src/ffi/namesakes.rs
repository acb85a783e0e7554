//! Some libraries, such as those that use CUEW, keep the driver's functions in global variables of
//! the same names. The loader binds those to our hooks, and the library would crash as it set one.
//! It looks the functions up first, and there it is given its own variables back.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::{elf, hooks, libc};

pub fn give_back(caller: usize) {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    elf::find_map(|object| {
        let key = object.contains(caller).then_some(object.base ^ object.loads)?;
        if LAST.swap(key, Relaxed) == key {
            return Some(());
        }
        let page_size = libc::getauxval(libc::AT_PAGESZ);
        let page = |address: usize| address & page_size.wrapping_neg();
        let sealed = object.read_only_once_relocated();
        for (name, place, own) in object.references_to_own_variables() {
            let is_sealed = (page(sealed.start)..page(sealed.end)).contains(&place);
            // SAFETY: the loader wrote a word there, and the page is left as the loader left it.
            unsafe {
                let protect =
                    |access| !is_sealed || libc::mprotect(page(place), page_size, access) == 0;
                let is_ours =
                    |hook: &hooks::Hook| *(place as *const usize) == hook.address().addr();
                if hooks::named(name).is_some_and(is_ours) && protect(libc::PROT_READ_WRITE) {
                    *(place as *mut usize) = own;
                    protect(libc::PROT_READ);
                }
            }
        }
        Some(())
    });
}
