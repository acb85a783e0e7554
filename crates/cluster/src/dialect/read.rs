//! Turns one container's limits into an ask, a refusal, or neither.

use std::ops::RangeInclusive;

use aliquot_model::quantity::QuantityError;
use aliquot_model::{Ask, Compute, Memory, Mib, Profile, Quantity};

use super::set::Dialects;
use super::table::{CountImpliedBy, Dialect};

/// No card has this many units, and `1M` is the least that anyone writes as bytes.
const MEANT_AS_BYTES: u128 = 1_000_000;

/// Below this a program cannot even start, and above it there is no card.
const PLAUSIBLE_MEMORY: RangeInclusive<Mib> = Mib(100)..=Mib(512 << 10);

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
    NotACount { written: String, memory: String },
    #[error("{written} looks like bytes, but this resource counts {unit}; write {units}")]
    Bytes { written: String, unit: String, units: u128 },
    #[error("{percent} is not a percentage of one card; write a number from 1 to 100")]
    Percent { percent: u128 },
    #[error("{0} is neither part of one card nor whole cards; write 1 to 99, or a multiple of 100")]
    Hundredths(u32),
    #[error("part of a card needs its memory too; add {memory}, in {unit}")]
    NoMemory { memory: String, unit: String },
    #[error("the container also asks for {other}; use one container for each")]
    TwoDialects { other: String },
    #[error(
        "a privileged container can open every card of its node, so it cannot be held to a share; drop `privileged`, or ask for whole cards"
    )]
    Privileged,
}

/// What else about a container bears on its limits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Circumstances<'a> {
    pub is_privileged: bool,
    /// Its `GPU_CORE_UTILIZATION_POLICY`.
    pub utilization_policy: Option<&'a str>,
    /// How far its pod lets a tkestack share burst.
    pub ceiling: Option<Compute>,
}

/// What one container's limits mean.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub ask: Option<Ask>,
    /// A count of 1 that the limits imply but lack. The kubelet calls no plugin without it.
    pub missing_count: Option<String>,
    /// For the container's `CUDA_TASK_PRIORITY`. It has no bearing on placement.
    pub priority: Option<u128>,
    /// What is valid, but probably not what its author meant.
    pub warnings: Vec<String>,
}

impl Dialects {
    /// Reads a container's limits, given as resource names and quantities.
    pub fn read<'a>(
        &self,
        limits: impl Iterator<Item = (&'a str, &'a str)>,
        circumstances: Circumstances,
    ) -> Result<Reading, Refusal> {
        let limits = Limits(limits.collect());
        let (mut reading, mut asks) = (Reading::default(), Vec::new());
        for dialect in &self.0 {
            let ask = dialect.read(&limits, circumstances, &mut reading)?;
            asks.extend(ask.map(|ask| (dialect.first_named(&limits), ask)));
        }
        for (resource, _) in &limits.0 {
            let Some((vendor, profile)) = Profile::of_resource(resource) else { continue };
            let memory = self.of(vendor).next().map_or("", |row| &row.memory);
            let count = limits.get(Some(resource), |text| count(text, memory))?;
            let count = count.filter(|count| *count > 0);
            asks.extend(count.map(|count| (*resource, Ask::whole(vendor, Some(profile), count))));
        }
        match asks[..] {
            [] => {}
            [(resource, ask)] if circumstances.is_privileged && !ask.is_whole() => {
                return Err(refusal(resource, Cause::Privileged));
            }
            [(_, ask)] => reading.ask = Some(ask),
            [(other, _), (resource, _), ..] => {
                return Err(refusal(resource, Cause::TwoDialects { other: other.into() }));
            }
        }
        Ok(reading)
    }
}

struct Limits<'a>(Vec<(&'a str, &'a str)>);

impl Limits<'_> {
    fn get<T>(
        &self,
        resource: Option<&str>,
        parse: impl Fn(&str) -> Result<T, Cause>,
    ) -> Result<Option<T>, Refusal> {
        let found = self.0.iter().find(|(name, _)| Some(*name) == resource);
        found.map(|(name, text)| parse(text).map_err(|cause| refusal(name, cause))).transpose()
    }
}

