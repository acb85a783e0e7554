//! The MIG profiles of NVIDIA's products, for cards that do not exist yet. A real card's come from
//! its driver. Sizes are the lowest seen in public listings. The starts of the H100 SXM, the H200
//! and the B200 are taken to be those of the H100 PCIe.

use super::mig::{MigProfile, Slicing};
use crate::{Compute, Mib, Profile};

/// NVML's index and id of a profile, its compute and memory slices, its starts, its limit, and
/// which of its product's sizes it has.
pub type Row = (u32, u32, u32, u8, &'static [u8], u8, usize);

const SEVENTHS: &[Row] = &[
    (0, 19, 1, 1, &[0, 1, 2, 3, 4, 5, 6], 7, 0),
    (7, 20, 1, 1, &[0, 1, 2, 3, 4, 5, 6], 1, 0),
    (9, 15, 1, 2, &[0, 2, 4, 6], 4, 1),
    (1, 14, 2, 2, &[0, 2, 4], 3, 1),
    (2, 9, 3, 4, &[0, 4], 2, 2),
    (3, 5, 4, 4, &[0], 1, 2),
    (4, 0, 7, 8, &[0], 1, 3),
];

const A30: &[Row] = &[
    (0, 14, 1, 1, &[0, 1, 2, 3], 4, 0),
    (7, 21, 1, 1, &[0, 1, 2, 3], 1, 0),
    (1, 5, 2, 2, &[0, 2], 2, 1),
    (8, 6, 2, 2, &[0, 2], 1, 1),
    (3, 0, 4, 4, &[0], 1, 2),
];

const RTX_PRO: &[Row] = &[
    (0, 14, 1, 3, &[0, 3, 6, 9], 4, 0),
    (7, 21, 1, 3, &[0, 3, 6, 9], 1, 0),
    (10, 47, 1, 3, &[0, 3, 6, 9], 4, 0),
    (15, 65, 1, 3, &[0, 3, 6, 9], 1, 0),
    (13, 67, 1, 3, &[0, 3, 6, 9], 4, 0),
    (1, 5, 2, 6, &[0, 6], 2, 1),
    (11, 35, 2, 6, &[0, 6], 2, 1),
    (16, 64, 2, 6, &[0, 6], 1, 1),
    (14, 66, 2, 6, &[0, 6], 2, 1),
    (3, 0, 4, 12, &[0], 1, 2),
    (12, 32, 4, 12, &[0], 1, 2),
];

pub struct Product {
    /// All of these are words of its name.
    words: &'static [&'static str],
    pub memory: Mib,
    pub rows: &'static [Row],
    pub sizes: &'static [u64],
    pub needs_reset: bool,
}

const fn product(
    words: &'static [&'static str],
    memory: u64,
    (rows, sizes): (&'static [Row], &'static [u64]),
    needs_reset: bool,
) -> Product {
    Product { words, memory: Mib(memory), rows, sizes, needs_reset }
}

/// The first that matches counts.
const PRODUCTS: [Product; 9] = [
    product(&["A30"], 24576, (A30, &[5952, 11968, 24000]), true),
    product(&["A100", "80GB"], 81920, (SEVENTHS, &[9728, 19968, 40192, 80640]), true),
    product(&["A100", "40GB"], 40960, (SEVENTHS, &[4864, 9856, 19968, 40192]), true),
    product(&["H100", "PCIE"], 81559, (SEVENTHS, &[9856, 19968, 40192, 80896]), false),
    product(&["H100", "NVL"], 95830, (SEVENTHS, &[11008, 22144, 47488, 95360]), false),
    product(&["H100", "80GB"], 81559, (SEVENTHS, &[9984, 20096, 40448, 81152]), false),
    product(&["H200"], 143_771, (SEVENTHS, &[16384, 33024, 71168, 143_104]), false),
    product(&["B200"], 183_359, (SEVENTHS, &[20992, 45312, 91648, 182_784]), false),
    product(&["PRO", "6000", "BLACKWELL"], 97887, (RTX_PRO, &[24192, 48512, 97408]), false),
];

/// One name for each, as `nvidia-smi` has it.
pub const EXAMPLES: [&str; 9] = [
    "NVIDIA A30",
    "NVIDIA A100-SXM4-80GB",
    "NVIDIA A100-SXM4-40GB",
    "NVIDIA H100 PCIe",
    "NVIDIA H100 NVL",
    "NVIDIA H100 80GB HBM3",
    "NVIDIA H200",
    "NVIDIA B200",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition",
];

impl Product {
    /// By its name in `nvidia-smi`, or in a node's label.
    pub fn named(name: &str) -> Option<&'static Self> {
        let has = |word: &&str| name.split([' ', '-', '_']).any(|it| it.eq_ignore_ascii_case(word));
        PRODUCTS.iter().find(|it| it.words.iter().all(has))
    }

    pub fn slicing(&self) -> Slicing {
        let profile = |&(index, _, compute_slices, slices, starts, limit, size): &Row| {
            let memory = Mib(*self.sizes.get(size)?);
            let name = Profile::mig(index, compute_slices, memory, self.memory.0 * Mib::BYTES)?;
            let (starts, compute) = (starts.to_vec(), Compute::NONE);
            Some((MigProfile { name, memory, compute, slices, starts, limit }, compute_slices))
        };
        Slicing::new(self.rows.iter().filter_map(profile).collect())
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn each_product_has_the_profiles_of_nvidias_guide() {
        let plain = |name| {
            let profiles = Product::named(name).unwrap().slicing().profiles;
            profiles.iter().map(|it| it.name).filter(|it| it.is_plain()).join(" ")
        };
        let guide = [
            "1g.6gb 2g.12gb 4g.24gb",
            "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
            "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb",
            "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
            "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb 7g.94gb",
            "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
            "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb",
            "1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb 7g.180gb",
            "1g.24gb 2g.48gb 4g.96gb",
        ];
        assert_eq!(EXAMPLES.map(plain), guide);
        assert_eq!(plain("NVIDIA-A100-80GB-PCIe"), guide[1]);
        assert!(
            ["NVIDIA A10", "NVIDIA GH200 480GB", "A100"]
                .iter()
                .all(|it| Product::named(it).is_none())
        );
    }
}
