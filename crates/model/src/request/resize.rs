//! The sizes that a running pod asks for, as in `main: memory=12Gi compute=40; side: memory=1Gi`.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use itertools::Itertools;

use crate::{Amounts, Assignment, Compute, Mib, Quantity, Share};

/// What is `None` stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NewSize {
    pub memory: Option<Mib>,
    pub compute: Option<Compute>,
}

/// By container.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wish(pub BTreeMap<String, NewSize>);

/// A size with a unit, or a bare number of MiB, as in `nvidia.com/gpumem`.
pub fn memory(text: &str) -> Result<Mib, String> {
    let text = text.trim();
    let size =
        text.parse().map(Mib).ok().or_else(|| Some(text.parse::<Quantity>().ok()?.mebibytes()));
    size.filter(|it| !it.is_zero()).ok_or_else(|| {
        format!("{text:?} is not a size of 1Mi or more; write it as in 4096Mi or 4Gi")
    })
}

pub fn compute(text: &str) -> Result<Compute, String> {
    let percent = text.trim().trim_end_matches('%').parse().ok().filter(|it| *it <= 100);
    percent
        .map(Compute::from_percent)
        .ok_or_else(|| format!("{text:?} is not a whole percent from 0 to 100"))
}

impl Wish {
    /// What one of the container's shares is to be held to. A shrink that is no longer asked for is called off.
    pub fn target(&self, container: &str, share: Share) -> Amounts {
        let own = self.0.get(container).copied().unwrap_or_default();
        Amounts {
            memory: own.memory.unwrap_or(share.memory),
            compute: own.compute.unwrap_or(share.compute),
        }
    }

    /// The containers whose shares it would change.
    pub fn changes<'a>(&'a self, assignment: &'a Assignment) -> impl Iterator<Item = &'a str> {
        let all = assignment.containers.iter();
        let changed = all.filter(|(name, grants)| {
            grants.iter().any(|it| self.target(name, it.share) != it.share.cap())
        });
        changed.map(|(name, _)| name.as_str())
    }
}

impl FromStr for Wish {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed = |part: &str| {
            format!(
                "{:?} is not understood; write it as in \"main: memory=12Gi compute=40\"",
                part.trim()
            )
        };
        let mut wish = Self::default();
        for part in text.split([';', '\n']).filter(|it| !it.trim().is_empty()) {
            let (container, amounts) = part.split_once(':').ok_or_else(|| malformed(part))?;
            let size = wish.0.entry(container.trim().to_owned()).or_default();
            for amount in amounts.split([' ', ',', '\t', '\r']).filter(|it| !it.is_empty()) {
                match amount.split_once('=') {
                    Some(("memory", text)) => size.memory = Some(memory(text)?),
                    Some(("compute", text)) => size.compute = Some(compute(text)?),
                    _ => return Err(malformed(part)),
                }
            }
        }
        Ok(wish)
    }
}

impl fmt::Display for Wish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spell = |(container, NewSize { memory, compute }): (&String, &NewSize)| {
            let memory = memory.map(|it| format!(" memory={}Mi", it.0)).unwrap_or_default();
            let compute =
                compute.map(|it| format!(" compute={}", it.as_percent())).unwrap_or_default();
            format!("{container}:{memory}{compute}")
        };
        f.write_str(&self.0.iter().map(spell).join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wish_reads_as_it_is_typed_and_prints_as_it_reads() {
        let clean = "main: memory=12288Mi compute=40; side: compute=0";
        for text in [
            clean,
            " side : compute=0\r\nmain:memory=12Gi,compute=40%;",
            "main: memory=12288 compute=40;side:compute=0",
        ] {
            assert_eq!(text.parse::<Wish>().unwrap().to_string(), clean);
        }
        for (text, cause) in [
            ("memory=4Gi", "main: memory"),
            ("a: memory=4GB", "4096Mi"),
            ("a: compute=101", "0 to 100"),
            ("a: cpu=1", "not understood"),
        ] {
            assert!(text.parse::<Wish>().unwrap_err().contains(cause), "{text}");
        }
    }
}
