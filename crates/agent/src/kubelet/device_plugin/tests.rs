use std::io::ErrorKind;

use aliquot_model::Record;

use super::succession::Line;
use super::*;
use crate::kubelet::slots::Offer;

/// The plugin reads it after a reboot, and before a new agent has written it. Never edit the
/// sample: add one.
#[test]
fn the_first_stored_offer_opens_whole() {
    let stored = include_str!("slots-v1.json");
    assert_eq!(Offer::decode(stored).unwrap().encode(), stored.trim());
}

#[tokio::test]
async fn a_successor_keeps_the_kubelets_connection_open_and_gives_way_when_it_dies() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("successor.sock");
    let (old, (kubelets, ours)) = (Line::join(socket.clone()).await, UnixStream::pair().unwrap());
    old.note(&ours).unwrap();
    let mut retired = old.has_successor.subscribe();
    let successors = async {
        let stillborn = Line::join(socket.clone()).await;
        assert!(*retired.borrow());
        drop(stillborn);
        retired.wait_for(|it| !it).await.unwrap();
        Line::join(socket.clone()).await
    };
    let new = tokio::select! {
        biased;
        ended = old.await_successors() => panic!("{ended:?}"),
        new = successors => new,
    };
    drop((old, ours));
    let heard = || rustix::io::read(&kubelets, &mut [0]).map_err(|it| it.kind());
    assert_eq!(heard(), Err(ErrorKind::WouldBlock));
    drop(new);
    assert_eq!(heard(), Ok(0));
}
