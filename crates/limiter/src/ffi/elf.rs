//! Reads the objects that are loaded. It needs only libc, and never allocates.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ops::Range;
use core::slice;

use super::libc;

const LOAD: u32 = 1;
const DYNAMIC: u32 = 2;
const READ_ONLY_ONCE_RELOCATED: u32 = 0x6474_e552;

const NAMES: usize = 5;
const SYMBOLS: usize = 6;
const RELOCATIONS: usize = 7;
const RELOCATIONS_SIZE: usize = 8;
const SONAME: usize = 14;
const GNU_HASH: usize = 0x6fff_fef5;
const RELATIVE_COUNT: usize = 0x6fff_fff9;

/// How a `dl_phdr_info` begins. Only the loader makes one, and it stays loaded while it is lent.
#[repr(C)]
pub struct Object {
    pub base: usize,
    path: *const c_char,
    segments: *const Segment,
    count: u16,
    /// How many objects the process has ever loaded.
    pub loads: usize,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address_and_size_in_file: [usize; 2],
    size: usize,
    alignment: usize,
}

#[repr(C)]
pub struct Definition {
    name: u32,
    info: u8,
    other: u8,
    section: u16,
    value: usize,
    size: usize,
}

/// The first answer of `look`, which must not load or unload anything.
pub fn find_map<T>(mut look: impl FnMut(&Object) -> Option<T>) -> Option<T> {
    type Look<'a> = &'a mut dyn FnMut(&Object) -> bool;
    unsafe extern "C" fn visit(object: *const c_void, _: usize, look: *mut c_void) -> c_int {
        // SAFETY: the one is the loader's, and the other is from below.
        unsafe { (*look.cast::<Look>())(&*object.cast()).into() }
    }
    let mut found = None;
    let mut look: Look = &mut |object| {
        found = look(object);
        found.is_some()
    };
    // SAFETY: `visit` takes what it is given.
    unsafe { libc::dl_iterate_phdr(visit, (&raw mut look).cast()) };
    found
}

pub fn is_loaded(soname: &CStr) -> bool {
    find_map(|it| (it.soname() == Some(soname)).then_some(())).is_some()
}

impl Object {
    fn ranges(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        // SAFETY: the loader says how many there are.
        let all = unsafe { slice::from_raw_parts(self.segments, self.count.into()) };
        all.iter().filter(move |it| it.kind == kind).map(|it| {
            let start = self.base.wrapping_add(it.address);
            start..start.wrapping_add(it.size)
        })
    }

    pub fn contains(&self, address: usize) -> bool {
        self.ranges(LOAD).any(|it| it.contains(&address))
    }

    pub fn read_only_once_relocated(&self) -> Range<usize> {
        self.ranges(READ_ONLY_ONCE_RELOCATED).next().unwrap_or_default()
    }

    fn entry(&self, wanted: usize) -> Option<usize> {
        let entries = self.ranges(DYNAMIC).next()?.start as *const [usize; 2];
        // SAFETY: the list ends with a tag of 0.
        let entries = (0..).map(|at| unsafe { *entries.add(at) });
        entries.take_while(|[tag, _]| *tag != 0).find(|[tag, _]| *tag == wanted).map(|[_, it]| it)
    }

    /// glibc makes most of these addresses absolute, and musl none.
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        let address = self.entry(tag)?;
        Some(if self.contains(address) { address } else { self.base.wrapping_add(address) } as _)
    }

    fn text(&self, offset: usize) -> Option<&CStr> {
        // SAFETY: the offset is one of the object's own, into its table of C strings.
        Some(unsafe { CStr::from_ptr(self.table::<c_char>(NAMES)?.add(offset)) })
    }

    fn definition(&self, index: usize) -> Option<&Definition> {
        // SAFETY: the index is one of the object's own.
        Some(unsafe { &*self.table::<Definition>(SYMBOLS)?.add(index) })
            .filter(|it| it.section != 0)
    }

    pub fn path(&self) -> &CStr {
        // SAFETY: it is a C string, unless it is null.
        if self.path.is_null() { c"" } else { unsafe { CStr::from_ptr(self.path) } }
    }

    pub fn soname(&self) -> Option<&CStr> {
        self.text(self.entry(SONAME)?)
    }

    /// The address of a function that it defines.
    pub fn function(&self, name: &CStr) -> Option<*mut c_void> {
        let hash = name
            .to_bytes()
            .iter()
            .fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add((*byte).into()));
        let table = self.table::<u32>(GNU_HASH)?;
        // SAFETY: the table has four words, a filter of double words, the buckets and the chains.
        let word = |at: usize| unsafe { *table.add(at) } as usize;
        let (count, first, buckets) = (word(0), word(1), word(2).wrapping_mul(2).wrapping_add(4));
        let chains = buckets.wrapping_add(count).wrapping_sub(first);
        let start = word(buckets.wrapping_add((hash as usize).checked_rem(count)?));
        for index in (start..).take_while(|_| start >= first) {
            let it = self.definition(index)?;
            if self.text(it.name as usize) == Some(name) {
                return Some(self.base.wrapping_add(it.value) as _);
            }
            if word(chains.wrapping_add(index)) & 1 == 1 {
                break;
            }
        }
        None
    }

    /// For each word that the loader has set to a variable of the object's own, or to whatever
    /// came first with its name: that name, the word's address, and the variable's.
    pub fn references_to_own_variables(&self) -> impl Iterator<Item = (&CStr, usize, usize)> {
        const VARIABLE: u8 = 1;
        let table = self.table::<[usize; 3]>(RELOCATIONS).zip(self.entry(RELOCATIONS_SIZE));
        // SAFETY: the object says how long the table is.
        let all =
            table.map_or(&[][..], |(at, size)| unsafe { slice::from_raw_parts(at, size / 24) });
        all.iter().skip(self.entry(RELATIVE_COUNT).unwrap_or(0)).filter_map(|[place, info, _]| {
            let it = self.definition(info >> 32).filter(|it| it.info & 0xf == VARIABLE)?;
            let [place, own] = [*place, it.value].map(|it| self.base.wrapping_add(it));
            Some((self.text(it.name as usize)?, place, own))
        })
    }
}
