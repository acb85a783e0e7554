//! What programs do by accident loses no cap, and harms no neighbour.

use std::fs;

use crate::compute::assert_percents;
use crate::workers::*;

#[test]
fn nothing_that_is_done_to_the_cards_file_ends_a_neighbour_or_lifts_its_cap() {
    let (_alone, host) = (alone(), Host::new());
    let tenant = host.sharing(25, 25);
    let mut workers = [load(tenant.start(), "long")];
    let file = host.root().join("cards").join(&host.ids[0]);
    until("the file to be written", || fs::metadata(&file).is_ok_and(|it| it.len() > 0));
    let mut random = fastrand::Rng::with_seed(7);
    for round in 0..300 {
        let bytes =
            [vec![], vec![0xff; 8000], (0..random.usize(..9000)).map(|_| random.u8(..)).collect()];
        fs::write(&file, &bytes[round % 3]).unwrap();
        until("the worker to write", || {
            fs::read(&file).unwrap() != bytes[round % 3] || round % 3 > 0
        });
    }
    assert_percents(&mut workers, &[25.0]);
}

#[test]
fn a_process_that_closes_its_descriptors_keeps_its_memory_and_has_no_file_of_its_own_written() {
    let host = Host::new();
    let tenant = host.sharing(50, 50);
    let kernel = format!("{}; cuStreamSynchronize $stream", launch(5_000_000, "$stream"));
    let mut closer = tenant.start().then(&format!("cuMemAlloc_v2 &p {}; {kernel}", 3000 * MIB));
    let own = host.root().join("own");
    fs::write(&own, "").unwrap();
    closer.must("close_range 3 999 0");
    (0..20).for_each(|_| _ = closer.must(&format!("keep file open '{} 2", own.display())));
    closer.must(&format!("loop 10 {kernel}"));
    assert_eq!(tenant.start().fill_up(), 4000 - 3000 - 2 * CONTEXT_MIB);
    assert_eq!(fs::metadata(own).unwrap().len(), 0);
}

#[test]
fn a_second_copy_of_the_driver_is_capped_or_does_not_start() {
    let host = Host::new();
    let tenant = host.capped(1000);
    let driver = host.driver();
    let copy = driver.with_file_name("libcuda.so.535");
    fs::copy(&driver, &copy).unwrap();
    let open =
        |name: &str, path: &std::path::Path| format!("keep {name} dlopen '{} 1", path.display());
    for closing in ["dlclose $first", "usleep 1"] {
        let mut worker = tenant.spawn().then(&open("first", &copy));
        worker.must("keep found dlsym $first 'cuMemGetInfo_v2");
        worker.must(closing);
        worker.must(&open("second", &driver));
        worker.must("route $second");
        assert_eq!(worker.then(START).fill_up(), 700, "{closing}");
    }

    let lines =
        [START, &open("second", &copy), "route $second", "cuInit 0", "cuMemAlloc_v2 &p 8589934592"];
    let (codes, said) = tenant.run(&lines);
    assert!(
        codes[3..] == [800, 3] && said.contains("a second copy of libcuda.so.1"),
        "{codes:?} {said}"
    );
}

#[test]
fn with_unreadable_limits_no_gpu_can_be_used_until_they_are_back() {
    let host = Host::new();
    let tenant = host.capped(1000);
    let path = tenant.directory.as_ref().unwrap().path().join("limits");
    let sound = fs::read(&path).unwrap();
    for damage in [Some("of a later version"), Some(""), None] {
        damage.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
        let (codes, said) = tenant.run(&["cuInit 0", "cuDevicePrimaryCtxRetain &context 0"]);
        assert!(
            codes == [800, 3] && said.contains("no GPU can be used, as the limits in"),
            "{codes:?} {said}"
        );
    }
    let mut worker = tenant.spawn();
    assert_eq!(worker.ask(START).code, 800);
    fs::write(&path, sound).unwrap();
    assert_eq!(worker.then(START).fill_up(), 700);
}
