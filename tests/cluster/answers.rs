//! The commands as a tenant runs them, and `drain`.

use serde_json::json;
use xtask::shell::Run;

use crate::pods::{self, simple};
use crate::testbed::{Testbed, setup, two_cards};

#[test]
fn a_tenant_gets_every_answer_about_its_own_pods_and_no_other_tenants_name() {
    let Some(testbed) = Testbed::with_node(&setup(two_cards())) else { return };
    testbed.shell(
        r#"kubectl create namespace secret
        kubectl create role own --verb=get,list --resource=pods
        kubectl create rolebinding own --role=own --user=tenant
        kubectl create quota gpus --hard=limits.nvidia.com/gpumem=90000
        kubectl create quota secret-quota -n secret --hard=limits.nvidia.com/gpumem=90000
        kubectl config view --raw -o json | sed 's/"client-key"/"as": "tenant", &/' > $KUBECONFIG.tenant"#,
    );
    testbed.run(&simple("oak", "nvidia.com/gpumem=9000"));
    let others =
        [("secret-a", "gpumem=15000"), ("secret-b", "gpumem=20000"), ("secret-waits", "gpu=9")]
            .map(|(name, limits)| {
                let mut pod = simple(name, &format!("nvidia.com/{limits}"));
                pod["metadata"]["namespace"] = json!("secret");
                pod
            });
    testbed.until("its account", || testbed.apply(&pods::list(&others)).map(Some)).unwrap();
    testbed.await_output("top pods -n secret", |it| it.matches("secret/").count() == 4);
    testbed.aliquot("cordon ash 0 --reason=for-secret-work").read().unwrap();
    testbed.await_output("top", |it| it.contains("cordoned: for-secret-work"));
    testbed.apply(&simple("yew", "nvidia.com/gpumem=10000").to_string()).unwrap();
    testbed.await_event("yew", "needs 10000 MiB");
    testbed.kubectl(&["rollout", "status", "-n=aliquot", "deployment/aliquot-inspector"]).unwrap();

    let as_tenant = |script: &str| {
        testbed.shell(&format!("export KUBECONFIG=$KUBECONFIG.tenant; {{ {script}; }} 2>&1; true"))
    };
    testbed
        .until("the inspector's endpoint", || {
            Ok(as_tenant("aliquot top").contains("default/oak").then_some(()))
        })
        .unwrap();
    for (command, expected) in [
        ("top", "4000Mi"),
        ("top -o wide", "default/yew"),
        ("top -o json", "\"name\": \"oak\""),
        ("top nodes", "ash"),
        ("top pods -A -o wide", "limiter"),
        ("top pods -A -l app!=x -o yaml", "name: oak"),
        ("top quotas -A", "9000Mi"),
        ("explain yew -o wide", "wait for a pod of another namespace to end"),
        ("explain oak -o json", "is on ash"),
        ("doctor", "pods wait for GPUs: yew"),
        ("doctor", "card 0 is cordoned"),
    ] {
        let output = testbed
            .until(command, || {
                Ok(Some(as_tenant(&format!("aliquot {command}")))
                    .filter(|it| it.contains(expected)))
            })
            .unwrap();
        assert!(!output.contains("secret"), "{command}:\n{output}");
    }
    let fetch = r#"timeout 5 aliquot dashboard --port 8099 | { read -r url; exec 3<>/dev/tcp/127.0.0.1/8099
        printf "GET /%s HTTP/1.0\r\n\r\n" "${url#*8099/}" >&3; cat <&3; }"#;
    let page = as_tenant(&format!("bash -c '{fetch}'"));
    assert!(
        page.contains("default/oak") && page.contains("default/gpus") && !page.contains("secret"),
        "{page}"
    );
    for command in ["top pods -n secret", "explain secret/secret-a"] {
        assert!(
            as_tenant(&format!("aliquot {command}"))
                .contains("you may not list the pods of the namespace secret")
        );
    }

    // Nor does it get there by its own means.
    let pass = |audience: &str| {
        format!("kubectl create token aliquot-pass -n aliquot --duration=10m {audience}")
    };
    for audience in [
        "",
        "--audience='aliquot.dev/pods/*'",
        "--audience=aliquot.dev/pods/secret",
        "--audience=aliquot.dev/pods/",
    ] {
        assert!(as_tenant(&pass(audience)).contains("a pass is for ten minutes"), "{audience}");
    }
    let (own, address) =
        (as_tenant(&pass("--audience=aliquot.dev/pods/default")), testbed.address_of("inspector"));
    let ask = |tenant: &str, token: &str| {
        let call = format!(
            "%7B%22tenant%22:{tenant},%22question%22:%7B%22Fleet%22:%7B%22subject%22:%22All%22%7D%7D%7D"
        );
        let request =
            format!("GET /answer?q={call} HTTP/1.0\r\nx-aliquot-token: {}\r\n\r\n", token.trim());
        let mut client = testbed.command("sh");
        client.args(["-c", &format!("openssl s_client -quiet -connect {address}:9398 || true")]);
        client.feed(&request).unwrap().read().unwrap()
    };
    assert!(ask("%22default%22", &own).contains("\"oak\""));
    let another = testbed
        .kubectl(&["create", "token", "default", "--duration=10m", "--audience=aliquot.dev/pods/*"])
        .unwrap();
    for (tenant, token) in
        [("null", &*own), ("%22secret%22", &own), ("null", &another), ("null", "")]
    {
        assert!(ask(tenant, token).contains("403 Forbidden"), "{tenant}");
    }
}

