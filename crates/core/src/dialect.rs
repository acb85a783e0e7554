//! Reads a container's resource limits in the dialects that users already write.
//!
//! A dialect is a row of data. Each keeps its own units and defaults, and all become an [`Ask`].

use std::ops::RangeInclusive;

use crate::inventory::Vendor;
use crate::profile::Profile;
use crate::quantity::{Quantity, QuantityError};
use crate::request::{Ask, Memory};
use crate::units::{Compute, Mib};

pub struct Dialect {
    pub vendor: Vendor,
    /// The number of cards. It is the one resource that the agent advertises, as slots.
    pub count: &'static str,
    memory: &'static str,
    memory_percent: Option<&'static str>,
    compute: &'static str,
    /// Whether amounts with no count mean one card.
    implies_count: bool,
    /// The compute of a request that gives only memory.
    default_compute: Compute,
    /// Compute outside this range is refused. Within it, more than 100 is cut to 100.
    compute_percents: RangeInclusive<u128>,
}

pub static DIALECTS: [Dialect; 2] = [
    Dialect {
        vendor: Vendor::Nvidia,
        count: "nvidia.com/gpu",
        memory: "nvidia.com/gpumem",
        memory_percent: Some("nvidia.com/gpumem-percentage"),
        compute: "nvidia.com/gpucores",
        implies_count: true,
        default_compute: Compute::NONE,
        compute_percents: 0..=u128::MAX,
    },
    Dialect {
        vendor: Vendor::Amd,
        count: "amd.com/gpu",
        memory: "amd.com/gpumem",
        memory_percent: None,
        compute: "amd.com/gpucores",
        implies_count: false,
        default_compute: Compute::WHOLE,
        compute_percents: 1..=100,
    },
];

/// No card has this many MiB, and `1M` is the least that anyone writes as bytes.
const MEANT_AS_BYTES: u128 = 1_000_000;

/// Whether Aliquot reads this resource.
pub fn is_ours(resource: &str) -> bool {
    let mut fixed = DIALECTS.iter().flat_map(|dialect| dialect.amounts().chain([dialect.count]));
    fixed.any(|name| name == resource) || Profile::of_resource(resource).is_some()
}

/// Why a container's limits cannot be honoured. Users read these at `kubectl apply`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{resource}: {cause}")]
pub struct Refusal {
    pub resource: String,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Quantity(#[from] QuantityError),
    #[error("{written} has a fraction; write a whole number")]
    Fraction { written: String },
    #[error(
        "{written} is not a number of cards; write a whole number, and ask for part of a card with {memory}"
    )]
    NotACount { written: String, memory: &'static str },
    #[error("{written} looks like bytes, but this resource counts MiB; write {mebibytes}")]
    Bytes { written: String, mebibytes: u128 },
    #[error("{percent} is not a percentage of one card; write a number from 1 to 100")]
    Percent { percent: u128 },
    #[error("it has no effect without {count}; add `{count}: 1`")]
    NoCount { count: &'static str },
    #[error("the container also asks for {other}; use one container for each")]
    TwoDialects { other: String },
}

/// What one container's limits mean.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub ask: Option<Ask>,
    /// A count of 1 that the limits imply but lack. The kubelet calls no plugin without it.
    pub missing_count: Option<&'static str>,
    /// What is valid, but probably not what its author meant.
    pub warnings: Vec<String>,
}

/// Reads a container's limits, given as resource names and quantities.
pub fn read<'a>(
    limits: impl Iterator<Item = (&'a str, &'a str)> + Clone,
) -> Result<Reading, Refusal> {
    let limit =
        |wanted: &str| limits.clone().find(|(name, _)| *name == wanted).map(|(_, text)| text);
    let by_dialect = DIALECTS.iter().map(|dialect| Ok((dialect.count, dialect.read(&limit)?)));
    let by_profile =
        limits.clone().filter_map(|(name, _)| Some((name, Profile::of_resource(name)?)));
    let by_profile = by_profile.map(|(name, (vendor, profile))| {
        let count = field(&limit, name, |text| Dialect::of(vendor).card_count(text))?;
        let ask =
            count.filter(|count| *count > 0).map(|count| Ask::whole(vendor, Some(profile), count));
        Ok((name, Reading { ask, ..Reading::default() }))
    });

    let (mut merged, mut spoken) = (Reading::default(), None::<&str>);
    for read in by_dialect.chain(by_profile) {
        let (resource, reading) = read?;
        merged.warnings.extend(reading.warnings);
        if reading.ask.is_some() {
            if let Some(other) = spoken.replace(resource) {
                return Err(Refusal {
                    resource: resource.into(),
                    cause: Cause::TwoDialects { other: other.into() },
                });
            }
            (merged.ask, merged.missing_count) = (reading.ask, reading.missing_count);
        }
    }
    Ok(merged)
}

