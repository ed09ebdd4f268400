//! istio-cni's end of ZDS: protobuf messages on a Unix socket, each of which ztunnel acknowledges.

use std::fs::File;
use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use prost::Message;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{Must, patience};

pub(super) struct Listener(Socket);
pub(super) struct Connection(Socket);

impl Listener {
    pub(super) fn bind(path: &str) -> Self {
        let listen = || {
            let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
            socket.bind(&SockAddr::unix(path)?)?;
            socket.set_read_timeout(Some(patience()))?;
            socket.listen(1).map(|()| socket)
        };
        Self(listen().must(format_args!("listen at {path}")))
    }

    /// Waits for ztunnel's hello, and tells it that there are no workloads yet.
    #[track_caller]
    pub(super) fn accept(self) -> Connection {
        let (socket, _) = self.0.accept().must("get ztunnel to connect");
        socket.set_read_timeout(Some(patience())).must("bound the wait for ztunnel");
        let connection = Connection(socket);
        connection.receive();
        connection.ask(&WorkloadRequest { add: None, snapshot_sent: Some(()) }, &[]);
        connection
    }
}

impl Connection {
    /// The pod's service account has the pod's name.
    #[track_caller]
    pub(super) fn add_workload(&self, uid: &str, namespace: &str, name: &str, netns: &File) {
        let info =
            WorkloadInfo { name: name.into(), namespace: namespace.into(), service_account: name.into() };
        let add = AddWorkload { uid: uid.into(), workload_info: Some(info) };
        self.ask(&WorkloadRequest { add: Some(add), snapshot_sent: None }, &[netns.as_fd()]);
    }

    #[track_caller]
    fn ask(&self, request: &WorkloadRequest, descriptors: &[BorrowedFd]) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let bytes = request.encode_to_vec();
        sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL).must("write to ztunnel");
        let response = WorkloadResponse::decode(&self.receive()[..]).must("read ztunnel's answer");
        assert_eq!(response.ack, Some(Ack::default()), "ztunnel did not accept {request:?}");
    }

    #[track_caller]
    fn receive(&self) -> Vec<u8> {
        let mut message = [0; 4096];
        let size = (&self.0).read(&mut message).must("hear from ztunnel");
        message[..size].to_vec()
    }
}

// Names and field numbers are those of istio.workload.zds.

#[derive(Clone, PartialEq, Message)]
struct WorkloadRequest {
    #[prost(message, optional, tag = 1)]
    add: Option<AddWorkload>,
    #[prost(message, optional, tag = 3)]
    snapshot_sent: Option<()>,
}

#[derive(Clone, PartialEq, Message)]
struct AddWorkload {
    #[prost(string, tag = 1)]
    uid: String,
    #[prost(message, optional, tag = 2)]
    workload_info: Option<WorkloadInfo>,
}

#[derive(Clone, PartialEq, Message)]
struct WorkloadInfo {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    namespace: String,
    #[prost(string, tag = 3)]
    service_account: String,
}

#[derive(Clone, PartialEq, Message)]
struct WorkloadResponse {
    #[prost(message, optional, tag = 1)]
    ack: Option<Ack>,
}

#[derive(Clone, PartialEq, Message)]
struct Ack {
    #[prost(string, tag = 1)]
    error: String,
}
