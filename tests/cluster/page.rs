//! The fleet page in a browser, on a real control plane whose thousand nodes are only objects.

use aliquot_model::{
    Assignment, Device, DeviceId, Index, Inventory, Mib, Minor, Mode, Problem, Record, Vendor,
};
use serde_json::{Value, json};
use xtask::shell::Run;

use crate::browser::Browser;
use crate::pods::{self, simple};
use crate::testbed::{AS_SCHEDULER, Testbed, has, one_card, setup};

const HOSTILE: &str = "</text></svg><img src=x onerror=\"document.title='taken'\"> & 'B200'";

fn node(at: usize) -> Value {
    let product = if at == 999 { HOSTILE } else { "NVIDIA A100-SXM4-40GB" };
    let card = |index| {
        let id = DeviceId(format!("GPU-{at}-{index}"));
        Device::new(id, Vendor::Nvidia, Index(index), Minor(index), product.into(), Mib(40000))
    };
    let mut inventory = Inventory { devices: (0..8).map(card).collect() };
    if at == 999 {
        inventory.devices[3].fail(Problem::without_remedy(HOSTILE));
        inventory.devices[5].mode = Mode::Dra;
    }
    json!({"apiVersion": "v1", "kind": "Node",
        "metadata": {"name": format!("gpu-{at:03}"), "annotations": {Inventory::NAME: inventory.encode()}}})
}

fn resident(name: &str, memory: u64) -> Value {
    let mut pod = simple(name, &format!("nvidia.com/gpu=1 nvidia.com/gpumem={memory}"));
    let record = json!({"version": 1, "containers": {"main": [{"id": "GPU-700-2", "memoryMiB": memory, "computeThousandths": 0}]}});
    pod["metadata"]["annotations"] = json!({Assignment::NAME: record.to_string()});
    (pod["metadata"]["labels"], pod["spec"]["nodeName"]) =
        (json!({"hami.io/webhook": "ignore"}), json!("gpu-700"));
    pod
}

#[test]
fn the_page_draws_searches_and_follows_a_thousand_nodes_and_keeps_text_as_text() {
    if !has(xtask::tools::chromium()) {
        return;
    }
    let mut setup = setup(one_card(24000));
    setup.values = vec!["agent.nodeSelector.no=such-node".into()];
    let testbed = Testbed::without_node(&setup);
    let create = |objects: &[Value], flags: &[&str]| {
        let mut kubectl = testbed.command("kubectl");
        kubectl.args(["create", "--validate=false", "-f", "-"]).args(flags);
        kubectl.feed(&pods::list(objects)).unwrap().read().unwrap();
    };
    create(&(0..1000).map(node).collect::<Vec<_>>(), &[]);
    testbed
        .kubectl(&[
            "create",
            "rolebinding",
            "it",
            "--clusterrole=cluster-admin",
            "--serviceaccount=aliquot:aliquot-scheduler",
        ])
        .unwrap();
    let may_create =
        || testbed.kubectl(&["auth", "can-i", "create", "pods", AS_SCHEDULER]).map(Some);
    testbed.until("the role to hold", may_create).unwrap();
    create(&[resident("oak", 10000), resident("elm", 20000)], &[AS_SCHEDULER]);
    create(&[simple("yew", "nvidia.com/gpumem=50000")], &[]);

    let pid = testbed
        .shell("setsid aliquot dashboard >$(dirname $KUBECONFIG)/log/page.log 2>&1 & echo $!");
    let printed = || Ok(testbed.log("page")?.split_once('\n').map(|it| it.0.to_owned()));
    let address = testbed.until("the page's address", printed).unwrap();
    assert!(address.starts_with("http://127.0.0.1:"), "{address}");
    let mut browser = Browser::open(&testbed);
    browser.call("Page.navigate", json!({"url": address}));
    let sees = |browser: &mut Browser, expression: &str, expected: Value| {
        let check = || {
            let value = browser.evaluate(&format!(
                "(all => {expression})(it => [...document.querySelectorAll(it)])"
            ));
            anyhow::ensure!(value == expected, "it is {value}");
            Ok(Some(()))
        };
        testbed.until(&format!("{expression} to be {expected}"), check).unwrap();
    };
    let search = |browser: &mut Browser, text: &str| {
        browser.evaluate("(it => (it.focus(), it.select()))(document.querySelector('input'))");
        browser.call("Input.insertText", json!({"text": text}));
    };
    let names = "all('.node h2').map(it => it.textContent)";
    sees(
        &mut browser,
        "[all('.figures b')[0].textContent, all('.card').length]",
        json!(["8001", 1 + 47 * 8]),
    );
    sees(&mut browser, "/needs 50000 MiB/.test(all('.waiting dd')[0].textContent)", json!(true));
    let cells = |table: &str| format!("all('#{table} td').map(it => it.textContent)");
    sees(&mut browser, &cells("teams"), json!(["default", "2", "0.75", "0.00", "1"]));
    testbed.kubectl(&["create", "quota", "gpus", "--hard=limits.nvidia.com/gpumem=90000"]).unwrap();
    sees(
        &mut browser,
        &cells("quotas"),
        json!(["default/gpus", "NVIDIA memoryMiB", "–", "90000", "30000"]),
    );
    browser.evaluate("document.querySelector('nav button:last-child').click()");
    sees(&mut browser, &format!("{names}[0]"), json!("gpu-047"));

    search(&mut browser, "DEFAULT/oak");
    sees(&mut browser, names, json!(["gpu-700"]));
    let blocks = "all('.pod').map(it => [it.querySelector('text').textContent,
        Math.round(100 * it.querySelector('rect').getBoundingClientRect().width / it.parentNode.clientWidth)])";
    sees(&mut browser, blocks, json!([["elm", 50], ["oak", 25]]));
    testbed.kubectl(&["delete", "pod", "elm", "--force"]).unwrap();
    sees(&mut browser, "all('.free')[0].textContent", json!("29.3 GiB and 100% free"));

    search(&mut browser, "dra");
    let titles = "all('.card span[title]').map(it => [it.title, it.textContent.split(' · ')[1]])";
    sees(&mut browser, titles, json!([["GPU-999-5", "DRA"]]));
    let product = format!("all('.card')[0].textContent.includes({})", json!(HOSTILE));
    sees(&mut browser, &format!("[{product}, all('img').length]"), json!([true, 0]));

    search(&mut browser, "unhealthy <img");
    sees(
        &mut browser,
        "all('.hindrance').map(it => it.textContent)",
        json!([format!("unhealthy: {HOSTILE}")]),
    );
    browser.call("Page.navigate", json!({"url": format!("{address}?q=%22%3E%3Cimg%20src%3Dx%3E")}));
    sees(
        &mut browser,
        "[all('input')[0].value, all('img').length, document.title]",
        json!(["\"><img src=x>", 0, "Aliquot"]),
    );
    let statuses = "Promise.all([fetch('/'), fetch('/fleet'), fetch('fleet', {method: 'POST'})]).then(all => all.map(it => it.status))";
    assert_eq!(browser.evaluate(statuses), json!([404, 404, 405]));

    testbed.stop("kube-apiserver").unwrap();
    sees(&mut browser, "/out of date/.test(all('main .warning')[0].textContent)", json!(true));
    testbed.shell(&format!("kill {pid}"));
    sees(&mut browser, "all('#gone')[0].hidden", json!(false));
}
