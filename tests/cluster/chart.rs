//! The chart knows the dialects as the code does, also when they are renamed or left out.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use aliquot_core::adoption;
use aliquot_core::dialect::{Circumstances, Customs, Dialects, Peer};
use aliquot_core::inventory::Vendor;
use serde::de::DeserializeOwned;
use xtask::shell::Run;
use xtask::tools;

fn rendered(values: &[&str]) -> anyhow::Result<String> {
    let mut helm = Command::new(tools::kubernetes()?.join("helm"));
    helm.args(["template", "--set=image.repository=aliquot"])
        .arg(xtask::project().join("charts/aliquot"));
    helm.arg(format!("--kube-version={}", tools::KUBERNETES_VERSION));
    helm.args(values.iter().map(|value| format!("--set={value}"))).read()
}

/// The JSON value that follows the first `mark`, also inside a quoted string.
fn json_after<T: DeserializeOwned>(chart: &str, mark: &str) -> T {
    let rest = chart.split_once(mark).unwrap().1.replace("\\\"", "\"");
    serde_json::Deserializer::from_str(&rest).into_iter().next().unwrap().unwrap()
}

#[test]
fn the_chart_lists_the_resources_that_the_code_reads() {
    let renames =
        [("nvidia.com/gpu", "example.com/card"), ("nvidia.com/gpumem", "example.com/vram")];
    let customs = Customs {
        left_out: vec![Peer::Volcano],
        renames: renames.map(|(stock, name)| (stock.into(), name.into())).into(),
        ..Customs::default()
    };
    let values = [
        "requests.volcano=false",
        "requests.rename.nvidia\\.com/gpu=example.com/card",
        "requests.rename.nvidia\\.com/gpumem=example.com/vram",
    ];
    for (customs, values) in [(Customs::default(), &[][..]), (customs, &values)] {
        let (dialects, chart) = (Dialects::new(&customs).unwrap(), rendered(values).unwrap());
        let amounts =
            || [Vendor::Nvidia, Vendor::Amd].into_iter().flat_map(|it| dialects.amounts(it));
        let listed = |mark| json_after::<BTreeSet<String>>(&chart, mark);
        assert_eq!(listed("ignoredResources: "), amounts().map(String::from).collect());
        assert_eq!(
            listed("    (name in "),
            dialects.counts().chain(amounts()).map(String::from).collect()
        );

        let implied = |amount: &str| {
            let reading = dialects.read([(amount, "1")].into_iter(), Circumstances::default());
            Some((amount.to_owned(), reading.unwrap().missing_count?))
        };
        let count_of: BTreeMap<_, _> = amounts().filter_map(implied).collect();
        assert_eq!(count_of, json_after(&chart, "name: countOf\n      expression: \""));
    }
}

#[test]
fn the_chart_guards_the_peers_records_that_give_amounts() {
    let guarded: Vec<String> =
        json_after(&rendered(&[]).unwrap(), "!has(oldObject.spec.nodeName) ||");
    assert_eq!(guarded, adoption::RECORDS.map(|(key, ..)| key));
}

#[test]
fn a_misspelt_policy_stops_the_install() {
    let error = rendered(&["placement.cardPolicy=pack"]).unwrap_err().to_string();
    assert!(error.contains("placement.cardPolicy: \"pack\" is not a policy"), "{error}");
}
