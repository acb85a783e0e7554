//! How a card is offered that a rule hands to Aliquot to cut, given what its driver says.

use super::settings::Settings;
use crate::hardware::mig::MigState;
use crate::{Device, MigStrategy, Mode, Place, Problem, Slicing};

impl Settings {
    /// `mig` is `None` for a card that has no MIG mode. `taken` are the instances that no pod will
    /// give back. Returns why, if the card cannot be offered as its rule asks.
    pub fn offer_slices(
        &self,
        card: &mut Device,
        mig: Option<&MigState>,
        taken: Vec<Place>,
    ) -> Option<Problem> {
        let (mode, index) = (self.cutting(card)?, card.index.0);
        let refusal = |why: &str, remedy: &str| {
            Some(Problem::new(
                format!("NVIDIA card {index} is not cut on demand, as {why}"),
                remedy,
            ))
        };
        // One rule for `auto` can then serve a whole fleet.
        let Some(MigState { is_on, needs_reset, slicing, .. }) = mig else {
            return refusal("it has no MIG mode", "leave it out of the rule")
                .filter(|_| mode == Mode::Mig);
        };
        if self.mig_strategy != MigStrategy::Mixed {
            return refusal("migStrategy is not mixed", "set it to mixed for this node");
        }
        let turn_on = format!(
            "once it is idle, label the Node nvidia.com/gpu.deploy.aliquot=paused, run `nvidia-smi -i {index} -mig 1` on the host, and remove the label"
        );
        let (why, remedy) = match (is_on, needs_reset) {
            (false, true) => ("MIG is off, and turning it on resets the card", &*turn_on),
            _ if slicing.profiles.is_empty() => {
                ("its driver lists no MIG profile", "upgrade the driver")
            }
            _ => {
                card.mode = Mode::Shared;
                self.apply_to(card);
                let mode = if *needs_reset { Mode::Mig } else { mode };
                card.cut_on_demand(mode, Slicing { taken, ..slicing.clone() });
                return None;
            }
        };
        // Or new shares would keep it from ever being idle.
        if mode == Mode::Mig && !is_on {
            (card.mode, card.slots, card.unoffered) = (Mode::Host, 0, Some(why.to_owned()));
        }
        refusal(why, remedy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{a100_slicing, cards};

    /// The card's mode and slots, whether it can be cut, and the complaint.
    fn offered(settings: &str, is_on: bool, needs_reset: bool) -> (Mode, u32, bool, String) {
        let settings: Settings = serde_json::from_str(settings).unwrap();
        let mut card = cards(&[40960]).devices.remove(0);
        card.mode = if is_on { Mode::Mig } else { Mode::Shared };
        settings.apply(&mut [&mut card], crate::Mib(1));
        let mig = MigState { is_on, needs_reset, slicing: a100_slicing(), instances: Vec::new() };
        let complaint = settings.offer_slices(&mut card, Some(&mig), Vec::new());
        (
            card.mode,
            card.slots,
            card.slicing.is_some(),
            complaint.map(|it| it.to_string()).unwrap_or_default(),
        )
    }

    #[test]
    fn the_mode_follows_demand_only_where_no_reset_is_needed() {
        let [mig, auto] = ["mig", "auto"].map(|it| format!(r#"{{"cards": [{{"mode": "{it}"}}]}}"#));
        for is_on in [true, false] {
            assert_eq!(offered(&mig, is_on, false), (Mode::Mig, 7, true, String::new()));
            assert_eq!(offered(&auto, is_on, false), (Mode::Auto, 10, true, String::new()));
        }
        assert_eq!(offered(&auto, true, true), (Mode::Mig, 7, true, String::new()));
        for (rule, mode) in [(mig, Mode::Host), (auto, Mode::Shared)] {
            let (found, _, is_cut, complaint) = offered(&rule, false, true);
            assert!(found == mode && !is_cut && complaint.contains("`nvidia-smi -i 0 -mig 1`"));
        }
    }

    #[test]
    fn no_card_is_cut_without_a_rule_or_under_another_strategy() {
        assert_eq!(offered("{}", true, false), (Mode::Mig, 0, false, String::new()));
        let (_, _, is_cut, complaint) =
            offered(r#"{"migStrategy": "single", "cards": [{"mode": "mig"}]}"#, true, false);
        assert!(!is_cut && complaint.contains("migStrategy is not mixed"), "{complaint}");
    }
}
