//! `top`, `explain`, `cordon` and `plan --live`, as an operator uses them.

use aliquot_sim::Machine;
use serde_json::{Value, json};
use xtask::shell::Run;

use crate::pods::{self, simple};
use crate::testbed::{Testbed, setup, two_cards};

fn await_placed(testbed: &Testbed, count: usize) {
    let placed = |all: &[Value]| all.iter().filter(|it| it["spec"]["nodeName"].is_string()).count();
    testbed.await_pods(&format!("{count} pods to be placed"), |all| placed(all) == count);
}

fn cards(testbed: &Testbed, words: &str) -> Vec<Value> {
    testbed.aliquot_json(words)["nodes"][0]["cards"].as_array().cloned().unwrap_or_default()
}

#[test]
fn one_command_shows_what_is_free_of_each_card_and_who_holds_the_rest() {
    let machine = Machine::default().with_nvidia("NVIDIA A10", 24000, &[0, 1, 2, 3, 4, 5, 6, 7]);
    let testbed = Testbed::start(&setup(machine));
    testbed.await_slots("nvidia.com/gpu", 80);
    let mut small = simple("small", "nvidia.com/gpumem=4000 nvidia.com/gpucores=25");
    small["metadata"]["labels"] = json!({"team": "a"});
    testbed.apply(&pods::list(&[simple("big", "nvidia.com/gpu=5"), small])).unwrap();
    await_placed(&testbed, 2);

    let spell = |card: &Value| {
        let (free, holder) = (&card["free"], card["pods"][0]["name"].as_str().unwrap_or("nobody"));
        format!("{holder} {} {}", free["memoryMiB"], free["computePercent"])
    };
    let mut all: Vec<_> = cards(&testbed, "top").iter().map(spell).collect();
    all.sort();
    let idle = ["nobody 24000 100"; 2];
    assert_eq!(all, [&["big 0 0"; 5][..], &idle, &["small 20000 75"]].concat());
    let table = testbed.aliquot("top").read().unwrap();
    let lines: Vec<_> = table.lines().collect();
    let [card, holder] =
        lines.array_windows().find(|[_, it]| it.contains("  default/small  ▒▒▒ ")).unwrap();
    assert!(
        card.contains("▒▒▒·············")
            && [card, holder]
                .map(|it| Vec::from_iter(it.split_whitespace()))
                .iter()
                .all(|it| it.contains(&"4000Mi") && it.contains(&"25%"))
            && card.contains(" 20000Mi ")
            && card.ends_with(" 75%"),
        "{table}"
    );
    let nodes = testbed.aliquot("top nodes").read().unwrap();
    assert!(nodes.lines().nth(1).unwrap().starts_with("ash   NVIDIA  8      2 "), "{nodes}");

    let held = |words| cards(&testbed, words).len();
    let counts = [
        "top pods",
        "top pods -l team=a",
        "top po big",
        "-n kube-system --context=rig top pods",
        "top pods -n kube-system -A",
        "top -l no=such",
    ];
    assert_eq!(counts.map(held), [6, 1, 5, 0, 6, 0]);
    let yaml = testbed.aliquot("top nodes --context rig -o yaml").read().unwrap();
    assert_eq!(serde_saphyr::from_str::<Value>(&yaml).unwrap()["nodes"][0]["name"], "ash");
    let refusal = testbed.aliquot("top --context other").read().unwrap_err().to_string();
    assert!(refusal.contains("other") && refusal.contains("check --kubeconfig"), "{refusal}");

    let has_colour = |variables: &str| {
        testbed
            .shell(&format!("{variables} script -qec 'kubectl aliquot top' /dev/null"))
            .contains("\x1b[3")
    };
    assert_eq!(
        ["TERM=xterm CI= NO_COLOR=", "TERM=xterm NO_COLOR=1"].map(has_colour),
        [true, false]
    );
    let cut_short = "{ aliquot top --watch 2>&3; echo ended with $? >&3; } | head -n 1";
    assert!(testbed.shell(&format!("exec 3>&1; {cut_short}")).ends_with("FREE\nended with 0\n"));

    // With no inspector, the chart's two roles are all that a person needs.
    let through_inspector =
        testbed.aliquot_json("top nodes")["nodes"][0]["cards"][0]["free"].take();
    testbed.kubectl(&["delete", "clusterrole", "aliquot.dev:ask"]).unwrap();
    assert_eq!(cards(&testbed, "top nodes")[0]["free"], through_inspector);
    let viewer = "kubectl config view --raw -o json | sed 's/\"client-key\"/\"as\": \"viewer\", &/' > /tmp/$$.json
        aliquot top --kubeconfig /tmp/$$.json 2>&1; rm /tmp/$$.json".replace("/tmp/$$", "$KUBECONFIG");
    assert!(testbed.shell(&viewer).contains("User \"viewer\" cannot list"));
    testbed.shell(
        "kubectl create clusterrolebinding viewer --clusterrole=aliquot-viewer --user=viewer
        kubectl create rolebinding viewer -n aliquot --role=aliquot-viewer --user=viewer",
    );
    testbed.await_output("top", |admins| testbed.shell(&viewer) == admins);
}

