//! An API server for the synthetic cluster. A token is the name of its node.

use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::http::{Request, answer, serve};
use crate::synthetic::Synthetic;

const WATCHED_RESOURCES: usize = 8;
/// A hub does not trust a watch that has been silent for long.
const BOOKMARK_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct ApiServer {
    pub kubeconfig: NamedTempFile,
    watches: Arc<Mutex<Vec<TcpStream>>>,
}

impl ApiServer {
    pub(crate) fn start(synthetic: Synthetic) -> Self {
        let watches = Arc::new(Mutex::new(Vec::<TcpStream>::new()));
        let (opened, idle) = (watches.clone(), Arc::downgrade(&watches));
        std::thread::spawn(move || {
            while let Some(watches) = idle.upgrade() {
                send(&watches.lock(), r#"{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"1"}}}"#);
                std::thread::sleep(BOOKMARK_INTERVAL);
            }
        });
        let kubeconfig = serve(move |request, mut stream| match request.resource() {
            "tokenreviews" => answer(&mut stream, 200, &user_of(&request).to_string()),
            "subjectaccessreviews" => answer(&mut stream, 200, r#"{"status":{"allowed":true}}"#),
            _ if request.is_watch() => {
                answer(&mut stream, 200, "");
                opened.lock().push(stream);
            }
            _ => answer(&mut stream, 200, &page(synthetic, &request)),
        });
        Self { kubeconfig, watches }
    }

    /// A watch begins when its list has ended.
    pub(crate) fn has_been_listed(&self) -> bool {
        self.watches.lock().len() >= WATCHED_RESOURCES
    }

    pub(crate) fn expire_watches(&self) {
        send(&std::mem::take(&mut *self.watches.lock()), r#"{"type":"ERROR","object":{"code":410}}"#);
    }
}

fn send(watches: &[TcpStream], event: &str) {
    for mut watch in watches {
        let _ = writeln!(watch, "{event}");
    }
}

fn user_of(review: &Request) -> Value {
    let review: Value = serde_json::from_slice(&review.body).unwrap();
    let node = review["spec"]["token"].as_str().unwrap().split('.').next().unwrap();
    let user = json!({"username": format!("system:node:{node}"), "groups": ["system:nodes"]});
    json!({"status": {"authenticated": true, "user": user}})
}

fn page(synthetic: Synthetic, request: &Request) -> String {
    let number = |key: &str| request.query.get(key).map_or(0, |text| text.parse::<u32>().unwrap());
    let (first, count) = (number("continue"), synthetic.count(request.resource()));
    let end = count.min(first + number("limit"));
    let items: Vec<String> = (first..end).map(|item| synthetic.object(request.resource(), item)).collect();
    let next = if end < count { end.to_string() } else { String::new() };
    format!(r#"{{"metadata":{{"resourceVersion":"1","continue":"{next}"}},"items":[{}]}}"#, items.join(","))
}
