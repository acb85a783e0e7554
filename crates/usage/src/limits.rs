//! The limits file: the cards of one container, and its share of each.
//!
//! It is plain text with no dependency behind it, because a library loaded into every process
//! of a container has to read it. A reader skips keys that it does not know.
//!
//! ```text
//! aliquot-limits 1
//! id=GPU-5d1c0b3e-6a52-4c0e-9f43-0d6f1f6f2a10 memoryMiB=8192 computeThousandths=300
//! ```

use alloc::borrow::ToOwned;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::str::FromStr;

/// It cannot change, as a new agent writes the file again for limiters that are older.
const HEADER: &str = "aliquot-limits 1";

/// The id of a line that applies to each card that has none of its own.
pub const ANY_CARD: &str = "*";

/// The memory of a line that caps none.
pub const ALL_MEMORY: u64 = u64::MAX;

/// As in HAMi.
pub const DEFAULT_PRIORITY: u16 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CardLimit {
    pub id: String,
    pub memory_mib: u64,
    /// 0 reserves no compute, and 1000 is the whole card.
    pub compute_thousandths: u32,
    /// The most compute that it may use of an otherwise idle card, if that is not all.
    pub ceiling_thousandths: Option<u32>,
    /// Those of an AMD card that it may use, as in `0-37,76-113`.
    pub compute_units: Option<String>,
    /// For the card's spare time. 0 is the highest.
    pub priority: Option<u16>,
    /// The `gpu_id` by which AMD's driver knows the card.
    pub kfd_id: Option<u32>,
    /// The most memory that it may have while the card has it free. Beyond `memory_mib` it borrows.
    pub burst_mib: Option<u64>,
    /// Whether it may borrow nothing more for now.
    pub is_frozen: bool,
    /// How long an allocation within `memory_mib` waits for borrowers to give the memory back.
    pub patience_seconds: Option<u32>,
}

/// Of a card's id, such as `GPU-5d1c0b3e-…`.
pub fn uuid(id: &str) -> Option<u128> {
    u128::from_str_radix(&id.strip_prefix("GPU-")?.replace('-', ""), 16).ok()
}

impl CardLimit {
    /// What tells its card's row in the container's usage.
    pub fn key(&self) -> Option<u128> {
        self.kfd_id.map(u128::from).or_else(|| uuid(&self.id))
    }

    /// The most memory that it may ever have.
    pub fn most_mib(&self) -> u64 {
        self.burst_mib.unwrap_or(0).max(self.memory_mib)
    }
    pub fn is_for_amd(&self) -> bool {
        self.kfd_id.is_some() || self.id == ANY_CARD
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    pub cards: Vec<CardLimit>,
}

/// The number of the first line that is not as this version writes it.
#[derive(Debug, PartialEq, Eq)]
pub struct BadLine(pub usize);

impl fmt::Display for BadLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {} is not in the format {HEADER:?}; recreate the pod", self.0)
    }
}

impl core::error::Error for BadLine {}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADER}")?;
        self.cards.iter().try_for_each(|card| {
            let CardLimit {
                id,
                memory_mib,
                compute_thousandths,
                ceiling_thousandths,
                compute_units,
                priority,
                kfd_id,
                burst_mib,
                is_frozen,
                patience_seconds,
            } = card;
            write!(f, "id={id} memoryMiB={memory_mib} computeThousandths={compute_thousandths}")?;
            ceiling_thousandths.iter().try_for_each(|it| write!(f, " ceilingThousandths={it}"))?;
            compute_units.iter().try_for_each(|it| write!(f, " computeUnits={it}"))?;
            priority.iter().try_for_each(|it| write!(f, " priority={it}"))?;
            kfd_id.iter().try_for_each(|it| write!(f, " kfdId={it}"))?;
            burst_mib.iter().try_for_each(|it| write!(f, " burstMiB={it}"))?;
            patience_seconds.iter().try_for_each(|it| write!(f, " patienceSeconds={it}"))?;
            writeln!(f, "{}", if *is_frozen { " frozen=1" } else { "" })
        })
    }
}

impl FromStr for Limits {
    type Err = BadLine;

    fn from_str(text: &str) -> Result<Self, BadLine> {
        let mut lines = text.lines();
        if lines.next() != Some(HEADER) {
            return Err(BadLine(1));
        }
        let cards = lines.zip(2..).map(|(line, number)| card(line).ok_or(BadLine(number)));
        Ok(Self { cards: cards.collect::<Result<_, _>>()? })
    }
}

fn card(line: &str) -> Option<CardLimit> {
    let value = |key| line.split(' ').find_map(|pair| pair.strip_prefix(key));
    Some(CardLimit {
        id: value("id=")?.to_owned(),
        memory_mib: value("memoryMiB=")?.parse().ok()?,
        compute_thousandths: value("computeThousandths=")?.parse().ok()?,
        ceiling_thousandths: value("ceilingThousandths=").map(str::parse).transpose().ok()?,
        compute_units: value("computeUnits=").map(String::from),
        priority: value("priority=").map(str::parse).transpose().ok()?,
        kfd_id: value("kfdId=").map(str::parse).transpose().ok()?,
        burst_mib: value("burstMiB=").map(str::parse).transpose().ok()?,
        is_frozen: value("frozen=").is_some(),
        patience_seconds: value("patienceSeconds=").map(str::parse).transpose().ok()?,
    })
}
