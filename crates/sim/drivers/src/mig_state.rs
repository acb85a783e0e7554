//! What programs have changed of the cards' MIG modes and instances. It is kept in `mig.state`, in
//! the form of the machine's facts, and goes over them. Removing that file is a reboot.

use std::collections::HashMap;
use std::fs;

use crate::facts;

const FACTS: &str = "nvml.facts";
const STATE: &str = "mig.state";

pub type Facts = HashMap<String, String>;

/// The card that a fact of a mode or an instance is of.
fn card_of(path: &str) -> Option<&str> {
    let (card, rest) = path.strip_prefix("gpus/")?.split_once('/')?;
    (rest == "mig_mode" || rest.starts_with("mig_devices/")).then_some(card)
}

fn current() -> Option<Facts> {
    let (mut all, state) = (facts::read(FACTS)?, facts::read(STATE).unwrap_or_default());
    all.retain(|path, _| {
        card_of(path).is_none_or(|it| !state.contains_key(&format!("gpus/{it}/mig_mode")))
    });
    all.extend(state);
    Some(all)
}

/// Returns whether the driver is loaded.
pub fn reload() -> bool {
    facts::set(current())
}

/// Adds one to a count that is kept with the state, and returns it.
pub fn count(all: &mut Facts, name: &str) -> u32 {
    let path = format!("counts/{name}");
    let next = all.get(&path).and_then(|it| it.parse().ok()).unwrap_or(0) + 1;
    all.insert(path, next.to_string());
    next
}

/// Makes a change that the driver has accepted. On a machine with `dies_at_each_change` the caller
/// is killed just before it, and at its next try just after it.
pub fn change(edit: impl FnOnce(&mut Facts)) {
    let mut all = current().unwrap_or_default();
    let deaths = all.contains_key("dies_at_each_change").then(|| count(&mut all, "deaths"));
    if deaths.is_none_or(|it| it.is_multiple_of(2)) {
        edit(&mut all);
    }
    let kept =
        all.iter().filter(|(path, _)| card_of(path).is_some() || path.starts_with("counts/"));
    let text: String = kept.map(|(path, value)| [path, "=", value, "\n"].concat()).collect();
    if let Some((draft, file)) = facts::file("mig.draft").zip(facts::file(STATE)) {
        _ = fs::write(&draft, text).and_then(|()| fs::rename(draft, file));
    }
    if deaths.is_some() {
        std::process::exit(137);
    }
    reload();
}