#[test]
fn a_drain_moves_what_it_can_and_evicts_the_rest_only_by_force() {
    let Some(testbed) = Testbed::shared(&setup(two_cards())) else { return };
    testbed
        .apply(&pods::deployment(1, &simple("web", "nvidia.com/gpumem=9000")).to_string())
        .unwrap();
    let web = testbed.await_pods("web to run", |all| pods::running(all) == 1).remove(0);
    let from = pods::assignment(&web).containers["main"][0].id.clone();
    let said = testbed.aliquot(&format!("cordon ash {from} --reason=fan")).read().unwrap();
    assert!(said.ends_with(&format!("  default/{} is still on it\n", pods::name(&web))), "{said}");
    let said = testbed.aliquot(&format!("drain ash {from}")).read().unwrap();
    assert!(said.contains("moved to a card of ash") && said.ends_with("drained\n"), "{said}");
    testbed.await_output("top", |it| it.contains("cordoned: fan"));

    let to = pods::assignment(&testbed.run(&simple("bare", "nvidia.com/gpumem=1000"))).containers["main"][0].id.clone();
    let refusal = testbed.aliquot(&format!("drain ash {to}")).read().unwrap_err().to_string();
    assert!(
        refusal.contains("stays cordoned, and still has default/bare, default/web-"),
        "{refusal}"
    );
    assert!(
        testbed
            .aliquot(&format!("drain ash {to} --force"))
            .read()
            .unwrap()
            .contains("default/bare evicted")
    );
    for card in [from, to] {
        testbed.aliquot(&format!("uncordon ash {card}")).read().unwrap();
    }

    // The API server and the webhook take the manual's workloads as they are written.
    for page in ["vllm", "jupyter", "training"] {
        let text =
            std::fs::read_to_string(xtask::project().join(format!("docs/{page}.md"))).unwrap();
        let blocks = text.split("```yaml\n").skip(1).filter_map(|it| it.split("```").next());
        for manifest in blocks.filter(|it| it.starts_with("apiVersion")) {
            let mut kubectl = testbed.command("kubectl");
            kubectl
                .args(["apply", "--dry-run=server", "--warnings-as-errors", "-f=-"])
                .feed(manifest)
                .unwrap()
                .read()
                .unwrap();
        }
    }
}
