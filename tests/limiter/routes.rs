//! However a program reaches the driver, it gets the right variant, and the hook if there is one.

use std::collections::BTreeSet;

use crate::harmless::{example, symbols};
use crate::workers::*;

/// What the real CUDA runtimes 11.8 to 13.0 ask a real driver for as they start, and what they get.
const RUNTIME_LOOKUPS: &str = include_str!("runtime-lookups.tsv");

/// The symbol at `$found`, and whether it is the limiter's.
fn found(worker: &mut Worker) -> (String, bool) {
    worker.send("describe $found");
    let line = worker.line();
    (line.split(' ').next().unwrap().to_owned(), line.contains("aliquot-limiter"))
}

#[test]
fn each_lookup_of_the_real_runtimes_gets_the_drivers_own_variant() {
    let host = Host::new();
    let (tenant, hooks) = (host.capped(1000), symbols(&host.limiter, true));
    let mut seen = BTreeSet::new();
    for route in ["dlsym", "cuGetProcAddress_v2"] {
        // By the second route, the lookup function is itself the answer of a lookup.
        let mut worker = tenant.spawn().then(&format!("route {route}"));
        for row in RUNTIME_LOOKUPS.lines().filter_map(|line| line.strip_prefix("lookup\t")) {
            let [name, version, flags, symbol, _] = row.split('\t').collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            worker.must(&format!("cuGetProcAddress_v2 '{name} &found {version} {flags} &status"));
            assert_eq!(
                found(&mut worker),
                (symbol.to_owned(), hooks.contains_key(symbol)),
                "{row}"
            );
            seen.insert(symbol);
        }
    }
    assert!(
        ["cuMemAlloc_v2", "cuGraphLaunch_ptsz", "cuGetProcAddress", "(null)"]
            .iter()
            .all(|it| seen.contains(it))
    );
}

#[test]
fn each_hook_is_a_symbol_of_the_real_driver_and_a_miss_is_passed_on() {
    let host = Host::new();
    let tenant = host.capped(1000);
    let mut worker = tenant
        .spawn()
        .then("keep cuda dlopen 'libcuda.so.1 1")
        .then("keep nvml dlopen 'libnvidia-ml.so.1 1");
    for hook in symbols(&host.limiter, true)
        .into_keys()
        .filter(|it| it.starts_with("cu") || it.starts_with("nvml"))
    {
        worker.must(&format!(
            "keep found dlsym ${} '{hook}",
            if hook.starts_with("cu") { "cuda" } else { "nvml" }
        ));
        assert_eq!(found(&mut worker), (hook, true));
    }
    for (name, version, expected) in [
        ("cuFromTheFuture", 13000, (0, 1)),
        ("cuMemAllocAsync", 10000, (0, 2)),
        ("cuMemAlloc", 99000, (1, 9)),
    ] {
        let answer = worker.ask(&format!("cuGetProcAddress_v2 '{name} [0] {version} 0 [9]"));
        assert_eq!((answer.code, answer.words), (expected.0, vec![0, expected.1]), "{name}");
    }
}

#[test]
fn the_cap_holds_by_every_route() {
    let host = Host::new();
    let tenant = host.capped(1000);
    for route in ["export", "dlsym", "cuGetProcAddress", "cuGetProcAddress_v2"] {
        assert_eq!(
            tenant.spawn().then(&format!("route {route}")).then(START).fill_up(),
            700,
            "{route}"
        );
    }
    let mut worker = tenant
        .start()
        .then(&format!("keep library dlopen '{} 258", example("links_driver").display()));
    assert_eq!(worker.fill(&format!("linked_allocation {}", 100 * MIB)), 7);
}

#[test]
fn each_variant_of_a_hooked_function_has_the_name_by_which_it_is_looked_up() {
    let hooks = symbols(&Host::new().limiter, true);
    for row in include_str!("../../crates/sim/cuda/proc-address-595.45.04.tsv").lines().skip(1) {
        let (name, variants) = row.split_once('\t').unwrap();
        let variants = variants.split([' ', '\t']).filter_map(|it| Some(it.split_once('=')?.1));
        assert!(
            variants.filter(|it| hooks.contains_key(*it)).all(|it| it.starts_with(name)),
            "{row}"
        );
    }
}

#[test]
fn a_library_whose_variables_have_the_drivers_names_runs_and_is_capped() {
    let host = Host::new();
    let tenant = host.capped(1000);
    let mut worker = tenant
        .spawn()
        .then(&format!("keep library dlopen '{} 258", example("keeps_namesakes").display()));
    worker.must("namesake_load");
    assert_eq!(worker.then(START).fill(&format!("namesake_allocation {}", 100 * MIB)), 7);
}
