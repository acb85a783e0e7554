//! A card in `dra` mode takes only claims, and an unfit one takes none.

use aliquot_sim::Process;
use xtask::shell::Run;

use super::*;
use crate::testbed::two_cards;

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
    testbed.await_event("fir", "is unavailable");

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
    testbed.await_event("whole", "needs the whole of one card");
    let has_shrunk =
        || Ok((sliced(&testbed)?[1]["capacity"]["memory"]["value"] == "20000Mi").then_some(()));
    testbed.until("the foreign use to be kept from claims", has_shrunk).unwrap();
    testbed.shell("kubectl delete pod fir; kubectl delete pod oak");
    testbed.await_pods("whole to run", |all| pods::names_running(all) == ["whole"]);
    assert_eq!(minors(&testbed, "whole", "main"), [0]);
    assert!(Report::of(&testbed, "whole", "main").lines("preload").is_empty());
}

#[test]
fn a_card_changes_its_mode_under_its_pods() {
    let Some(testbed) = start(&default_setup(crate::testbed::one_card(24000))) else { return };
    let elm = testbed.run(&simple("elm", "nvidia.com/gpumem=6000"));
    testbed.install(&["gpus.cards[0].mode=dra".into()]).unwrap();
    testbed.await_output("top", |it| it.contains("DRA"));
    let oak = run(&testbed, &claimant("oak", "memory=6000Mi"));
    testbed.apply(&simple("fir", "nvidia.com/gpumem=6000").to_string()).unwrap();
    testbed.await_pods("fir to wait", |all| xtask::examples::why_waiting(&all[1]).is_some());

    testbed.install(&["gpus.cards[0].mode=shared".into()]).unwrap();
    let all = testbed.await_pods("fir to run", |all| pods::running(all) == 3);
    [elm, oak].iter().for_each(|pod| pods::assert_is_undisturbed(pod, &all));
}
