//! A card is served by slots or by DRA, and by neither while it is unfit.

use std::collections::BTreeMap;

use aliquot_model::Mode;
use aliquot_sim::Process;
use xtask::examples::why_waiting;
use xtask::shell::Run;

use super::*;
use crate::pods::deployment;
use crate::testbed::two_cards;

/// Puts only these cards in `dra` mode.
fn only(indexes: &str) -> Vec<String> {
    vec!["gpus.cards[0].mode=dra".into(), format!("gpus.cards[0].indexes={{{indexes}}}")]
}

fn await_modes(testbed: &Testbed, modes: [Mode; 2]) {
    let check = || Ok(testbed.inventory().devices.iter().map(|it| it.mode).eq(modes).then_some(()));
    testbed.until(&format!("the modes {modes:?}"), check).unwrap();
}

#[test]
fn a_burst_of_both_kinds_books_no_card_twice_and_cards_change_sides_once_empty() {
    let Some(testbed) = start(&Setup { values: only("1"), ..dra_setup(two_cards()) }) else {
        return;
    };
    let [template, by_claim] = claimant("claim", "memory=6000Mi");
    let by_slot = simple("slot", "nvidia.com/gpumem=6000");
    testbed
        .apply(&pods::list(&[template, deployment(5, &by_claim), deployment(5, &by_slot)]))
        .unwrap();
    // By each kind of pod, the cards that its containers see and the sum of their caps.
    let settled = || {
        let all = testbed.await_pods("four of each kind to run", |all| {
            let waiting = all.iter().filter(|it| why_waiting(it).is_some()).count();
            (all.len(), pods::running(all), waiting) == (10, 8, 2)
        });
        let mut sums = BTreeMap::new();
        for name in pods::names_running(&all) {
            let key =
                format!("{} {:?}", name.split('-').next().unwrap(), minors(&testbed, name, "main"));
            *sums.entry(key).or_insert(0) += caps(&testbed, name, "main")[0];
        }
        (sums.iter().map(|(key, sum)| format!("{key} {sum}")).collect::<Vec<_>>(), all)
    };
    let (sums, before) = settled();
    assert_eq!(sums, ["claim [1] 24000", "slot [0] 24000"]);

    testbed.install(&only("0")).unwrap();
    await_modes(&testbed, [Mode::Draining; 2]);
    await_sliced(&testbed, &[]);
    let scale = |name, replicas| {
        testbed.shell(&format!("kubectl scale deployment {name} --replicas={replicas}"))
    };
    scale("slot", 0);
    await_modes(&testbed, [Mode::Dra, Mode::Draining]);
    let now = testbed
        .await_pods("the fifth claim to run", |all| (all.len(), pods::running(all)) == (5, 5));
    let kept =
        before.iter().filter(|it| pods::is_running(it) && pods::name(it).starts_with("claim"));
    kept.for_each(|pod| pods::assert_is_undisturbed(pod, &now));

    scale("slot", 5);
    testbed.shell("kubectl delete pods -l app=claim");
    await_modes(&testbed, [Mode::Dra, Mode::Shared]);
    assert_eq!(settled().0, ["claim [0] 24000", "slot [1] 24000"]);
}

#[test]
fn an_unhealthy_or_cordoned_card_takes_no_new_claim() {
    let Some(testbed) = start(&dra_setup(two_cards())) else { return };
    let oak = run(&testbed, &claimant("oak", "memory=1000Mi"));
    testbed.aliquot("cordon ash 0").read().unwrap();
    let mut faulty = two_cards();
    faulty.gpus[1].set("uncorrected_ecc_errors", 1);
    testbed.change_machine(&faulty).unwrap();
    await_sliced(&testbed, &[]);
    testbed.apply(&pods::list(&claimant("fir", "memory=1000Mi"))).unwrap();
    testbed.await_event("fir", "cannot allocate all claims");

    // It comes back with a process of the host's on it.
    let mut in_use = two_cards();
    in_use.gpus[1].set("processes", json!([Process { pid: 1, memory_mib: 4000, busy_percent: 0 }]));
    testbed.change_machine(&in_use).unwrap();
    let all = testbed.await_pods("fir to run", |all| pods::running(all) == 2);
    assert_eq!([minors(&testbed, "oak", "main"), minors(&testbed, "fir", "main")], [[0], [1]]);
    pods::assert_is_undisturbed(&oak, &all);

    // The card's claims still count when it is back.
    testbed.aliquot("uncordon ash 0").read().unwrap();
    await_sliced(&testbed, &[0, 1]);
    testbed.apply(&pods::list(&claimant("whole", ""))).unwrap();
    testbed.await_event("whole", "cannot allocate all claims");
    let has_shrunk =
        || Ok((sliced(&testbed)?[1]["capacity"]["memory"]["value"] == "20000Mi").then_some(()));
    testbed.until("the foreign use to be kept from claims", has_shrunk).unwrap();
    testbed.shell("kubectl delete pod fir; kubectl delete pod oak");
    testbed.await_pods("whole to run", |all| pods::names_running(all) == ["whole"]);
    assert_eq!(minors(&testbed, "whole", "main"), [0]);
    assert!(Report::of(&testbed, "whole", "main").lines("preload").is_empty());
}
