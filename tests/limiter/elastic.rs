//! Limits that change under a running process, and memory that is borrowed.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use aliquot_usage::usage::Reading;

use crate::compute::assert_percents;
use crate::workers::*;

/// As the agent does.
fn rewrite(host: &Host, tenant: &Tenant, rest: &str) {
    let directory = tenant.directory.as_ref().unwrap().path();
    fs::write(directory.join("new"), format!("aliquot-limits 1\nid={} {rest}\n", host.ids[0]))
        .unwrap();
    fs::rename(directory.join("new"), directory.join("limits")).unwrap();
}

/// The MiB that an allocation of the tenant's waits for.
fn need(host: &Host, tenant: &Tenant) -> u64 {
    let file = fs::read(tenant.directory.as_ref().unwrap().path().join("usage")).unwrap();
    let words = |offset: usize, count| {
        file[offset..].as_chunks().0.iter().take(count).map(|it| u64::from_ne_bytes(*it)).collect()
    };
    let now =
        u64::try_from(SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos()).unwrap();
    Reading::of(aliquot_usage::uuid(&host.ids[0]).unwrap(), now, words).need / MIB
}

fn allocate(mib: u64) -> String {
    format!("cuMemAlloc_v2 &p {}", mib * MIB)
}

#[test]
fn a_running_process_follows_its_cap_up_and_down_and_keeps_the_last_one_that_it_could_read() {
    let host = Host::new();
    let tenant = host.capped(2000);
    let mut worker = tenant.start();
    assert_eq!(worker.fill_up(), 2000 - CONTEXT_MIB);
    let mut resize = |mib: u64| {
        rewrite(&host, &tenant, &format!("memoryMiB={mib} computeThousandths=0"));
        until("the new size", || worker.nvml(0)[0] == mib);
        worker.fill_up()
    };
    assert_eq!([3000, 1000, 3100].map(&mut resize), [1000, 0, 100]);
    rewrite(&host, &tenant, "memoryMiB=junk");
    assert_eq!(worker.then("usleep 600000").fill_up(), 0);
}

#[test]
fn a_running_process_follows_its_compute_also_from_none() {
    let (_alone, host) = (alone(), Host::new());
    let tenant = host.capped(4000);
    let workers = &mut [load(tenant.start(), "long")];
    for percent in [60, 25] {
        let rest =
            format!("memoryMiB=4000 computeThousandths={percent}0 ceilingThousandths={percent}0");
        rewrite(&host, &tenant, &rest);
        assert_percents(workers, &[percent.into()]);
    }
}

#[test]
fn a_borrower_gets_what_is_free_up_to_its_limit_and_is_told_only_of_its_share() {
    let host = Host::new();
    let tenant = host.tenant(&["memoryMiB=2000 computeThousandths=0 burstMiB=5000 frozen=1"]);
    let mut worker = tenant.start();
    assert_eq!(worker.fill_up(), 2000 - CONTEXT_MIB);
    let _stranger = host.native().start().then(&allocate(CARD_MIB - 3000 - CONTEXT_MIB));
    rewrite(&host, &tenant, "memoryMiB=2000 computeThousandths=0 burstMiB=5000");
    until("leave to borrow", || worker.ask(&allocate(100)).code == 0);
    assert_eq!(worker.fill_up(), 900 - 256, "it leaves a little for what cannot wait");
    drop(_stranger);
    until("the stranger's memory", || host.used_mib(0) < 5000);
    worker.fill_up();
    assert_eq!((host.used_mib(0), worker.nvml(0)[..2].to_vec()), (5000, vec![2000, 0]));
}

#[test]
fn an_owner_waits_for_a_borrower_and_for_no_longer_than_it_is_told() {
    let host = Host::new();
    let lender = host.tenant(&["memoryMiB=100000 computeThousandths=0 patienceSeconds=60"]);
    let other = host.tenant(&["memoryMiB=2000 computeThousandths=0 burstMiB=60000"]);
    let (mut owner, borrower) = (lender.start(), other.start().then(&allocate(50000)));
    assert_eq!(owner.ask(&allocate(100_000)).code, OUT_OF_MEMORY, "that is past its own share");
    owner.send(&allocate(90000));
    until("the owner to say what it lacks", || need(&host, &lender) == 20000 + 2 * CONTEXT_MIB);
    drop(borrower);
    assert_eq!(owner.receive().code, 0);
    until("its need to lapse", || need(&host, &lender) == 0);

    let _stranger = host.native().start().then(&allocate(25000));
    owner.send(&allocate(9000));
    until("it to wait again", || need(&host, &lender) > 0);
    rewrite(&host, &lender, "memoryMiB=100000 computeThousandths=0");
    assert_eq!(owner.receive().code, OUT_OF_MEMORY);
}
