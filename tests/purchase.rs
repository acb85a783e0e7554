//! `plan --add` against brute force.
#![cfg(test)]

use aliquot_model::Config;
use aliquot_plan::{Input, offers, plan, plan_with_more};
use fastrand::Rng;
use serde_json::{Value, json};

const MOST: usize = 4;

fn fleet(nodes: &[Value]) -> String {
    json!({"apiVersion": "aliquot.dev/v1", "kind": "Fleet", "nodes": nodes}).to_string()
}

fn read(documents: &[String]) -> Input {
    let mut input = Input::default();
    documents.iter().for_each(|it| input.read("", it.as_bytes()).unwrap());
    input
}

fn any_pod(random: &mut Rng, name: usize) -> String {
    let mut limits =
        json!({"cpu": random.u32(1..6), "nvidia.com/gpu": random.choice([1, 1, 1, 2]).unwrap()});
    if random.u8(..4) > 0 {
        limits["nvidia.com/gpumem"] = json!(random.u32(2..16) * 1000);
    }
    json!({"kind": "Pod", "metadata": {"name": name.to_string()}, "spec": {"containers": [{"name": "main", "resources": {"limits": limits}}]}})
        .to_string()
}

#[test]
fn on_small_cases_nothing_cheaper_places_every_pod() {
    let (config, mut solved) = (Config::default(), 0);
    for seed in 0..60 {
        let random = &mut Rng::with_seed(seed);
        let kinds = ["a", "b", "c"].map(|name| {
            let memory = format!("{}Mi", random.choice([16000, 24000, 40000]).unwrap());
            json!({"name": name, "price": random.u32(2..20), "cpu": random.u32(6..20),
                "gpus": [{"product": name, "memory": memory, "count": random.u32(1..5)}]})
        });
        let pods: Vec<_> = (0..random.usize(3..=8)).map(|at| any_pod(random, at)).collect();
        let cost = |number: usize| {
            let counts = [0, 1, 2].map(|at| number / (MOST + 1).pow(at) % (MOST + 1));
            let entry = |(kind, count): (&Value, usize)| json!({"name": format!("new-{}", kind["name"].as_str().unwrap()), "count": count, "cpu": kind["cpu"], "gpus": kind["gpus"]});
            let nodes = fleet(&Vec::from_iter(kinds.iter().zip(counts).map(entry)));
            let fits = plan(read(&[&[nodes][..], &pods].concat()), &config)
                .pods
                .iter()
                .all(|it| it.node.is_some());
            fits.then(|| {
                kinds
                    .iter()
                    .zip(counts)
                    .map(|(kind, count)| kind["price"].as_u64().unwrap() * count as u64)
                    .sum::<u64>()
            })
        };
        let least = (0..(MOST + 1).pow(3)).filter_map(cost).min();

        let mut limited = kinds.clone();
        limited.iter_mut().for_each(|it| it["count"] = json!(MOST));
        let found =
            plan_with_more(&read(&pods), &offers("", fleet(&limited).as_bytes()).unwrap(), &config)
                .unwrap();
        let (add, fits) = (found.add.unwrap(), found.pods.iter().all(|it| it.node.is_some()));
        assert_eq!(
            (add.cost.filter(|_| fits), add.fits),
            (least.map(|it| it as f64), fits),
            "seed {seed}"
        );
        assert!(add.is_least, "seed {seed}");
        solved += usize::from(fits);
    }
    assert!(solved > 50, "only {solved} cases had an answer");
}
