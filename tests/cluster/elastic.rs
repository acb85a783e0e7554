//! Running shares are resized, free memory is borrowed, and idle pods give way.

use aliquot_sim::Process;
use aliquot_usage::Limits;
use serde_json::{Value, json};
use xtask::shell::Run;

use crate::limiter::{START, cuda_pod, install_worker};
use crate::pods::{self, simple};
use crate::testbed::{Testbed, one_card, setup};

const OUT_OF_MEMORY: u32 = 2;

/// A pod whose one process takes calls for as long as it runs.
struct Program<'a> {
    testbed: &'a Testbed,
    pod: Value,
    pid: u32,
}

impl<'a> Program<'a> {
    fn start(testbed: &'a Testbed, name: &str, mib: u64, annotations: Value) -> Self {
        let mut manifest = cuda_pod(name, &format!("nvidia.com/gpumem={mib}"), &[START]);
        manifest["metadata"]["annotations"] = annotations;
        let pod = testbed.run(&manifest);
        let program = Self { testbed, pid: testbed.pid_of(&pod), pod };
        assert_eq!(program.code(0), 0);
        program
    }

    fn codes(&self) -> Vec<u32> {
        let log = self.testbed.kubectl(&["logs", pods::name(&self.pod)]).unwrap();
        log.lines().filter_map(|it| it.split(' ').next()?.parse().ok()).collect()
    }

    fn code(&self, at: usize) -> u32 {
        self.testbed.until("the worker's answer", || Ok(self.codes().get(at).copied())).unwrap()
    }

    fn call(&self, line: &str) -> u32 {
        let at = self.codes().len();
        self.testbed.shell(&format!("echo '{line}' > /proc/{}/fd/0", self.pid));
        self.code(at)
    }

    fn allocate(&self, mib: u64) -> u32 {
        self.call(&format!("cuMemAlloc_v2 &p {}", mib << 20))
    }

    fn cap(&self) -> u64 {
        let text = self.testbed.shell(&format!("cat /proc/{}/root/etc/aliquot/limits", self.pid));
        text.parse::<Limits>().unwrap().cards[0].memory_mib
    }

    /// Waits for its share to meet `condition`, and checks at each look that it covers the cap.
    fn await_share(&self, what: &str, condition: impl Fn(aliquot_model::Share) -> bool) {
        let look = || {
            let (before, pod) = (self.cap(), self.testbed.get(&["pod", pods::name(&self.pod)])?);
            let share = pods::assignment(&pod).containers["main"][0].share;
            assert!(before.min(self.cap()) <= share.memory.0, "a cap is above {share:?}");
            Ok(condition(share).then_some(()))
        };
        self.testbed.until(what, look).unwrap();
    }
}

#[track_caller]
fn assert_not_resized(testbed: &Testbed, words: &str, cause: &str) {
    let refusal = testbed.aliquot(&format!("resize {words}")).read().unwrap_err().to_string();
    assert!(refusal.contains(cause), "{refusal}");
}

#[test]
fn a_running_process_gets_more_memory_and_a_waiting_pod_what_it_gives_back() {
    let Some(testbed) = Testbed::shared(&setup(one_card(24000))) else { return };
    install_worker(&testbed);
    let oak = Program::start(&testbed, "oak", 4096, json!({}));
    testbed.run(&simple("elm", "nvidia.com/gpumem=12000"));
    assert_eq!(oak.allocate(6000), OUT_OF_MEMORY);
    let said = testbed.aliquot("resize oak --memory 8Gi --compute 40").read().unwrap();
    assert!(said.contains("has 8192 MiB and 40% of the compute"), "{said}");
    assert_eq!([oak.allocate(6000), oak.allocate(3000)], [0, OUT_OF_MEMORY]);
    testbed.await_event("oak", "has 8192 MiB");

    assert_not_resized(
        &testbed,
        "oak --memory 13Gi",
        "at most 12000 MiB and 100% for the pod, as the rest is held by elm",
    );
    assert_not_resized(&testbed, "oak --memory 30Gi", "has a card of only 24000 MiB");
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpus"},
        "spec": {"hard": {"limits.nvidia.com/gpumem": "21000"}}});
    testbed.apply(&quota.to_string()).unwrap();
    testbed.await_output("top quotas", |it| it.contains("20192"));
    assert_not_resized(&testbed, "oak --memory 10Gi", "quota");
    assert_not_resized(&testbed, "oak --memory 2Gi", "still uses more than 2048 MiB");
    testbed.kubectl(&["delete", "quota", "gpus"]).unwrap();

    let waiting = simple("fir", "nvidia.com/gpumem=9000");
    testbed.apply(&waiting.to_string()).unwrap();
    testbed.await_event("fir", "3808 MiB of memory free");
    assert_eq!(oak.cap(), 8192, "a shrink takes nothing that is in use");
    assert_eq!(oak.call("cuMemFree_v2 $p"), 0);
    testbed.run(&waiting);
    assert_eq!([oak.allocate(2000), oak.allocate(1500)], [OUT_OF_MEMORY, 0]);
    pods::assert_is_undisturbed(&oak.pod, &testbed.pods().unwrap());
}

