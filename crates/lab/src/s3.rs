//! A real S3 server, SeaweedFS, with one bucket.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::json;

use crate::{Host, Must, Process, Receivers, wait_for};

const FILER_PORT: u16 = 8888;
/// It makes sockets in /tmp, whose names another lab would choose too. Its data is in memory there.
const START: &str = r#"cd "$0" && mount -t tmpfs tmpfs /tmp && printf %s "$1" >/tmp/s3.json &&
    WEED_MASTER_VOLUME_GROWTH_COPY_1=1 exec ./weed server -dir=/tmp -ip="$2" -s3 -s3.config=/tmp/s3.json -s3.port.iceberg=0 \
    -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=256 -volume.max=64"#;

pub struct S3<'host> {
    pub process: Process,
    host: &'host Host,
}

impl<'host> S3<'host> {
    pub const BUCKET: &'static str = "podwire";
    pub const PORT: u16 = 8333;
    /// It may write, list and delete, and not read. A user's secret key is its name backwards.
    pub const WRITER: &'static str = "agent";
    pub const READER: &'static str = "reader";

    #[track_caller]
    pub fn start(receivers: &Receivers, host: &'host Host) -> Self {
        let folder = receivers
            .path("weed")
            .and_then(|weed| Some(weed.parent()?.to_str()?.to_owned()))
            .ok_or("it is not installed")
            .must("find SeaweedFS");
        let user = |name, right| json!({"name": name, "credentials": [{"accessKey": name, "secretKey": Self::secret(name)}], "actions": [right, "List"]});
        let users =
            json!({"identities": [user(Self::WRITER, "Write"), user(Self::READER, "Read"), {"name": "anonymous", "actions": ["List"]}]}).to_string();
        let process =
            host.spawn("unshare", &["--mount", "sh", "-c", START, &folder, &users, &host.ipv4().to_string()]);
        let server = Self { process, host };
        wait_for("the bucket", || server.ask(FILER_PORT, &format!("POST /buckets/{}/", Self::BUCKET)));
        wait_for("the S3 port", || host.in_netns(|| TcpStream::connect(server.address()).ok()));
        server
    }

    pub fn address(&self) -> SocketAddr {
        self.host.v4(Self::PORT)
    }

    pub fn secret(user: &str) -> String {
        user.chars().rev().collect()
    }

    /// The variables with which `user` reaches a server at `address`.
    pub fn variables(address: SocketAddr, user: &str) -> [(&'static str, String); 3] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{address}")),
            ("AWS_ACCESS_KEY_ID", user.to_owned()),
            ("AWS_SECRET_ACCESS_KEY", Self::secret(user)),
        ]
    }

    /// Runs a program with those.
    pub fn spawn(on: &Host, (address, user): (SocketAddr, &str), program: &str, args: &[&str]) -> Process {
        let variables = Self::variables(address, user).map(|(name, value)| format!("{name}={value}"));
        on.spawn("env", &[&variables.each_ref().map(String::as_str)[..], &[program], args].concat())
    }

    /// The first 1,000 that begin with `prefix`.
    #[track_caller]
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let listing = self.ask(Self::PORT, &format!("GET /{}?list-type=2&prefix={prefix}", Self::BUCKET));
        let listing =
            String::from_utf8_lossy(&listing.ok_or("it is refused").must("list the bucket")).into_owned();
        listing.split("<Key>").skip(1).filter_map(|rest| Some(rest.split_once('<')?.0.to_owned())).collect()
    }

    pub fn object(&self, key: &str) -> Option<Vec<u8>> {
        self.ask(FILER_PORT, &format!("GET /buckets/{}/{key}", Self::BUCKET))
    }

    pub fn delete(&self, key: &str) -> bool {
        self.ask(FILER_PORT, &format!("DELETE /buckets/{}/{key}", Self::BUCKET)).is_some()
    }

    fn ask(&self, port: u16, request: &str) -> Option<Vec<u8>> {
        let (mut stream, mut response) =
            (self.host.in_netns(|| TcpStream::connect(self.host.v4(port))).ok()?, Vec::new());
        write!(stream, "{request} HTTP/1.0\r\nHost: s3\r\nContent-Length: 0\r\n\r\n").ok()?;
        stream.read_to_end(&mut response).ok()?;
        let body = response.windows(4).position(|four| four == b"\r\n\r\n")? + 4;
        response.starts_with(b"HTTP/1.0 2").then(|| response.split_off(body))
    }
}