impl Dialect {
    /// The dialect whose count is the vendor's own resource.
    pub fn of(vendor: Vendor) -> &'static Self {
        &DIALECTS[usize::from(vendor == Vendor::Amd)]
    }

    /// The resources that only the books can count, and that kube-scheduler must leave to us.
    pub fn amounts(&self) -> impl Iterator<Item = &'static str> {
        [Some(self.memory), self.memory_percent, Some(self.compute)].into_iter().flatten()
    }

    fn read<'a>(&self, limit: &impl Fn(&str) -> Option<&'a str>) -> Result<Reading, Refusal> {
        let mut reading = Reading::default();
        let count = field(limit, self.count, |text| self.card_count(text))?;
        let amount = field(limit, self.memory, mebibytes)?.filter(|amount| *amount > Mib(0));
        let percent = match self.memory_percent {
            Some(resource) => field(limit, resource, |text| percentage(text, &(0..=100)))?,
            None => None,
        }
        .filter(|percent| *percent > 0);
        let compute = field(limit, self.compute, |text| percentage(text, &self.compute_percents))?;

        let first_amount = (amount.map(|_| self.memory))
            .or(percent.and(self.memory_percent))
            .or(compute.filter(|percent| *percent > 0).map(|_| self.compute));
        let count = match (count, first_amount) {
            (None | Some(0), None) => return Ok(reading),
            (Some(0), Some(resource)) => {
                reading.warnings.push(format!("{resource} is ignored, as {} is 0", self.count));
                return Ok(reading);
            }
            (Some(count), _) => count,
            (None, Some(_)) if self.implies_count => {
                reading.missing_count = Some(self.count);
                1
            }
            (None, Some(resource)) => {
                return Err(Refusal {
                    resource: resource.into(),
                    cause: Cause::NoCount { count: self.count },
                });
            }
        };

        if let (Some(_), Some(resource)) = (amount, percent.and(self.memory_percent)) {
            reading.warnings.push(format!("{resource} is ignored, as {} is set", self.memory));
        }
        if compute > Some(100) {
            reading.warnings.push(format!("{} is per card, so it is cut to 100", self.compute));
        }
        let memory = amount.map(Memory::Amount).or(percent.map(Memory::Percent));
        let memory = memory.unwrap_or(Memory::ALL);
        let compute = match compute {
            Some(percent) => Compute::from_percent(percent.min(100)),
            None if memory == Memory::ALL => Compute::WHOLE,
            None => self.default_compute,
        };
        reading.ask = Some(Ask { vendor: self.vendor, profile: None, count, memory, compute });
        Ok(reading)
    }

    fn card_count(&self, text: &str) -> Result<u32, Cause> {
        let count = text.parse::<Quantity>()?.whole().and_then(|count| count.try_into().ok());
        count.ok_or_else(|| Cause::NotACount { written: text.to_owned(), memory: self.memory })
    }
}

fn field<'a, T>(
    limit: &impl Fn(&str) -> Option<&'a str>,
    resource: &str,
    parse: impl Fn(&str) -> Result<T, Cause>,
) -> Result<Option<T>, Refusal> {
    limit(resource)
        .map(parse)
        .transpose()
        .map_err(|cause| Refusal { resource: resource.into(), cause })
}

fn whole(text: &str) -> Result<u128, Cause> {
    text.parse::<Quantity>()?.whole().ok_or_else(|| Cause::Fraction { written: text.to_owned() })
}

fn mebibytes(text: &str) -> Result<Mib, Cause> {
    let value = text.parse::<Quantity>()?.thousandths() / 1000;
    match u64::try_from(value) {
        Ok(count) if value < MEANT_AS_BYTES => whole(text).map(|_| Mib(count)),
        _ => {
            let mebibytes = value.div_ceil(Mib::BYTES.into());
            Err(Cause::Bytes { written: text.to_owned(), mebibytes })
        }
    }
}

