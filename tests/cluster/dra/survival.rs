//! Claims outlast the agent, the kubelet and the host, and never overlap with those before them.

use super::*;
use crate::testbed::one_card;

const PREPARED: &str = "ls /var/lib/aliquot/claims /run/cdi/aliquot-* 2>/dev/null || true";

#[test]
#[ignore = "it reboots the node"]
fn a_claim_is_kept_through_restarts_and_a_reboot_and_waits_for_its_predecessor() {
    let Some(testbed) = start(&default_setup(one_card(24000))) else { return };
    let oak = run(&testbed, &claimant("oak", "memory=20000Mi"));
    let files = testbed.shell(PREPARED);
    let status = |pod: &Value| pod["status"]["containerStatuses"][0].clone();
    let await_another = |earlier: &Value| {
        let is_new = |it: &Value| {
            pods::is_running(it) && status(it)["containerID"] != status(earlier)["containerID"]
        };
        testbed
            .await_pods("oak to start again", |all| {
                all.iter().any(|it| pods::name(it) == "oak" && is_new(it))
            })
            .pop()
            .unwrap()
    };

    // A starting kubelet deletes the slices, and registers the driver again.
    testbed.kill("agent");
    testbed.restart("kubelet").unwrap();
    run(&testbed, &claimant("elm", "memory=1000Mi"));
    pods::assert_is_undisturbed(&oak, &testbed.pods().unwrap());
    testbed.kubectl(&["delete", "pod", "elm"]).unwrap();
    testbed.kill_container(&status(&oak));
    let oak = await_another(&oak);
    assert_eq!(
        (caps(&testbed, "oak", "main"), testbed.shell(PREPARED)),
        (vec![20000], files.clone())
    );

    let mut renumbered = one_card(24000);
    renumbered.gpus[0].minor = 3;
    testbed.reboot_as(&renumbered);
    let oak = await_another(&oak);
    assert_eq!((minors(&testbed, "oak", "main"), testbed.shell(PREPARED)), (vec![3], files));

    // With its shim stopped, oak's container outlives its pod for as long as this test wants.
    let shim = testbed.shell(&format!("cut -d' ' -f4 /proc/{}/stat", testbed.pid_of(&oak)));
    testbed.apply(&pods::list(&claimant("fir", "memory=20000Mi"))).unwrap();
    testbed.shell(&format!("kill -STOP {}; kubectl delete pod oak --force", shim.trim()));
    testbed.await_event("fir", "beside those that came before it");
    testbed.shell(&format!("kill -CONT {shim}"));
    testbed.await_pods("fir to run", |all| pods::names_running(all) == ["fir"]);
    assert_eq!(caps(&testbed, "fir", "main"), [20000]);

    testbed.kubectl(&["delete", "pod", "fir"]).unwrap();
    assert_eq!(
        testbed.shell("ls /var/lib/aliquot/claims; ls /run/cdi | grep aliquot- || true"),
        ""
    );
}