/// One dialect's limits, as numbers. A memory of 0 is absent.
struct Written {
    count: Option<u32>,
    amount: Option<Mib>,
    percent: Option<u8>,
    compute: Option<u8>,
}

impl Dialect {
    fn read(
        &self,
        limits: &Limits,
        circumstances: Circumstances,
        reading: &mut Reading,
    ) -> Result<Option<Ask>, Refusal> {
        let (percent, compute) = (self.percent.as_deref(), self.compute.as_deref());
        let written = Written {
            count: limits.get(Some(&self.count), |text| count(text, &self.memory))?,
            amount: limits.get(Some(&self.memory), |text| self.amount(text))?.flatten(),
            percent: limits.get(percent, |it| percentage(it, &(0..=100)))?.filter(|it| *it > 0),
            compute: limits.get(compute, |text| percentage(text, &self.compute_percents))?,
        };
        reading.priority = limits.get(self.priority.as_deref(), whole)?.or(reading.priority);
        let Some(count) = self.count(&written, reading) else { return Ok(None) };
        let warnings = &mut reading.warnings;
        let ask = if self.counts_hundredths {
            self.by_hundredths(count, written.amount, circumstances.ceiling, warnings)?
        } else {
            self.by_cards(count, &written, circumstances, warnings)
        };
        if let Memory::Amount(amount) = ask.memory
            && written.amount.is_some()
            && !PLAUSIBLE_MEMORY.contains(&amount)
        {
            let (memory, unit) = (&self.memory, self.unit());
            warnings.push(format!("{memory} counts {unit}, so this asks for {amount} of one card"));
        }
        Ok(Some(ask))
    }

    /// `None` if the container asks for no GPU.
    fn count(&self, written: &Written, reading: &mut Reading) -> Option<u32> {
        let memory =
            written.amount.map(|_| &self.memory).or(written.percent.and(self.percent.as_ref()));
        let compute = written.compute.filter(|percent| *percent > 0).and(self.compute.as_ref());
        let is_implied = match self.count_implied_by {
            CountImpliedBy::Nothing => false,
            CountImpliedBy::Memory => memory.is_some(),
            CountImpliedBy::AnyAmount => memory.or(compute).is_some(),
        };
        match written.count {
            Some(1..) => written.count,
            None if is_implied => {
                reading.missing_count = Some(self.count.clone());
                Some(1)
            }
            _ => {
                let (ignored, count) = (memory.or(compute)?, &self.count);
                let warning = format!("it gets no GPU, as {ignored} needs {count} to be above 0");
                reading.warnings.push(warning);
                None
            }
        }
    }

    fn by_cards(
        &self,
        count: u32,
        written: &Written,
        Circumstances { utilization_policy, is_privileged, .. }: Circumstances,
        warnings: &mut Vec<String>,
    ) -> Ask {
        let amount = written.amount.map(|it| (&self.memory, Memory::Amount(it)));
        let percent = self.percent.as_ref().zip(written.percent.map(Memory::Percent));
        let (first, second) = if self.percent_wins { (percent, amount) } else { (amount, percent) };
        if let (Some((winner, _)), Some((loser, _))) = (first, second) {
            warnings.push(format!("{loser} is ignored, as {winner} is set"));
        }
        let named = first.or(second).map(|(_, memory)| memory);
        // A privileged container cannot be held to a share, so it is given none unasked.
        let default = self.default_memory.filter(|_| !is_privileged).map(Memory::Amount);
        let memory = named.or(default).unwrap_or(Memory::ALL);

        if let (Some(101..), Some(resource)) = (written.compute, &self.compute) {
            warnings.push(format!("{resource} is per card, so it is cut to 100"));
        }
        let compute = match written.compute {
            Some(percent) => Compute::from_percent(percent.min(100)),
            None if memory == Memory::ALL => Compute::WHOLE,
            None => self.default_compute,
        };
        let is_forced = utilization_policy.is_some_and(|it| it.eq_ignore_ascii_case("force"));
        let is_partial = Compute::NONE < compute && compute < Compute::WHOLE;
        if let Some(cores) = &self.compute {
            let (mem, unit) = (&self.memory, self.unit());
            if is_partial && named.or(default).is_none() {
                warnings.push(format!("{cores} alone books all of the card's memory, so no other pod can join it; add {mem}, in {unit}"));
            } else if written.compute.is_none()
                && named.is_some()
                && memory != Memory::ALL
                && compute == Compute::WHOLE
            {
                warnings.push(format!("{mem} alone books all of the card's compute, so no other pod can join it; add {cores}, in percent"));
            }
        }
        Ask {
            memory,
            compute,
            ceiling: (is_forced && is_partial).then_some(compute),
            on_pods_card: self.one_card_per_pod && count == 1 && memory != Memory::ALL,
            is_by_default: named.is_none() && written.compute.is_none() && default.is_some(),
            ..Ask::whole(self.vendor, None, count)
        }
    }

