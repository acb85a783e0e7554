//! A running container keeps its cap and its room, whatever becomes of its files or its pod.

use serde_json::json;

use crate::limiter::{START, cuda_pod, fill, install_worker};
use crate::pods::{self, Report, simple};
use crate::testbed::{Testbed, one_card, setup};

#[test]
fn lost_limits_come_back_and_a_deleted_pods_room_is_kept_until_its_containers_end() {
    let mut machine = one_card(24000);
    machine.gpus[0].set("memory_reserved_bytes", 480 << 20);
    let mut setup = setup(machine);
    setup.values = vec!["gpus.hardComputeCap=true".into()];
    let Some(testbed) = Testbed::with_node(&setup) else { return };
    install_worker(&testbed);
    let oak = testbed.run(&cuda_pod("oak", "nvidia.com/gpumem=2000", &[START]));
    let root = format!("/proc/{}/root", testbed.pid_of(&oak));
    let limits = || testbed.shell(&format!("cat {root}/etc/aliquot/limits || true"));
    let (given, filled) = (limits(), fill(&testbed, "oak", START));
    assert!(given.contains("memoryMiB=1960") && filled.starts_with("2 1"), "{given}{filled}");

    // `/run` is noexec here, which a container in a user namespace could not undo.
    let device = |path: &str| testbed.shell(&format!("stat -c %d {path}"));
    assert_eq!(device(&format!("{root}/etc/aliquot/*.so")), device("/var/lib"));

    for damage in
        ["for it in /run/aliquot/*/limits; do echo junk > $it; done", "rm -r /run/aliquot"]
    {
        testbed.shell(damage);
        let is_back = || {
            Ok((limits() == given && fill(&testbed, "oak", START).starts_with("2 1")).then_some(()))
        };
        testbed.until(&format!("the cap to hold again after `{damage}`"), is_back).unwrap();
    }
    assert_eq!(
        testbed.shell(&format!("touch {root}/etc/aliquot/limits 2>&1 | grep -c Read-only")),
        "1\n"
    );

    // The shares add up to the card's nominal size.
    let elm = simple("elm", "nvidia.com/gpumem=22000 nvidia.com/gpucores=30");
    let elm = testbed.run(&pods::with_image(elm, xtask::image::STATIC));
    let card = Report::of(&testbed, "elm", "main").limits().unwrap().cards.remove(0);
    assert_eq!((card.memory_mib + 1960, card.ceiling_thousandths), (24000 - 480, Some(300)));

    // Its program is static, and so has no limiter.
    let why = "no program in it has loaded the limiter";
    testbed.await_output("top", |it| it.contains(&format!("as {why}: default/elm.")));
    testbed.await_output("explain elm -o=json", |it| it.contains(why));
    testbed.await_output("doctor", |it| {
        it.contains("warning [unenforced] on ash: a container of default/elm is")
    });
    let metrics = testbed.scrape("agent");
    let enforced = metrics.lines().filter(|it| it.starts_with("aliquot_container_share_enforced"));
    let mut enforced: Vec<_> =
        enforced.map(|it| (it.contains("\"oak\""), it.contains("} 1"))).collect();
    enforced.sort();
    assert_eq!(enforced, [(false, false), (true, true)], "{metrics}");

    testbed.aliquot("cordon ash 0").output().unwrap();
    assert_eq!(testbed.aliquot_json("explain elm")["refusals"], json!([]), "its own node");
    testbed.aliquot("uncordon ash 0").output().unwrap();

    // With its shim stopped, elm's container outlives its pod for as long as this test wants.
    let shim = testbed.shell(&format!("cut -d' ' -f4 /proc/{}/stat", testbed.pid_of(&elm)));
    testbed.shell(&format!("kill -STOP {}; kubectl delete pod elm --force", shim.trim()));
    testbed.apply(&simple("fir", "nvidia.com/gpumem=20000").to_string()).unwrap();
    testbed.await_event("fir", "is still in use by the containers of a deleted pod");
    testbed.shell(&format!("kill -CONT {shim}"));
    let all = testbed.await_pods("fir to run", |all| pods::names_running(all) == ["fir", "oak"]);
    pods::assert_is_undisturbed(&oak, &all);
}
