//! AMD's cards.

pub mod backend;
pub mod description;
pub mod dmem;
mod drm;
mod kfd;
mod product;
mod scan;

pub use scan::scan;
