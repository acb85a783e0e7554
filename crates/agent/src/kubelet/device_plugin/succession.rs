//! Lets a new plugin take over from an old one, with no moment in which neither is registered.
//!
//! The kubelet drops a resource when any connection that has served it closes, also if another
//! plugin has registered for it since. So the old plugin passes its connections to the new one,
//! which holds them open, and never reads them.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::kubelet::sockets;

/// As many as the kernel passes at once.
const MOST_CONNECTIONS: usize = 253;
const SPACE: usize = rustix::cmsg_space!(ScmRights(MOST_CONNECTIONS));
const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(5);

pub struct Line {
    socket: PathBuf,
    /// The kubelet's, to this plugin and to those before it.
    connections: Mutex<Vec<OwnedFd>>,
    /// Its closing tells the predecessor to take over again.
    _predecessor: Option<UnixStream>,
    /// While it is true, this plugin must not register.
    pub has_successor: watch::Sender<bool>,
}

impl Line {
    /// Takes over from whichever plugin listens on `socket`.
    pub async fn join(socket: PathBuf) -> Self {
        let inherit = async {
            let stream = UnixStream::connect(&socket).await?;
            let inherited = stream.async_io(Interest::READABLE, || receive(&stream)).await?;
            io::Result::Ok((stream, inherited))
        };
        let (_predecessor, inherited) =
            timeout(PREDECESSOR_PATIENCE, inherit).await.ok().and_then(Result::ok).unzip();
        let connections = Mutex::new(inherited.unwrap_or_default());
        Self { socket, connections, _predecessor, has_successor: watch::Sender::new(false) }
    }

    pub fn note(&self, connection: &UnixStream) -> io::Result<()> {
        self.open_connections().push(connection.as_fd().try_clone_to_owned()?);
        Ok(())
    }

    fn open_connections(&self) -> MutexGuard<'_, Vec<OwnedFd>> {
        let mut all = self.connections.lock().unwrap_or_else(PoisonError::into_inner);
        all.retain(|it| {
            let mut closed = [PollFd::new(it, PollFlags::RDHUP)];
            poll(&mut closed, Some(&Timespec::default())) != Ok(1)
        });
        all
    }

    pub async fn await_successors(&self) -> anyhow::Result<()> {
        loop {
            let (successor, _) = sockets::listen(&self.socket)?.accept().await?;
            self.has_successor.send_replace(true);
            let passed = successor
                .async_io(Interest::WRITABLE, || send(&successor, &self.open_connections()))
                .await;
            tracing::info!(?passed, "a new plugin takes over");
            // It sends nothing, so this returns when it has gone.
            _ = successor.async_io(Interest::READABLE, || receive(&successor)).await;
            self.has_successor.send_replace(false);
        }
    }
}

fn send(stream: &UnixStream, connections: &[OwnedFd]) -> io::Result<usize> {
    let newest: Vec<_> = connections.iter().rev().take(MOST_CONNECTIONS).map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&newest));
    sendmsg(stream, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL)?;
    Ok(newest.len())
}

fn receive(stream: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)?;
    let passed = rights.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(connections) => Some(connections),
        _ => None,
    });
    Ok(passed.flatten().collect())
}
