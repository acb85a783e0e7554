//! A stand-in for `libcuda.so.1`. It exports every symbol of the real lookup table, and simulates
//! memory, time slices and capture for a few. Nothing is computed: a kernel's handle is its length
//! in nanoseconds, or all ones for a collective, and a module's image begins with its size.
//!
//! Every function trusts its caller's pointers as the real one does. A stream or event that was
//! destroyed ends the process, as it may with the real one.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]

#[path = "../../drivers/src/cards.rs"]
mod cards;
#[path = "../../drivers/src/facts.rs"]
mod facts;

/// Declares exports, each of which keeps an address of its own.
macro_rules! calls {
    ($([$($name:ident)+] $arguments:tt => $body:expr;)*) => { $($(calls!(@one $name $arguments $body);)+)* };
    (@one $name:ident ($($argument:ident: $kind:ty),*) $body:expr) => {
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($argument: $kind),*) -> u32 {
            std::hint::black_box(stringify!($name));
            let call = || -> crate::driver::Answer { $body };
            call().err().unwrap_or(0)
        }
    };
}

mod capture;
mod driver;
mod graphs;
mod lookup;
mod memory;
mod streams;
mod work;
