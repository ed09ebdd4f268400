//! Passes a query on to a pod that answers for itself.

use std::net::SocketAddr;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::lines::Lines;
use crate::protocol::{Ports, Reply};

/// The caller sets the deadline. The error completes "the pod at … ".
pub(crate) async fn ask(pod: SocketAddr, ports: Ports) -> Result<Reply, String> {
    let unreachable = |cause| format!("cannot be asked: {cause}");
    let mut stream = TcpStream::connect(pod).await.map_err(unreachable)?;
    stream.write_all(format!("{ports}\r\n").as_bytes()).await.map_err(unreachable)?;
    let line = Lines::new(stream).next().await.ok_or("sent no whole line")?;
    Reply::parse(&line, ports).ok_or_else(|| "sent a malformed reply, or one about other ports".to_owned())
}
