//! Just enough HTTP to stand in for an API server, on loopback.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use tempfile::NamedTempFile;

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub path: String,
    pub query: HashMap<String, String>,
    #[allow(dead_code, reason = "only the hub's benchmark reads it")]
    pub body: Vec<u8>,
}

impl Request {
    pub(crate) fn resource(&self) -> &str {
        self.path.rsplit('/').next().unwrap()
    }

    pub(crate) fn is_watch(&self) -> bool {
        self.query.contains_key("watch")
    }
}

/// Starts an answer, whose body lasts until the connection is closed.
pub(crate) fn answer(stream: &mut TcpStream, code: u16, body: &str) {
    let _ = stream.write_all(format!("HTTP/1.1 {code} X\r\nconnection: close\r\n\r\n{body}").as_bytes());
}

/// Serves each request on a thread of its own, until the process ends. Returns a kubeconfig.
pub(crate) fn serve(handle: impl Fn(Request, TcpStream) + Send + Sync + 'static) -> NamedTempFile {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = NamedTempFile::new().unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    let text = serde_json::json!({
        "current-context": "fake",
        "clusters": [{"name": "fake", "cluster": {"server": server, "insecure-skip-tls-verify": true}}],
        "contexts": [{"name": "fake", "context": {"cluster": "fake"}}],
    });
    std::fs::write(&kubeconfig, text.to_string()).unwrap();
    let handle = Arc::new(handle);
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            std::thread::spawn(move || read(&stream).map(|request| handle(request, stream)));
        }
    });
    kubeconfig
}

fn read(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let target = head.first()?.split(' ').nth(1)?;
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    Some(Request {
        path: path.to_owned(),
        query: form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
        body,
    })
}