/// The seeded simulation has the orders of events that are too brief to hit here.
#[test]
fn no_death_of_the_scheduler_and_the_agent_leaves_a_cap_above_its_booking() {
    let Some(testbed) = Testbed::with_node(&setup(one_card(24000))) else { return };
    install_worker(&testbed);
    let oak = Program::start(&testbed, "oak", 4096, json!({}));
    let kill_both = || {
        let pods = testbed.get(&["pods", "-n=aliquot"]).unwrap();
        let all = pods["items"].as_array().unwrap().iter();
        let statuses = all.filter_map(|it| it["status"]["containerStatuses"].as_array()).flatten();
        // One that was killed a moment ago may not be back yet.
        let running = statuses.filter(|it| it["state"]["running"].is_object());
        for status in running.filter(|it| it["name"] == "agent" || it["name"] == "aliquot") {
            testbed.kill_container(status);
        }
        // New pods spare the kubelet's growing pauses.
        let selector = "-l=app.kubernetes.io/component in (agent,scheduler)";
        testbed.kubectl(&["delete", "pods", "-n=aliquot", selector]).unwrap();
    };
    for mib in [8192, 2048] {
        let wish = format!("aliquot.dev/resize=main: memory={mib}");
        testbed.kubectl(&["annotate", "--overwrite", "pod", "oak", &wish]).unwrap();
        kill_both();
        oak.await_share("it to be booked", |it| it.cap().memory.0 == mib);
        testbed.await_scheduler().unwrap();
        kill_both();
        oak.await_share("it to be done", |it| it.memory.0 == mib && it.resize_to.is_none());
        testbed.await_scheduler().unwrap();
        assert_eq!(oak.cap(), mib);
    }
    pods::assert_is_undisturbed(&oak.pod, &testbed.pods().unwrap());
}

#[test]
fn an_owner_gets_all_its_memory_back_and_only_the_borrower_is_evicted() {
    let Some(testbed) = Testbed::shared(&setup(one_card(24000))) else { return };
    install_worker(&testbed);
    let may_borrow = json!({"aliquot.dev/memory-limit": "16Gi"});
    let owner = Program::start(&testbed, "owner", 16000, json!({}));
    let modest = Program::start(&testbed, "modest", 4000, may_borrow.clone());
    let borrower = Program::start(&testbed, "borrower", 4000, may_borrow);
    assert_eq!(modest.allocate(3000), 0);
    testbed.until("leave to borrow", || Ok((borrower.allocate(14000) == 0).then_some(()))).unwrap();
    assert_eq!(borrower.allocate(2500), OUT_OF_MEMORY, "that is past its limit");

    assert_eq!(owner.allocate(15700), 0);
    testbed.await_event("borrower", "a pod that booked that memory needs it");
    let left = testbed.await_pods("the borrower to go", |all| all.len() == 2);
    [owner, modest].iter().for_each(|it| pods::assert_is_undisturbed(&it.pod, &left));
}

#[test]
fn only_an_idle_pod_that_opted_in_gives_way_and_only_to_a_pod_that_waits() {
    let mut machine = one_card(24000);
    let Some(testbed) = Testbed::with_node(&setup(machine.clone())) else { return };
    let run = |name, allowed: Option<&str>| {
        let mut pod = simple(name, "nvidia.com/gpumem=8000");
        pod["metadata"]["annotations"] =
            json!(allowed.map(|it| json!({"aliquot.dev/reclaim-when-idle": it})));
        testbed.run(&pod)
    };
    let (busy, kept, notebook) =
        (run("busy", None), run("kept", Some("never")), run("notebook", None));
    let process =
        |pod, busy_percent| Process { pid: testbed.pid_of(pod), memory_mib: 500, busy_percent };
    machine.gpus[0].set("processes", json!([process(&busy, 60), process(&notebook, 0)]));
    testbed.change_machine(&machine).unwrap();
    testbed.await_output("top pods --idle-for 10s --sort-by idle", |it| {
        it.contains("IDLE")
            && it.contains("/notebook")
            && it.contains("/kept")
            && !it.contains("/busy")
    });
    assert!(testbed.scrape("agent").contains("aliquot_container_idle_seconds{"));

    testbed
        .kubectl(&["annotate", "namespace", "default", "aliquot.dev/reclaim-when-idle=10s"])
        .unwrap();
    testbed.await_event("notebook", "its GPU is idle");
    let is_offered = || {
        let report = aliquot_cluster::node::report(&serde_json::from_value(
            testbed.get(&["node", "ash"])?["metadata"].take(),
        )?)?;
        Ok(Some(report.idle).filter(|it| !it.is_empty()))
    };
    let offered = testbed.until("its room to be on offer", is_offered).unwrap();
    assert_eq!(json!(offered), json!([notebook["metadata"]["uid"]]));
    pods::assert_is_undisturbed(&notebook, &testbed.pods().unwrap());

    run("job", Some("never"));
    testbed.await_event("notebook", "as it was idle");
    testbed.apply(&simple("late", "nvidia.com/gpumem=8000").to_string()).unwrap();
    testbed.await_event("late", "0 MiB of memory free");
    let now = testbed.pods().unwrap();
    [busy, kept].iter().for_each(|it| pods::assert_is_undisturbed(it, &now));
}
