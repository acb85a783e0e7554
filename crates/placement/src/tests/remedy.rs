use aliquot_model::{Compute, Policy, Request};

use super::*;

fn changes(cluster: &ClusterState, request: &Request) -> Vec<Change> {
    let all = remedies(request, Policy::default(), cluster, |_| true);
    all.into_iter().map(|remedy| remedy.change).collect()
}

fn less(request: &Request, cards: Option<u32>, memory: Option<u64>, percent: Option<u8>) -> Change {
    let (container, memory) = (request.asks[0].container.clone(), memory.map(Mib));
    Change::Less { container, cards, memory, compute: percent.map(Compute::from_percent) }
}

#[test]
fn each_remedy_is_the_most_that_fits() {
    let mut cluster = ash(&[24000]);
    place_by(Policy::default(), &mut cluster, &app(share(12000, 60))).unwrap();
    let wait = || Change::Outlast(vec![Uid("0".into())]);
    let cases = [
        (share(30000, 0), Some(12000), None, false),
        (share(12001, 40), Some(12000), None, true),
        (share(3000, 41), None, Some(40), true),
        (share(13000, 50), Some(12000), Some(40), true),
        (whole(1), Some(12000), Some(40), true),
    ];
    for (ask, memory, percent, fits_alone) in cases {
        let request = app(ask);
        let expected = [less(&request, None, memory, percent)].into_iter();
        let expected: Vec<_> = expected.chain(fits_alone.then(wait)).collect();
        assert_eq!(changes(&cluster, &request), expected, "{ask:?}");
    }
}

#[test]
fn a_small_cut_comes_before_giving_up_a_constraint_a_large_one_after_and_a_useless_one_never() {
    let cluster = ash(&[16000, 80000]);
    let forgo = Change::Forgo("nvidia.com/use-gpuindexes");
    for (memory, place) in [(17000, 0), (40000, 1)] {
        let request = annotated("nvidia.com/use-gpuindexes=0", share(memory, 0));
        let mut expected = vec![forgo.clone()];
        expected.insert(place, less(&request, None, Some(16000), None));
        assert_eq!(changes(&cluster, &request), expected);
    }
    let request = annotated("nvidia.com/use-gpuindexes=0", share(70000, 0));
    assert_eq!(changes(&cluster, &request), [forgo]);
    assert_eq!(changes(&cluster, &annotated("nvidia.com/vgpu-mode=mig", share(9, 0))), []);
    let request = app(whole(5));
    assert_eq!(changes(&cluster, &request), [less(&request, Some(2), None, None)]);
}