#[test]
fn a_wait_is_explained_with_numbers_and_the_change_that_it_names_works() {
    let mut setup = setup(two_cards());
    setup.values = vec!["requests.rename.nvidia\\.com/gpumem=example.com/vram".into()];
    let testbed = Testbed::start(&setup);
    testbed.await_slots("nvidia.com/gpu", 20);
    let share = |name, memory: u32| simple(name, &format!("example.com/vram={memory}"));
    let cordon = |words: &str| testbed.aliquot(words).read().unwrap();
    assert_eq!(cordon("cordon ash 0"), "card 0 of node/ash cordoned\n");
    assert_eq!(cordon("cordon node/ash 0"), "card 0 of node/ash already cordoned\n");
    let unknown = testbed.aliquot("cordon ash 2").read().unwrap_err().to_string();
    assert!(unknown.contains("node ash: it has no card \"2\""), "{unknown}");
    testbed.apply(&share("oak", 12000).to_string()).unwrap();
    await_placed(&testbed, 1);
    testbed.apply(&share("yew", 20000).to_string()).unwrap();
    testbed.await_event("yew", "needs 20000 MiB of one card, but the nearest card has 12000 MiB");

    let yew = testbed.aliquot_json("explain yew");
    assert!(yew["refusals"][0]["cause"].as_str().unwrap().contains("has 12000 MiB"), "{yew:#}");
    let remedies = [
        "have an operator lift a cordon, with `aliquot uncordon ash 0`",
        "ask for at most 12000 MiB in container main",
        "wait for default/oak to end",
    ];
    assert_eq!(yew["remedies"], json!(remedies.map(|it| json!({"change": it, "node": "ash"}))));
    assert_eq!(testbed.aliquot_json("top")["waiting"][0]["name"], "yew");
    let oak = testbed.aliquot("explain pod/oak").read().unwrap();
    assert!(
        oak.starts_with("default/oak is on ash: no other node has room")
            && oak.contains("12000 MiB of card 1"),
        "{oak}"
    );

    let manifests = pods::list(&[share("a", 12001), share("b", 12000), share("c", 1)]);
    let plan =
        testbed.aliquot("plan --live -o json -f -").feed(&manifests).unwrap().read().unwrap();
    let plan: Value = serde_json::from_str(&plan).unwrap();
    let nodes: Vec<_> =
        plan["pods"].as_array().unwrap().iter().map(|it| it["node"].as_str()).collect();
    assert_eq!(nodes, [None, Some("ash"), None]);

    let mut hungry = share("fir", 100);
    hungry["spec"]["containers"][0]["resources"]["limits"]["cpu"] = json!(4000);
    testbed.apply(&pods::list(&[hungry, share("elm", 12000)])).unwrap();
    await_placed(&testbed, 2);
    cordon("uncordon ash 0");
    await_placed(&testbed, 3);
    let fir = testbed.aliquot("explain default/fir").read().unwrap();
    assert!(
        fir.contains("ash: node has insufficient cpu") && fir.contains("m of CPU in all (on ash)"),
        "{fir}"
    );
}
