//! Reads YAML or JSON files as `kubectl` does, and says on which line something is wrong.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{Error, Spanned};

const MAX_DEPTH: usize = 64;
const MAX_ANCHORED: usize = 100_000;

#[derive(Debug, thiserror::Error)]
#[error("{file}:{line}: {cause}")]
pub struct FileError {
    pub file: String,
    pub line: u64,
    pub cause: String,
}

/// Something wrong inside one document.
#[derive(Clone, Debug)]
pub struct Flaw {
    /// The keys and list positions that lead to it.
    path: Vec<String>,
    cause: String,
}

impl Flaw {
    /// `path` is as in `spec/containers/0`.
    pub fn new(path: &str, cause: impl ToString) -> Self {
        Self { path: Vec::new(), cause: cause.to_string() }.inside(path)
    }

    /// For a map's key, which may hold a slash.
    pub fn at_key(key: &str, cause: impl ToString) -> Self {
        Self { path: vec![key.to_owned()], cause: cause.to_string() }
    }

    pub fn inside(mut self, parent: &str) -> Self {
        self.path.splice(0..0, parent.split('/').filter(|key| !key.is_empty()).map(String::from));
        self
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if !self.path.is_empty() {
            write!(f, "{}: ", self.path.join("."))?;
        }
        f.write_str(&self.cause)
    }
}

/// Converts `value`, and adds the names of the fields that `T` does not have to `unknown`.
pub fn typed<T: DeserializeOwned>(
    value: &Value,
    unknown: &mut BTreeSet<String>,
) -> Result<T, Flaw> {
    let mut note =
        |path: serde_ignored::Path| _ = unknown.insert(path.to_string().replace("?.", ""));
    // Tracking the path slows every field, so it is done only for a value known to be wrong.
    T::deserialize(serde_ignored::Deserializer::new(value, &mut note)).or_else(|_| {
        serde_path_to_error::deserialize(value).map_err(|error| {
            let key = |segment: &_| match segment {
                serde_path_to_error::Segment::Seq { index } => index.to_string(),
                other => other.to_string(),
            };
            let mut cause = error.inner().to_string();
            if cause.ends_with("expected a string")
                && !cause.contains("map")
                && !cause.contains("sequence")
            {
                cause.push_str("; put it in quotes");
            }
            Flaw { path: error.path().iter().map(key).collect(), cause }
        })
    })
}

pub struct Source<'a> {
    name: &'a str,
    text: std::borrow::Cow<'a, str>,
}

impl<'a> Source<'a> {
    pub fn new(name: &'a str, bytes: &'a [u8]) -> Self {
        Self { name, text: encoding_rs::UTF_8.decode(bytes).0 }
    }

    /// Calls `take` with each document that is not empty.
    pub fn for_each(
        &self,
        mut take: impl FnMut(Value) -> Result<(), Flaw>,
    ) -> Result<(), FileError> {
        let error = |line, cause| FileError { file: self.name.to_owned(), line, cause };
        let mut bytes = self.text.as_bytes();
        for (number, document) in serde_saphyr::read_with_options(&mut bytes, options()).enumerate()
        {
            let document = document.map_err(|broken| {
                let line = broken.location().map_or(1, |place| place.line().max(1));
                let broken = broken.without_snippet();
                let mut cause = broken.render_with_formatter(&serde_saphyr::UserMessageFormatter);
                // The scanner has a limit of its own, which it can reach first.
                if matches!(broken, Error::Budget { breach: BudgetBreach::Depth { .. }, .. })
                    || cause.starts_with("recursion limit")
                {
                    cause = format!("a document can be nested at most {MAX_DEPTH} levels deep");
                } else if cause.contains("RecordedAnchorEvents") {
                    cause = format!("a document's anchors can hold at most {MAX_ANCHORED} values, with their aliases expanded");
                }
                error(line, cause)
            })?;
            take(document)
                .map_err(|flaw| error(self.line_of(number, &flaw.path), flaw.to_string()))?;
        }
        Ok(())
    }

    /// The line of the deepest part of `path` that the document has.
    fn line_of(&self, document: usize, path: &[String]) -> u64 {
        let mut bytes = self.text.as_bytes();
        let mut outlines =
            serde_saphyr::read_with_options::<_, Spanned<Outline>>(&mut bytes, options());
        let Some(Ok(root)) = outlines.nth(document) else { return 1 };
        let (mut line, mut outline) = (root.referenced.line(), &root.value);
        for key in path {
            let Some(child) = outline.0.iter().rfind(|(name, ..)| name == key) else { break };
            (line, outline) = (child.1, &child.2);
        }
        line
    }
}

fn options() -> serde_saphyr::Options {
    // One List can hold a whole cluster, so only the file's size bounds a document. The bounds
    // on nesting and on what aliases expand to stay.
    let budget = serde_saphyr::budget! {
        max_depth: MAX_DEPTH,
        max_recorded_anchor_events: MAX_ANCHORED,
        max_reader_input_bytes: None,
        max_documents: usize::MAX,
        max_events: usize::MAX,
        max_nodes: usize::MAX,
        max_total_scalar_bytes: usize::MAX,
        max_aliases: usize::MAX,
        max_merge_keys: usize::MAX,
        enforce_alias_anchor_ratio: false,
    };
    let duplicate_keys = serde_saphyr::DuplicateKeyPolicy::LastWins;
    serde_saphyr::options! { budget: budget, duplicate_keys: duplicate_keys, legacy_octal_numbers: true, with_snippet: false }
}

/// A document with its values left out: each key or list position, its line, and what is under it.
#[derive(Default)]
struct Outline(Vec<(String, u64, Outline)>);

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! leaves {
    ($($visit:ident($($kind:ty)?)),*) => {$(
        fn $visit<E: de::Error>(self $(, _: $kind)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> de::Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any YAML")
    }

    leaves!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<Spanned<Self>>()? {
            self.0.push((self.0.len().to_string(), item.referenced.line(), item.value));
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry::<Spanned<String>, Self>()? {
            self.0.push((key.value, key.referenced.line(), value));
        }
        Ok(self)
    }
}