    fn by_hundredths(
        &self,
        hundredths: u32,
        amount: Option<Mib>,
        ceiling: Option<Compute>,
        warnings: &mut Vec<String>,
    ) -> Result<Ask, Refusal> {
        if hundredths.is_multiple_of(100) {
            return Ok(Ask::whole(self.vendor, None, hundredths / 100));
        }
        let refuse = |cause| refusal(&self.count, cause);
        let percent = u8::try_from(hundredths).ok().filter(|percent| *percent < 100);
        let compute = Compute::from_percent(percent.ok_or(refuse(Cause::Hundredths(hundredths)))?);
        let no_memory = || Cause::NoMemory { memory: self.memory.clone(), unit: self.unit() };
        let memory = Memory::Amount(amount.ok_or_else(|| refuse(no_memory()))?);
        if ceiling.is_some_and(|ceiling| ceiling < compute) {
            warnings.push(format!("the pod's core limit is below {}, and is ignored", self.count));
        }
        let ceiling = ceiling.unwrap_or_default().max(compute);
        let ceiling = (ceiling < Compute::WHOLE).then_some(ceiling);
        Ok(Ask { memory, compute, ceiling, ..Ask::whole(self.vendor, None, 1) })
    }

    fn amount(&self, text: &str) -> Result<Option<Mib>, Cause> {
        let (quantity, unit) = (text.parse::<Quantity>()?, self.memory_unit.get());
        let value = quantity.thousandths() / 1000;
        match u64::try_from(value) {
            Ok(units) if value < MEANT_AS_BYTES => {
                whole(text).map(|_| (units > 0).then_some(Mib(units * u64::from(unit))))
            }
            _ => {
                let units = quantity.bytes_in_units(unit);
                Err(Cause::Bytes { written: text.to_owned(), unit: self.unit(), units })
            }
        }
    }

    fn unit(&self) -> String {
        match self.memory_unit.get() {
            1 => "MiB".to_owned(),
            size => format!("blocks of {size} MiB"),
        }
    }

    fn first_named(&self, limits: &Limits) -> &str {
        let is_named = |resource: &&str| limits.0.iter().any(|(name, _)| name == resource);
        self.resources().find(is_named).unwrap_or(&self.count)
    }
}

fn refusal(resource: &str, cause: Cause) -> Refusal {
    Refusal { resource: resource.into(), cause }
}

fn count(text: &str, memory: &str) -> Result<u32, Cause> {
    let count = text.parse::<Quantity>()?.whole().and_then(|count| count.try_into().ok());
    count.ok_or_else(|| Cause::NotACount { written: text.to_owned(), memory: memory.to_owned() })
}

fn whole(text: &str) -> Result<u128, Cause> {
    text.parse::<Quantity>()?.whole().ok_or_else(|| Cause::Fraction { written: text.to_owned() })
}

fn percentage(text: &str, allowed: &RangeInclusive<u128>) -> Result<u8, Cause> {
    let percent = whole(text)?;
    if !allowed.contains(&percent) {
        return Err(Cause::Percent { percent });
    }
    Ok(percent.try_into().unwrap_or(u8::MAX))
}
