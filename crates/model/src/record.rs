//! The versioned JSON that Aliquot keeps in annotations and files.
//!
//! A reader ignores fields that it does not know, so adding one needs no new version.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Problem;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.problem())]
pub enum RecordError {
    Malformed { name: &'static str, cause: String },
    Version { name: &'static str, found: u32, known: u32 },
}

impl RecordError {
    pub fn problem(&self) -> Problem {
        match self {
            Self::Malformed { name, cause } => {
                Problem::without_remedy(format!("{name} is unreadable: {cause}"))
            }
            Self::Version { name, found, known } => Problem::new(
                format!("{name} has version {found}, and this Aliquot reads version {known}"),
                "upgrade it",
            ),
        }
    }
}

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

pub trait Record: Serialize + DeserializeOwned {
    /// Its annotation or file.
    const NAME: &'static str;
    const VERSION: u32;

    /// Says what is wrong with a record that has the right shape.
    fn flaw(&self) -> Option<String> {
        None
    }

    fn versioned(&self) -> impl Serialize {
        Versioned { version: Self::VERSION, body: self }
    }

    fn encode(&self) -> String {
        // Only a map with keys that are not strings can fail, and no record has one.
        serde_json::to_string(&self.versioned()).unwrap_or_default()
    }

    fn decode(text: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        let name = Self::NAME;
        let malformed = |cause: String| RecordError::Malformed { name, cause };
        let unparsed = |error: serde_json::Error| malformed(error.to_string());
        let Header { version } = serde_json::from_str(text).map_err(unparsed)?;
        if version != Self::VERSION {
            return Err(RecordError::Version { name, found: version, known: Self::VERSION });
        }
        let record: Self = serde_json::from_str(text).map_err(unparsed)?;
        record.flaw().map_or(Ok(record), |cause| Err(malformed(cause)))
    }
}
