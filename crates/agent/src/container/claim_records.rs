//! The record of each prepared claim.
//!
//! A claim's token is its UID, so preparing it again gives the same files and the same names. Its
//! record stands from prepare to unprepare, and so outlasts a pod that was deleted by force.

use std::fs;
use std::path::PathBuf;

use aliquot_devices::HostRoot;
use aliquot_devices::files::if_present;
use aliquot_model::{Claim, Record};

use super::token::Token;

/// Unlike the agent's other files they outlast a reboot, so that a claim keeps its card through one.
pub const RECORDS: &str = "/var/lib/aliquot/claims";

pub fn record(host: &HostRoot, token: &Token) -> PathBuf {
    host.locate(RECORDS).join(format!("{}.json", token.as_str()))
}

/// Those whose records can be read, and the tokens of the others.
pub fn prepared(host: &HostRoot) -> (Vec<(Token, Claim)>, Vec<Token>) {
    let (names, mut whole, mut damaged) = (host.names(RECORDS), Vec::new(), Vec::new());
    for token in names.iter().filter_map(|name| Token::parse(name.strip_suffix(".json")?)) {
        let text = if_present(fs::read_to_string(record(host, &token)));
        match text.map(|text| text.map(|it| Claim::decode(&it))) {
            Ok(None) => {}
            Ok(Some(Ok(claim))) => whole.push((token, claim)),
            _ => damaged.push(token),
        }
    }
    (whole, damaged)
}

#[cfg(test)]
mod tests {
    use aliquot_devices::files::replace;

    use super::*;

    #[test]
    fn a_damaged_record_is_named_and_hides_no_other() {
        let root = tempfile::tempdir().unwrap();
        let (host, [whole, damaged]) =
            (HostRoot::new(root.path()), [(); 2].map(|()| Token::fresh()));
        let held = crate::fixtures::claim("held", &[("gpu", "a", 1000, 10)]);
        replace(&record(&host, &whole), held.encode().as_bytes()).unwrap();
        replace(&record(&host, &damaged), b"\xff").unwrap();
        assert_eq!(prepared(&host), (vec![(whole, held)], vec![damaged]));
    }
}
