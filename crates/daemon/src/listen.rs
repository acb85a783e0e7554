//! Listens on a pod's addresses, whichever family the cluster has.

use std::io;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};

use anyhow::Context;
use socket2::{Domain, Socket, Type};

/// As in Kubernetes' own programs, `0.0.0.0` means every address of both families. The listener
/// does not block, as tokio requires.
pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let both = SocketAddr::from((Ipv6Addr::UNSPECIFIED, address.port()));
    // A kernel can be started with no IPv6.
    let listener = match address.ip().is_unspecified() {
        true => bind(both).or_else(|_| bind(address)),
        false => bind(address),
    };
    listener.with_context(|| format!("listening on {address}"))
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    Ok(socket.into())
}