fn percentage(text: &str, allowed: &RangeInclusive<u128>) -> Result<u8, Cause> {
    let percent = whole(text)?;
    if !allowed.contains(&percent) {
        return Err(Cause::Percent { percent });
    }
    Ok(percent.try_into().unwrap_or(u8::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads limits written as `gpu=1 gpumem=3k` under one vendor's prefix.
    fn limits(prefix: &str, written: &'static str) -> Result<Reading, Refusal> {
        let pairs = written.split(' ').filter_map(|pair| pair.split_once('='));
        let pairs: Vec<_> = pairs.map(|(name, text)| (format!("{prefix}{name}"), text)).collect();
        read(pairs.iter().map(|(name, text)| (name.as_str(), *text)))
    }

    fn meaning(prefix: &str, written: &'static str) -> Option<(u32, Memory, u32)> {
        limits(prefix, written).unwrap().ask.map(|ask| (ask.count, ask.memory, ask.compute.0))
    }

    fn amount(mebibytes: u64) -> Memory {
        Memory::Amount(Mib(mebibytes))
    }

    #[test]
    fn nvidia_limits_mean_what_they_mean_to_hami() {
        let cases = [
            ("", None),
            ("gpu=0", None),
            ("gpu=0 gpumem=3000", None),
            ("gpumem=0", None),
            ("gpu=2", Some((2, Memory::ALL, 1000))),
            ("gpu=1 gpumem=0", Some((1, Memory::ALL, 1000))),
            ("gpu=2 gpumem=3k gpucores=30", Some((2, amount(3000), 300))),
            ("gpu=1 gpumem=4Ki", Some((1, amount(4096), 0))),
            ("gpumem=3000", Some((1, amount(3000), 0))),
            ("gpucores=30", Some((1, Memory::ALL, 300))),
            ("gpu=1 gpumem-percentage=20", Some((1, Memory::Percent(20), 0))),
            ("gpu=1 gpumem-percentage=100", Some((1, Memory::ALL, 1000))),
            ("gpu=1 gpumem-percentage=0", Some((1, Memory::ALL, 1000))),
            ("gpu=1 gpumem=500 gpumem-percentage=100", Some((1, amount(500), 0))),
            ("gpu=1 gpumem=500 gpucores=100", Some((1, amount(500), 1000))),
            ("gpu=1 gpumem=500 gpucores=300", Some((1, amount(500), 1000))),
        ];
        for (written, expected) in cases {
            assert_eq!(meaning("nvidia.com/", written), expected, "{written}");
        }
    }

    #[test]
    fn an_amd_request_takes_all_the_compute_unless_it_says_otherwise() {
        assert_eq!(meaning("amd.com/", "gpu=1 gpumem=16Ki"), Some((1, amount(16384), 1000)));
        assert_eq!(
            meaning("amd.com/", "gpu=1 gpumem=100 gpucores=25"),
            Some((1, amount(100), 250))
        );
    }

    #[test]
    fn a_profile_is_asked_for_whole_and_alone() {
        let ask = limits("nvidia.com/", "mig-3g.20gb=2 mig-1g.5gb=0").unwrap().ask.unwrap();
        assert_eq!(ask, Ask::whole(Vendor::Nvidia, ask.profile, 2));
        assert_eq!(ask.profile.unwrap().to_string(), "3g.20gb");
        for written in ["mig-3g.20gb=1 gpumem=100", "mig-3g.20gb=1 mig-1g.5gb=1"] {
            assert!(matches!(
                limits("nvidia.com/", written).unwrap_err().cause,
                Cause::TwoDialects { .. }
            ));
        }
    }

    #[test]
    fn only_a_missing_count_is_filled_in() {
        let missing = |written| limits("nvidia.com/", written).unwrap().missing_count;
        assert_eq!(missing("gpumem-percentage=5"), Some("nvidia.com/gpu"));
        assert_eq!(missing("gpu=1 gpumem=5"), None);
        assert_eq!(missing("gpu=0 gpumem=5"), None);
    }

    #[test]
    fn a_refusal_names_the_resource_and_what_to_write() {
        let cases = [
            ("nvidia.com/", "gpumem=16Gi", "nvidia.com/gpumem: 16Gi", "write 16384"),
            ("nvidia.com/", "gpumem=512Mi", "nvidia.com/gpumem: 512Mi", "write 512"),
            ("nvidia.com/", "gpumem=16G", "nvidia.com/gpumem: 16G", "write 15259"),
            ("nvidia.com/", "gpumem=0.1Gi", "nvidia.com/gpumem: 0.1Gi", "write 103"),
            ("nvidia.com/", "gpumem=1.5", "nvidia.com/gpumem: 1.5", "a whole number"),
            (
                "nvidia.com/",
                "gpumem-percentage=101",
                "nvidia.com/gpumem-percentage: 101",
                "1 to 100",
            ),
            (
                "nvidia.com/",
                "gpumem-percentage=276",
                "nvidia.com/gpumem-percentage: 276",
                "1 to 100",
            ),
            ("nvidia.com/", "gpu=500m", "nvidia.com/gpu: 500m", "with nvidia.com/gpumem"),
            ("amd.com/", "gpu=1 gpumem=4Gi", "amd.com/gpumem: 4Gi", "write 4096"),
            ("amd.com/", "gpu=1 gpucores=0", "amd.com/gpucores: 0", "1 to 100"),
            ("amd.com/", "gpumem=4000", "amd.com/gpumem:", "`amd.com/gpu: 1`"),
            ("", "nvidia.com/gpu=1 amd.com/gpu=1", "amd.com/gpu:", "one container for each"),
        ];
        for (prefix, written, start, end) in cases {
            let message = limits(prefix, written).unwrap_err().to_string();
            assert!(message.starts_with(start) && message.ends_with(end), "{written}: {message}");
        }
    }

    #[test]
    fn what_is_ignored_or_cut_gets_a_warning() {
        let warnings = |written| limits("nvidia.com/", written).unwrap().warnings.len();
        assert_eq!(warnings("gpu=1 gpumem=1 gpucores=100"), 0);
        for written in ["gpu=0 gpumem=1", "gpumem=1 gpumem-percentage=1", "gpucores=101"] {
            assert_eq!(warnings(written), 1, "{written}");
        }
    }
}
